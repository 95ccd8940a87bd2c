"""Accumulation that does not divide the epoch, and an average kept by hand through `.data`."""

import copy

import torch
import toy
from torch.utils.data import DataLoader

toy.seed()
loader = DataLoader(toy.Noisy(56), 8, shuffle=True)
model = toy.network()
average = copy.deepcopy(model)
shadow = {name: each.detach().clone() for name, each in model.named_parameters()}
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(7):
    for index, (x, y) in enumerate(loader, 1):
        toy.error(model, x, y).backward()
        if index % 2:
            continue
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        for (name, new), old in zip(model.named_parameters(), average.parameters(), strict=True):
            old.data.lerp_(new.data, 0.1)
            shadow[name].data.lerp_(new.data, 0.5)
toy.report(model, average, *shadow.values())
