rate: 0.01
epochs: 5
