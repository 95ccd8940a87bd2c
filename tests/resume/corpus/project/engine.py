"""Its state is in a global and in a class."""

from __future__ import annotations

import logging

import toy
from torch.utils.data import DataLoader

steps = 0


class Tally:
    losses = 0.0


def fit(model, optimizer, config):
    global steps
    loader = DataLoader(toy.Noisy(), 8, shuffle=True)
    with open("log.txt", "a") as log:
        for epoch in range(config.epochs):
            for batch in loader:
                Tally.losses += toy.update(model, optimizer, *batch)
                steps += 1
                print(steps, file=log)
            logging.getLogger(__name__).info("epoch %d", epoch)
