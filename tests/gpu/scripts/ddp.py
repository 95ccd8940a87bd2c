"""DDP on the backend that is named, with a total and a generator on the GPU."""

import sys

import rig
import torch
import torch.distributed as dist

device = rig.begin()
rig.join_ranks(sys.argv[1])
model = torch.nn.parallel.DistributedDataParallel(rig.network().to(device))
optimizer = torch.optim.Adam(model.parameters())
total = torch.zeros((), device=device)
for epoch in range(4):
    dice = torch.Generator(device).manual_seed(100 * dist.get_rank() + epoch)
    for _ in range(10):
        optimizer.zero_grad(set_to_none=False)
        loss = rig.error(model, torch.randn(16, 4, device=device, generator=dice))
        loss.backward()
        optimizer.step()
        total = total + loss.detach()
        rig.end_step()
rig.report(model, total)
dist.destroy_process_group()
