"""A GPT-2 of 82 million parameters under DDP. It reports its steps as ddp_steps.py does."""

import os
import socket
import time

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

from resil.checkpoint import Checkpointer

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(GPT2LMHeadModel(GPT2Config(n_layer=6)))
optimizer = torch.optim.AdamW(model.parameters())
reports = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
reports.connect(os.environ["BENCH_SOCKET"])

with Checkpointer("ckpt", {"model": model, "optimizer": optimizer}) as checkpoints:
    first = checkpoints.restore() + 1
    for step in range(first, 10**6):
        began, tokens = time.monotonic(), torch.randint(50_000, (1, 64))
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        now = time.monotonic()
        kind, value = ("first", now) if step == first else ("step_time", now - began)
        reports.send(f"{kind} {dist.get_rank()} {os.getpid()} {value}".encode())
        checkpoints.snapshot(step)
