"""A small run with dropout, BatchNorm, shuffling and a scheduler, for tests on several ranks."""

import os
import warnings
import zlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from resil.checkpoint import Epochs

PER_EPOCH = 5  # on two ranks


class Run:
    def __init__(self, sharded=False):
        warnings.simplefilter("ignore")
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        torch.manual_seed(0)
        points = torch.randn(40, 6)
        layers = nn.Linear(6, 7), nn.BatchNorm1d(7), nn.Dropout(), nn.Linear(7, 1)
        model = nn.Sequential(*layers)
        if sharded:
            mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
            self.model = fully_shard(model, mesh=mesh)
        else:
            self.model = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        torch.manual_seed(int(os.environ["RANK"]))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 30)
        data = Epochs(StatefulDataLoader(points, 4, sampler=DistributedSampler(points)))
        self.batches = data.batches()
        self.state = {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "data": data,
        }

    def step(self):
        batch = next(self.batches)
        self.optimizer.zero_grad()
        self.model(batch).square().mean().backward()
        self.optimizer.step()
        self.scheduler.step()
        return batch.tolist(), self.scheduler.get_last_lr()

    def digest(self, buffers=True):
        tensors = [*self.model.parameters(), *(self.model.buffers() if buffers else ())]
        for parameter in self.model.parameters():
            state = self.optimizer.state.get(parameter, {})
            tensors += [state[key] for key in sorted(state)]
        whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors)
        return zlib.crc32(repr([each.tolist() for each in whole]).encode())
