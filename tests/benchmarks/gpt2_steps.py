"""A GPT-2 of 82 million parameters under DDP. It reports its steps as ddp_steps.py does.

Under resil it has a Checkpointer, and under any other launcher it uses torch.save.
"""

import os
import socket
import time

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

from resil.checkpoint import Checkpointer


def report(kind, value):
    reports.send(f"{kind} {dist.get_rank()} {os.getpid()} {value}".encode())


def train(first, after_step):
    for step in range(first, 10**6):
        began, tokens = time.monotonic(), torch.randint(50_000, (1, 64))
        optimizer.zero_grad()
        forward(tokens, labels=tokens).loss.backward()
        optimizer.step()
        now = time.monotonic()
        after_step(step)
        report(*(("first", now) if step == first else ("step_time", now - began)))
        report("step", step)


def save_once(step):
    """The benchmark works out the cost of regular saves from this one."""
    if step == 2:
        began = time.monotonic()
        if dist.get_rank() == 0:
            torch.save({name: each.state_dict() for name, each in state.items()}, "draft.pt")
            os.replace("draft.pt", "last.pt")
        report("save_time", time.monotonic() - began)


is_under_resil = "RESIL_LINK" in os.environ
if is_under_resil:
    dist.init_process_group("gloo")
else:
    store, rank, ranks = next(dist.rendezvous("env://"))
    # torchrun keeps its store across restarts, and gloo would find the dead ranks' addresses there.
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
model = torch.nn.parallel.DistributedDataParallel(GPT2LMHeadModel(GPT2Config(n_layer=6)))
optimizer = torch.optim.AdamW(model.parameters())
forward = torch.compile(model) if os.environ.get("BENCH_COMPILE") else model
state = {"model": model, "optimizer": optimizer}
reports = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
reports.connect(os.environ["BENCH_SOCKET"])

if is_under_resil:
    with Checkpointer("ckpt", state) as checkpoints:
        train(checkpoints.restore() + 1, checkpoints.snapshot)
elif os.path.exists("last.pt"):
    for name, saved in torch.load("last.pt", mmap=True).items():
        state[name].load_state_dict(saved)
    train(3, int)
else:
    train(1, save_once)
