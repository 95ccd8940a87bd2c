"""No loader: a list and an array are shuffled in place, and sliced by a generator."""

import random

import numpy as np
import torch
import toy


def minibatches(order, dice):
    jitter = dice.normal(size=len(order))
    for start in range(0, len(order), 8):
        yield order[start : start + 8], float(jitter[start])


toy.seed()
samples, order, dice = (
    list(zip(*toy.points(), strict=True)),
    np.arange(48),
    np.random.default_rng(0),
)
model = toy.network()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(5):
    random.shuffle(samples)
    np.random.shuffle(order)
    for chosen, jitter in minibatches(order, dice):
        x, y = map(torch.stack, zip(*(samples[i] for i in chosen), strict=True))
        toy.update(model, optimizer, x + jitter, y)
toy.report(model, order)
