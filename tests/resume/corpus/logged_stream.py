"""A stream with workers goes through a generator that prints meters, beside a second loader."""

from collections import defaultdict, deque

import numpy as np
import torch
import toy
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __iter__(self):
        data = toy.Noisy(24)
        return (data[index] for index in np.random.permutation(24))


class Logger:
    def __init__(self):
        self.meters = defaultdict(lambda: deque(maxlen=3))

    def log_every(self, batches):
        for batch in batches:
            yield batch
            print(sum(self.meters["loss"]) / len(self.meters["loss"]))


def one_epoch():
    logger = Logger()
    for (x, y), (more, _) in zip(logger.log_every(stream), other, strict=False):
        logger.meters["loss"].append(toy.update(model, optimizer, x + more, y))
    return list(logger.meters["loss"])


toy.seed()
stream, other = (
    DataLoader(Stream(), 8, num_workers=2, multiprocessing_context="fork"),
    DataLoader(toy.Noisy(80), 8, shuffle=True),
)
model = toy.network()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
tails = []
for _ in range(5):
    tails += one_epoch()
toy.report(model, tails)
