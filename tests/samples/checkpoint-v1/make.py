"""How this sample was written: resil launch --nproc-per-node 2 make.py"""

import torch
import torch.distributed as dist
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

from resil.checkpoint import Checkpointer, Epochs

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
parallel, optimizer = (
    nn.parallel.DistributedDataParallel(model),
    torch.optim.Adam(model.parameters()),
)
data, notes = Epochs(StatefulDataLoader(torch.arange(40.0).view(20, 2), 4, shuffle=True)), {}
state = {"model": parallel, "optimizer": optimizer, "data": data, "notes": notes}
with Checkpointer(".", state) as checkpoints:
    batches = data.batches()
    for _ in range(3):
        parallel(next(batches)).square().sum().backward()
        optimizer.step()
    with torch.random.fork_rng():
        notes["next draw"] = torch.rand(()).item()
    notes.update(weight=model[0].weight.tolist(), mean=model[1].running_mean.tolist())
    checkpoints.save(3)
dist.destroy_process_group()
