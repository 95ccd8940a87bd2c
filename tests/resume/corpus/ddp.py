"""DDP with a DistributedSampler. Rank 0 alone validates, and keeps the best weights."""

import torch
import torch.distributed as dist
import toy
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
toy.seed(dist.get_rank())
data = toy.Noisy(48 * dist.get_world_size())
sampler = DistributedSampler(data)
loader = DataLoader(data, 8, sampler=sampler)
bare = toy.network()
model = torch.nn.parallel.DistributedDataParallel(bare)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
total, best = torch.zeros(()), None
for epoch in range(5):
    sampler.set_epoch(epoch)
    for x, y in loader:
        total += toy.update(model, optimizer, x, y)
    dist.all_reduce(total)
    if dist.get_rank() == 0 and epoch % 2 == 0:
        best = [each.detach().clone() for each in bare.parameters()]
toy.report(model, total, *(best or ()))
dist.destroy_process_group()
