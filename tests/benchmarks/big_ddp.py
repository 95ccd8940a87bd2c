"""Train a model with 1 GB of state, for the suite `endings`, and record each step's weights."""

import os
import sys
import time
import zlib
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from resil.checkpoint import Checkpointer

WIDTH, DEPTH = 2048, 20  # With Adam's two moments, this makes 1.007 GB.


def build(sharded):
    with torch.device("meta"):
        layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.01)) for _ in range(DEPTH))
        model = nn.Sequential(*layers)
    model.to_empty(device="cpu")
    torch.manual_seed(0)
    with torch.no_grad():  # This is quicker than drawing every value, which each restart would do.
        for parameter in model.parameters():
            parameter.copy_(torch.randn(WIDTH) / WIDTH)
    if sharded:
        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        return fully_shard(model, mesh=mesh)
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, init_sync=False)


def main():
    dist.init_process_group("gloo")
    rank, model = dist.get_rank(), build("--sharded" in sys.argv)
    torch.manual_seed(rank)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with ExitStack() as stack, open(f"steps-{rank}", "a", buffering=1) as record:
        checkpoints = stack.enter_context(Checkpointer("ckpt", state, keep=1))
        for step in range(checkpoints.restore() + 1, 10**9):
            optimizer.zero_grad(set_to_none=False)
            (model(torch.randn(2, WIDTH)) - 1).square().mean().backward()
            optimizer.step()
            scheduler.step()
            is_whole = checkpoints.snapshot(step)
            # A difference anywhere reaches the first layer through the next step's gradients.
            first = next(model.parameters()).detach()
            crc = zlib.crc32((first.to_local() if hasattr(first, "to_local") else first).numpy())
            print(os.getpid(), step, time.monotonic(), crc, int(is_whole), file=record)


if __name__ == "__main__":
    main()
