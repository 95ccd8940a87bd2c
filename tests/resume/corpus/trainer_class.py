"""A Trainer with callbacks takes batches with `next`, and starts its iterator again."""

from dataclasses import dataclass, field

import torch
import toy
from torch.utils.data import DataLoader


@dataclass(slots=True)
class Progress:
    step: int = 0
    losses: dict = field(default_factory=dict)


class Trainer:
    def __init__(self, callback):
        self.model, self.callback, self.progress = toy.network(), callback, Progress()

    def run(self):
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        loader = DataLoader(
            toy.Noisy(), 8, shuffle=True, num_workers=1, multiprocessing_context="fork"
        )
        batches = iter(loader)
        while self.progress.step < 30:
            try:
                batch = next(batches)
            except StopIteration:
                batches = iter(loader)
                batch = next(batches)
            self.loss = toy.update(self.model, self.optimizer, *batch)
            self.callback(self)
            self.progress.step += 1


def smoothing():
    mean = 0.0

    def callback(trainer):
        nonlocal mean
        mean = 0.9 * mean + trainer.loss
        trainer.progress.losses[trainer.progress.step] = mean

    return callback


toy.seed()
trainer = Trainer(smoothing())
trainer.run()
toy.report(trainer.model, trainer.progress)
