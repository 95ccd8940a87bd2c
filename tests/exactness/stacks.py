"""Run one stack: `stacks.py MODE NAME...`. Each start is a fork, so one import serves them all."""

import importlib
import json
import os
import shutil
import signal
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

import loops
import rig
import torch
import trainers

LIGHTNING = ["lightning.pytorch", "resil.signals.lightning"]
TRANSFORMERS = ["transformers.models.gpt2.modeling_gpt2", "resil.signals.transformers"]
STACKS = {
    "loader": (partial(loops.plain, kind="plain"), []),
    "loader-workers": (partial(loops.plain, kind="workers"), []),
    "loader-persistent": (partial(loops.plain, kind="persistent"), []),
    "loader-stream": (partial(loops.plain, kind="stream"), []),
    "fine-tuning": (loops.fine_tuning, []),
    "datasets": (partial(loops.shuffle_buffer, kind="plain"), ["datasets"]),
    "datasets-torchdata": (partial(loops.shuffle_buffer, kind="torchdata"), ["datasets"]),
    "accelerate": (partial(loops.accelerated, kind="plain"), ["accelerate"]),
    "accelerate-workers": (partial(loops.accelerated, kind="persistent"), ["accelerate"]),
    "accelerate-stream": (partial(loops.accelerated, kind="stream"), ["accelerate"]),
    "accelerate-stateful": (partial(loops.accelerated, kind="stateful"), ["accelerate"]),
    "fabric": (loops.fabric, ["lightning"]),
    "lightning": (partial(trainers.lightning, kind="plain"), LIGHTNING),
    "lightning-workers": (partial(trainers.lightning, kind="persistent"), LIGHTNING),
    "lightning-stream": (partial(trainers.lightning, kind="stream"), LIGHTNING),
    "lightning-torchdata": (partial(trainers.lightning, kind="torchdata"), LIGHTNING),
    **{
        f"lightning-{name}": (partial(trainers.lightning, kind="plain", callback=name), LIGHTNING)
        for name in ("swap", "fine-tuning", "average", "swa", "reload")
    },
    "pytorch_lightning": (
        partial(trainers.lightning, kind="plain", package="pytorch_lightning"),
        ["pytorch_lightning", "resil.signals.lightning"],
    ),
    "transformers": (trainers.transformers, TRANSFORMERS),
    **{
        f"transformers-{name}": (partial(trainers.transformers, variant=name), TRANSFORMERS + more)
        for name, more in {
            "workers": [],
            "weights-only": [],
            "adapter": ["peft"],
            "trl": ["trl.trainer.sft_trainer"],
        }.items()
    },
}


def train(name, folder, with_resil):
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    for local in ("out", "saves") if rig.store() else ():  # The machine is a new one.
        shutil.rmtree(local, ignore_errors=True)
    warnings.simplefilter("ignore")
    rig.seed_all(0)
    STACKS[name][0](with_resil)


def start(name, folder, with_resil, faults=""):
    if not (child := os.fork()):
        status, os.environ["FAULTS"] = 1, faults
        os.setpgrp()
        try:
            train(name, folder, with_resil)
            status = 0
        except SystemExit as stop:
            status = stop.code
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    os.killpg(child, signal.SIGKILL)  # There is no launcher here to end its loader's workers.
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def break_at_every_moment(name):
    """Return the exit statuses by folder. The last start finds the run finished."""
    statuses = {"unbroken": [start(name, f"{name}/unbroken", False)]}
    for kind in ("notice", "kill"):
        for moment, places in rig.MOMENTS.items():
            case, faults = f"{kind} {moment}", " ".join(f"{kind}:{each}" for each in places)
            starts = 4 if moment == "mid-epoch" and "weights-only" not in name else 3
            statuses[case] = [start(name, f"{name}/{case}", True, faults) for _ in range(starts)]
    return statuses


if __name__ == "__main__":
    torch.set_num_threads(1)
    mode, *names = sys.argv[1:]
    for module in ["torch._dynamo", *(module for name in names for module in STACKS[name][1])]:
        importlib.import_module(module)
    if "STORE" in os.environ:
        importlib.import_module("s3fs")
    if mode == "forks":
        __import__("gc").freeze()
        found = {name: break_at_every_moment(name) for name in names}
        Path("statuses.json").write_text(json.dumps(found))
    else:
        train(names[0], f"{names[0]}/{mode}", mode != "unbroken")
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()
