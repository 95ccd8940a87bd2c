"""An endless generator with no loader shuffles and counts by itself."""

import itertools

import torch
import toy


def batches(inputs, targets):
    given = 0
    while True:
        order = torch.randperm(len(inputs))
        for start in range(0, len(order), 8):
            given += 1
            yield inputs[order[start : start + 8]] + given / 50, targets[order[start : start + 8]]


toy.seed()
stream, counter, rates = (
    batches(*toy.points()),
    itertools.count(1),
    iter([i / 3000 for i in range(30)]),
)
model = toy.network()
optimizer = torch.optim.Adam(model.parameters())
while next(counter) <= 30:
    optimizer.param_groups[0]["lr"] = next(rates)
    toy.update(model, optimizer, *next(stream))
toy.report(model)
