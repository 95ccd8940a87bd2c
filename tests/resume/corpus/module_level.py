"""Everything is at module level, with a running loss and a history."""

import torch
import toy
from torch.utils.data import DataLoader

toy.seed()
loader = DataLoader(toy.Noisy(), 8, shuffle=True)
model = toy.network()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
history = []
for epoch in range(5):
    running = 0.0
    for i, (x, y) in enumerate(loader):
        optimizer.zero_grad()
        loss = toy.error(model, x, y)
        loss.backward()
        optimizer.step()
        running += loss.item() * i
    history.append((epoch, running, loss.item()))
toy.report(model, history)
