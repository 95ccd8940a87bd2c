"""It has no handler for a notice, and never calls `save`."""

import os

import common
import torch
from torch.utils.data import DataLoader

from resil.checkpoint import Checkpointer, Epochs

data = Epochs(DataLoader(common.rows(), common.BATCH, shuffle=True))
model = common.network()
optimizer = torch.optim.Adam(model.parameters(), common.rate())
state = {"model": model, "optimizer": optimizer, "data": data}
with Checkpointer(os.environ["PLACE"], state) as checkpoints:
    first, batches = checkpoints.restore() + 1, data.batches()
    for step in range(first, common.STEPS + 1):
        optimizer.zero_grad()
        model(next(batches)).square().mean().backward()
        optimizer.step()
        checkpoints.snapshot(step)
common.report(model)
