"""The small DDP script of the launch benchmark. It reports its steps over a socket."""

import os
import socket
import statistics
import time

import torch
import torch.distributed as dist

if os.environ.get("BENCH_HEAVY_IMPORTS"):
    import lightning  # noqa: F401
    from transformers import AutoModel, Trainer  # noqa: F401

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
reports = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
reports.connect(os.environ["BENCH_SOCKET"])


def step():
    began = time.monotonic()
    optimizer.zero_grad()
    model(torch.randn(32, 64)).square().mean().backward()
    optimizer.step()
    return time.monotonic() - began


def report(kind, value):
    reports.send(f"{kind} {dist.get_rank()} {os.getpid()} {value}".encode())


step()
report("first", time.monotonic())
while True:
    report("step_time", statistics.median(step() for _ in range(2000)))
