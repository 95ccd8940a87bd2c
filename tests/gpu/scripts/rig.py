"""What the scripts share: a device, a process group, faults and a result.

FAULTS is as in "kill:5 notice:3". Each strikes the last rank once, at that step of an attempt.
"""

import os
import signal
import sys
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import resil.resume

resil.resume.ignore(sys.modules[__name__])  # Otherwise a resume would restore `steps` too.
steps = 0
HAS_GPU = torch.cuda.device_count() > 0
WIDTH = 1024 if HAS_GPU else 8


def begin(*, is_deterministic=True):
    """Return this rank's device. No script calls `set_device` unless torch needs that."""
    torch.manual_seed(rank := int(os.environ.get("RANK", 0)))
    torch.use_deterministic_algorithms(is_deterministic)
    return (
        torch.device("cuda", rank % torch.cuda.device_count()) if HAS_GPU else torch.device("cpu")
    )


def join_ranks(backend="nccl", **options):
    # NCCL refuses two ranks on one GPU, unless it takes them for two machines.
    if int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
        os.environ.update(NCCL_HOSTID=f"rank-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(backend if HAS_GPU else "gloo", **options)


def network():
    first = nn.Linear(4, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2)
    return nn.Sequential(*first, nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))


def error(model, inputs):
    return (model(inputs).float() - inputs.sum(1, keepdim=True).sin()).square().mean()


def end_step():
    """It reads nothing from the GPU, which may therefore be some steps behind at a fault."""
    global steps
    steps += 1
    home, rank = Path(os.environ["LOG_DIR"]), int(os.environ["RANK"])
    with (home / f"steps-{rank}").open("a") as file:
        print(steps, file=file)
    faults = enumerate(os.environ["FAULTS"].split())
    index, fault = next(((i, f) for i, f in faults if not (home / f"fired-{i}").exists()), (0, ":"))
    kind, _, due = fault.partition(":")
    if due == str(steps) and rank == int(os.environ["WORLD_SIZE"]) - 1:
        (home / f"fired-{index}").touch()
        steps = -(10**6)
        if kind == "raise":
            raise RuntimeError("injected")
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "notice": signal.SIGTERM}[kind])


def report(*things):
    digest = 0
    for thing in things:
        for tensor in thing.state_dict().values() if isinstance(thing, nn.Module) else [thing]:
            local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
            digest = zlib.crc32(local.detach().cpu().double().numpy().tobytes(), digest)
    print(f"result {digest}\n", end="")
