"""Each update collects data with the current weights, and then makes epochs over that."""

import numpy as np
import torch
import toy

toy.seed()
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
optimizer = torch.optim.Adam(model.parameters(), 0.01)
states, state = torch.zeros(16, 4), torch.ones(4)
for _update in range(5):
    for index in range(16):
        with torch.no_grad():
            states[index] = state = model(state) + torch.randn(4)
    wanted, order = states.flip(0), np.arange(16)
    for _epoch in range(2):
        np.random.shuffle(order)
        for start in range(0, 16, 4):
            chosen = order[start : start + 4]
            toy.update(model, optimizer, states[chosen], wanted[chosen])
toy.report(model, state)
