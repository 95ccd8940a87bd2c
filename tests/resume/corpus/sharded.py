"""FSDP2, with a warm-up and a cosine schedule."""

import torch
import torch.distributed as dist
import toy
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler

dist.init_process_group("gloo")
toy.seed()
model = fully_shard(toy.network(outputs=2), mesh=dist.init_device_mesh("cpu", (2,)))
toy.seed(dist.get_rank())
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
stages = [
    lr_scheduler.LinearLR(optimizer, total_iters=8),
    lr_scheduler.CosineAnnealingLR(optimizer, 22),
]
scheduler = lr_scheduler.SequentialLR(optimizer, stages, [8])
for _ in range(30):
    toy.update(model, optimizer, torch.randn(8, 4), torch.ones(8, 2))
    scheduler.step()
toy.report(model)
dist.destroy_process_group()
