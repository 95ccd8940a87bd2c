"""A GPT-2 of 82 million parameters loses one of its two ranks, under resil and under torchrun."""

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
PATIENCE_S = 600
STANDBY, LATEST = "--restart-mode=standby", ".resil/runs/latest"


def await_standby(run, count):
    log, deadline = Path(run.folder.name, LATEST, "pod.log"), time.monotonic() + PATIENCE_S
    while log.read_text().count("standby workers are ready") < count:
        assert time.monotonic() < deadline, f"waited for the standby workers\n{log.read_text()}"
        run.both_report("step")


def measure(launcher, mode, *options):
    env, dice, kills = {"BENCH_COMPILE": "1" * (mode == "compiled")}, random.Random(0), []
    with Run(launcher, *options, script="gpt2_steps.py", **env) as run:
        run.first_step(PATIENCE_S)
        figures = {} if launcher == "resil" else {"save": run.both_report("save_time")[0][1]}
        for number in range(KILLS):
            if STANDBY in options:
                await_standby(run, number + 1)
            # With a fixed count, each kill would be as far from a paced snapshot as the last.
            step_s = median(run.both_report("step_time")[0][1] for _ in range(dice.randint(3, 8)))
            before = run.both_report("step")[0][1]
            time.sleep(dice.random() * step_s)
            recovery_s = run.recovery_s(number % 2, PATIENCE_S)
            redone = before + 1 - run.both_report("step")[0][1]
            kills.append({"step": step_s, "recovery": recovery_s, "redone": max(redone, 0)})
        if launcher == "resil":
            events = read_events(Path(run.folder.name, LATEST))
            firsts = [each for each in events if each["event"] == "first_step"][1:]
            for kill, event in zip(kills, firsts, strict=True):
                kill |= event["phases"] | {"error": abs(kill["recovery"] - event["recovery_s"])}
    return figures | {name: median(each.get(name, 0) for each in kills) for name in kills[-1]}


def rows():
    yield "Measure", "resil", "resil with standby", *(Path(each).name for each in PEERS)
    for mode in MODES:
        columns = [measure("resil", mode), measure("resil", mode, STANDBY)]
        columns += [measure(each, mode) for each in PEERS]
        for each in columns:
            each["less one step"] = each["recovery"] - each["step"]
        for name in {name: None for each in columns for name in each}:
            cells = (f"{each[name]:.2f}" if name in each else "" for each in columns)
            yield f"{mode}: {name}", *cells
