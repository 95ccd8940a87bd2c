"""One function is called twice: for pre-training, and to tune a new head."""

import torch
import toy
from torch.utils.data import DataLoader


def fit(model, parameters, epochs):
    optimizer = torch.optim.Adam(parameters, 0.01)
    for _ in range(epochs):
        for x, y in DataLoader(toy.Noisy(), 8, shuffle=True):
            loss = toy.update(model, optimizer, x, y)
    return loss


toy.seed()
model = toy.network()
first = fit(model, model.parameters(), 2)
model.requires_grad_(False)
model[-1] = torch.nn.Linear(8, 1)
second = fit(model, model[-1].parameters(), 3)
toy.report(model, first, second)
