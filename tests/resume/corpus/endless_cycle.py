"""Two loaders are cycled by generators: one in the `for` line, and one in a variable."""

import itertools

import torch
import toy
from torch.utils.data import DataLoader, DistributedSampler


def cycle(loader):
    for epoch in itertools.count():
        getattr(loader.sampler, "set_epoch", int)(epoch)
        for x, y in loader:
            yield x * 2, y


toy.seed()
data = toy.Noisy(32)
other = cycle(DataLoader(data, 8, sampler=DistributedSampler(data, 1, 0)))
model = toy.network()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for step, (x, y) in zip(range(30), cycle(DataLoader(toy.Noisy(), 8, shuffle=True)), strict=False):
    more_x, more_y = next(other)
    toy.update(model, optimizer, torch.cat([x, more_x]) + step / 30, torch.cat([y, more_y]))
toy.report(model)
