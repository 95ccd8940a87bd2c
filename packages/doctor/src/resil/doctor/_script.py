"""The tiny job that `resil doctor` drills. With --describe, it only lists the GPUs."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn


def describe() -> None:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_name(index) for index in range(count)]
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if gpus else None  # type: ignore[no-untyped-call]
    print(json.dumps({"gpus": gpus, "cuda": torch.version.cuda, "nccl": nccl}))


def train() -> None:
    has_gpus = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    dist.init_process_group("nccl" if has_gpus else "gloo")
    torch.manual_seed(dist.get_rank())
    layers = nn.Sequential(nn.Linear(8, 64), nn.Dropout(), nn.Linear(64, 1)).to(device)
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(40):
        optimizer.zero_grad()
        model(torch.randn(4, 8, device=device)).square().mean().backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    (describe if "--describe" in sys.argv else train)()
