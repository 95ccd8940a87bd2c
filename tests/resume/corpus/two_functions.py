"""Epochs around two functions, with loader workers, a scheduler and a global best."""

import torch
import toy
from torch.utils.data import DataLoader

best = float("inf")


class Meter:
    def __init__(self):
        self.total = self.count = 0

    def update(self, value):
        self.total, self.count = self.total + value, self.count + 1


def train(model, loader, optimizer):
    model.train()
    meter = Meter()
    for x, y in loader:
        meter.update(toy.update(model, optimizer, x, y))
    return meter.total / meter.count


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    return sum(toy.error(model, x, y).item() for x, y in loader)


def main():
    toy.seed()
    loader = DataLoader(
        toy.Noisy(),
        8,
        shuffle=True,
        num_workers=2,
        multiprocessing_context="fork",
        persistent_workers=True,
    )
    held_out = DataLoader(
        toy.Noisy(16), 8, num_workers=1, multiprocessing_context="fork", persistent_workers=True
    )
    model, means = toy.network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    for _ in range(1, 6):
        global best
        means.append(train(model, loader, optimizer))
        best = min(best, evaluate(model, held_out))
        scheduler.step()
    toy.report(model, best, means)


if __name__ == "__main__":
    main()
