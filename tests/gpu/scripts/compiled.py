"""`torch.compile` of the model, with or without CUDA graphs, or of a fused optimizer's step."""

import sys

import rig
import torch

device, part = rig.begin(), sys.argv[1]
model = rig.network().to(device)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
how = {"mode": "reduce-overhead" if part == "graphs" else None}
how = how if rig.HAS_GPU else {"backend": "aot_eager"}  # Building C++ would take a minute.
forward = model if part == "step" else torch.compile(model, **how)


def update():
    optimizer.step()


if part == "step":
    update = torch.compile(update, **how)
for _ in range(40):
    optimizer.zero_grad()
    loss = rig.error(forward, torch.randn(16, 4, device=device))
    loss.backward()
    update()
    rig.end_step()
rig.report(model)
