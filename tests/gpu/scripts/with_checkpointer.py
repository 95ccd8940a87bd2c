"""The script has a Checkpointer of its own."""

import sys

import rig
import torch

from resil.checkpoint import Checkpointer
from resil.signals import DistributedSignalHandler

device = rig.begin()
model = rig.network().to(device, torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters())
state = {"model": model, "optimizer": optimizer}
with Checkpointer(sys.argv[1], state) as checkpoints, DistributedSignalHandler() as handler:
    for step in range(checkpoints.restore() + 1, 41):
        optimizer.zero_grad()
        rig.error(model, torch.randn(16, 4, device=device).bfloat16()).backward()
        optimizer.step()
        rig.end_step()
        checkpoints.snapshot(step)
        if handler.should_stop():
            checkpoints.save(step)
            sys.exit(75)
rig.report(model)
