"""Print the processor time of a step that does next to nothing, in microseconds."""

import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

STEPS = 2000

dist.init_process_group("gloo")
torch.manual_seed(0)
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], 1e-3)
batches = DataLoader(torch.ones(STEPS)) if "loader" in sys.argv else range(STEPS)
best_s = 1.0
for _ in range(10):
    began = time.thread_time()
    for _batch in batches:
        optimizer.zero_grad()
        weight.square().sum().backward()
        optimizer.step()
    best_s = min(best_s, (time.thread_time() - began) / STEPS)
if dist.get_rank() == 0:
    print("microseconds", best_s * 1e6)
dist.destroy_process_group()
