"""A GPT-2 of 82 million parameters loses one of its two ranks, under resil and under torchrun."""

import math
import os
import random
import time
from pathlib import Path
from statistics import median

from bench_launch import Run

from resil.core import read_events

KILLS = int(os.environ.get("KILLS", 5))
MODES = os.environ.get("MODES", "eager compiled").split()
PEERS = os.environ.get("PEERS", "torchrun").split()  # A path to ft_launcher can be added.
FAULT_GAP_S = 3600  # The best interval between saves depends on how often faults come.
PATIENCE_S = 600


def measure(launcher, mode):
    env, dice, kills = {"BENCH_COMPILE": "1" * (mode == "compiled")}, random.Random(0), []
    with Run(launcher, script="gpt2_steps.py", **env) as run:
        run.first_step(PATIENCE_S)
        figures = {} if launcher == "resil" else {"save": run.both_report("save_time")[0][1]}
        for number in range(KILLS):
            step_s = [run.both_report("step_time")[0][1] for _ in range(3)][-1]
            before = run.both_report("step")[0][1]
            time.sleep(dice.random() * step_s)
            recovery_s = run.recovery_s(number % 2, PATIENCE_S)
            redone = before + 1 - run.both_report("step")[0][1]
            kills.append({"step": step_s, "recovery": recovery_s, "redone": max(redone, 0)})
        if launcher == "resil":
            events = read_events(Path(run.folder.name, ".resil/runs/latest"))
            firsts = [each for each in events if each["event"] == "first_step"][1:]
            for kill, event in zip(kills, firsts, strict=True):
                kill |= event["phases"] | {"error": abs(kill["recovery"] - event["recovery_s"])}
    return figures | {name: median(each.get(name, 0) for each in kills) for name in kills[-1]}


def time_lost(figures):
    """With torch.save, half an interval is redone, and the saves cost as much again."""
    if "save" in figures:
        return figures["recovery"] - figures["step"] + math.sqrt(2 * figures["save"] * FAULT_GAP_S)
    return figures["recovery"] + (figures["redone"] - 0.5) * figures["step"]


def rows():
    yield "Measure", "resil", *(Path(each).name for each in PEERS)
    for mode in MODES:
        ours, *theirs = columns = [measure(each, mode) for each in ("resil", *PEERS)]
        for title, figure in {
            "one step": lambda each: each["step"],
            "kill to the next step": lambda each: each["recovery"],
            "that, less one step": lambda each: each["recovery"] - each["step"],
            "time lost to a fault": time_lost,
        }.items():
            yield f"{mode}: {title}", *(f"{figure(each):.2f} s" for each in columns)
        yield f"{mode}: torch.save", "", *(f"{each['save']:.2f} s" for each in theirs)
        for name in [name for name in ours if name not in ("step", "recovery", "redone")]:
            title = 'error of "training again"' if name == "error" else f"the phase {name}"
            yield f"{mode}: {title}", f"{ours[name]:.2f} s", *[""] * len(theirs)
