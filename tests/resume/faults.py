"""Preloaded beside a script that knows nothing of it: logs each step, and injects the faults.

FAULTS is as in "kill:5 notice:3". Each strikes the last rank once, at that step of an attempt.
"""

import os
import signal
import sys
import zlib
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook as after_step

import resil.resume

resil.resume.ignore(sys.modules[__name__])  # Otherwise a resume would restore `steps` too.
steps = 0


@torch.compiler.disable
def note_step(optimizer, args, kwargs):
    global steps
    steps += 1
    rank, home = int(os.environ["RANK"]), Path(os.environ["LOG_DIR"])
    weights = (p.detach() for group in optimizer.param_groups for p in group["params"])
    values = [getattr(each, "to_local", each.clone)().tolist() for each in weights]
    with (home / f"steps-{rank}").open("a") as file:
        print(zlib.crc32(repr(values).encode()), file=file)
    faults = enumerate(os.environ.get("FAULTS", "").split())
    index, fault = next(((i, f) for i, f in faults if not (home / f"fired-{i}").exists()), (0, ":"))
    kind, _, due = fault.partition(":")
    if due == str(steps) and rank == int(os.environ["WORLD_SIZE"]) - 1:
        (home / f"fired-{index}").touch()
        steps = -(10**6)
        while kind == "hang":
            signal.pause()
        if kind == "raise":
            raise RuntimeError("injected")
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "notice": signal.SIGTERM}[kind])


after_step(note_step)
