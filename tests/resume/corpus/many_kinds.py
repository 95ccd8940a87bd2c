"""A skipped step makes views, a closure, iterators and a generator, and adds to a long history."""

import collections
import functools
import itertools

import numpy as np
import torch
import toy


def scaler(factor):
    return lambda value: value * factor


toy.seed()
model = toy.network()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
history = [{"step": -step} for step in range(300)]
for step in range(24):
    if step == 1:
        grid = np.zeros((3, 3))
        row, scale = torch.from_numpy(grid[1]), functools.partial(scaler(0.5), 2.0)
        dice, signs = np.random.default_rng(0), itertools.cycle([1, -1, 2])
        recent = collections.deque(maxlen=3)
    loss = toy.update(model, optimizer, torch.randn(2, 4), scale() * next(signs) if step else 1)
    history.append({"step": step, "loss": loss})
    if step:
        row += dice.random()
        recent.append(np.float32(loss))
toy.report(model, history, grid, list(recent))
