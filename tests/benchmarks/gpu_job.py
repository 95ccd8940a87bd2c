"""Train a language model of 1B parameters with deterministic kernels, and log each step.

Usage: gpu_job.py resil|torch.save STEPS LAST_LONG_STEP KILL_AFTER...
Without a GPU the model is tiny, which only rehearses the benchmark.
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn import functional

from resil.core.ipc.link import launcher_link

SIDE, STEPS, LAST_LONG_STEP, *KILLS = sys.argv[1], *map(int, sys.argv[2:])
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
HAS_GPU = torch.cuda.device_count() > 0
DEVICE = "cuda" if HAS_GPU else "cpu"
WIDTH, LAYERS, WORDS, LENGTH = (2048, 18, 32_000, 2048) if HAS_GPU else (128, 2, 1000, 128)
PASSES_IN_A_LONG_STEP, BATCH = 3, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
        self.attention = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        *projections, merge = self.attention
        normed = self.norms[0](x)
        heads = [part(normed).unflatten(2, (-1, 128)).transpose(1, 2) for part in projections]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + merge(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


def log(kind, **fields):
    with Path("log").open("a") as file:
        print(
            json.dumps({"kind": kind, "attempt": ATTEMPT, "at": time.monotonic(), **fields}),
            file=file,
        )


def writers():
    return [thread for thread in threading.enumerate() if thread.name == "resil-save"]


def end_step(step):
    snapshots = link.counters.snapshots[0] if (link := launcher_link()) else 0
    log("step", step=step, snapshots=snapshots, is_writing=bool(writers()))
    if KILLS[ATTEMPT : ATTEMPT + 1] == [step]:
        for writer in writers():  # The kills are much closer to the saves than they would be.
            writer.join()
        if SIDE == "torch.save":
            began = time.monotonic()
            torch.save({**state(), "step": step, "dice": dice.get_state()}, "state.pt")
            log("torch.save", seconds=time.monotonic() - began)
        log("kill")
        os.kill(os.getpid(), signal.SIGKILL)


def state():
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def load():
    saved = torch.load("state.pt", map_location="cpu", mmap=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    dice.set_state(saved["dice"])
    return saved["step"]


def time_async_save():
    """Its writes go nowhere, as only the time for which it holds up its caller counts."""

    class Nowhere(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            (written := torch.futures.Future()).set_result([])
            return written

    writer = Nowhere("dcp", cache_staged_state_dict=HAS_GPU)  # It then reuses pinned memory.
    for _ in range(3):
        began = time.monotonic()
        saving = dcp.async_save(state(), storage_writer=writer, no_dist=True)
        log("async_save", seconds=time.monotonic() - began)
        saving.result()


torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
torch.utils.deterministic.fill_uninitialized_memory = False
with torch.device(DEVICE):
    ends = nn.Embedding(WORDS, WIDTH), nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
    model = nn.Sequential(ends[0], *(Block() for _ in range(LAYERS)), *ends[1:])
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
dice = torch.Generator(DEVICE).manual_seed(0)
first = load() + 1 if Path("state.pt").exists() else 1
log("built", parameters=sum(weight.numel() for weight in model.parameters()))

for step in range(first, STEPS + 1):
    for _ in range(PASSES_IN_A_LONG_STEP if step <= LAST_LONG_STEP else 1):
        tokens = torch.randint(WORDS, (BATCH, LENGTH + 1), device=DEVICE, generator=dice)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_GPU):
            guesses = model(tokens[:, :-1]).flatten(0, 1)
            loss = functional.cross_entropy(guesses, tokens[:, 1:].flatten())
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()  # Most scripts log it. It also leaves the GPU no work to hide a snapshot behind.
    end_step(step)

bits = [weight.detach().view(torch.int64) for weight in model.parameters()]
log(
    "end",
    sums=[
        (part * torch.arange(part.shape[-1], device=DEVICE).add(1)).sum().item() for part in bits
    ],
)
if SIDE == "torch.save":
    time_async_save()
