"""A model of 1B parameters on one GPU, under resil and under torchrun with torch.save."""

import json
import math
import re
import sys
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
from bench_cost import RESILS_SAVE_GAP_S, workspace

from cluster import free_port
from harness import BIN

JOB = Path(__file__).with_name("gpu_job.py")
HOUR_S = 3600
STEPS, LAST_LONG_STEP, KILLS = 84, 64, (34, 42, 50)
SNAPSHOTS = (12, 20, 24, 28, 40, 48, 58, 62, 68, 74, 80)  # These come beside resil's own.
SAVE_GAP = "25s" if torch.cuda.device_count() else "2s"


def run(side):
    """Return the job's log, the launcher's output and resil's saves."""
    command, kills = [sys.executable, "-m", "torch.distributed.run"], KILLS[:1]
    command.append(f"--master-port={free_port()}")
    if side == "resil":
        command = [BIN / "resil", "launch", "--auto-resume", "--run-dir=run"]
        command, kills = [*command, f"--save-every={SAVE_GAP}"], KILLS
    env = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "RESIL_SNAPSHOT_AT": ",".join(map(str, SNAPSHOTS))}
    with workspace() as work:
        words = "--max-restarts=3", JOB, side, STEPS, LAST_LONG_STEP, *kills
        output = work.start(*command, *words, env=env).expect(0)
        text = (work / "log").read_text()
        saves = work.events("save") if side == "resil" else []
        print(side, output, text, saves, sep="\n", file=sys.stderr)
        return list(map(json.loads, text.splitlines())), output, saves


def of_kind(log, kind):
    return [row for row in log if row["kind"] == kind]


def timed_steps(log):
    """A step's time has in it what came before it. The first ones of a process are left out."""
    steps = of_kind(log, "step")
    for (earlier, row), two_before in zip(pairwise(steps[1:]), steps, strict=False):
        if row["attempt"] == two_before["attempt"]:
            yield row | {
                "seconds": row["at"] - earlier["at"],
                "has_snapshot": row["snapshots"] > earlier["snapshots"],
                "is_writing": row["is_writing"] or earlier["is_writing"],
            }


def step_s(log, *, is_long=True, has_snapshot=False):
    steps = (row for row in timed_steps(log) if (row["step"] <= LAST_LONG_STEP) == is_long)
    steps = [row for row in steps if row["has_snapshot"] == has_snapshot]
    # The first two snapshots of a process get their memory, which counts as part of a recovery.
    steps = [row for row in steps if row["snapshots"] > 2 or not has_snapshot]
    return median(row["seconds"] for row in [r for r in steps if not r["is_writing"]] or steps)


def recovery_s(log):
    """Return the time from a kill to the end of the seventh step after it, less those steps."""
    steps, times = of_kind(log, "step"), []
    for kill in of_kind(log, "kill"):
        seventh = [row for row in steps if row["attempt"] == kill["attempt"] + 1][6]
        times.append(seventh["at"] - kill["at"] - 7 * step_s(log))
    return median(times)


def save_s(log, saves):
    """The first save gets its memory, once for the job. A write also slows the steps beside it."""
    steps = (row for row in timed_steps(log) if row["is_writing"] and not row["has_snapshot"])
    beside = [row["seconds"] / step_s(log) for row in steps if row["step"] <= LAST_LONG_STEP]
    slowdown = max(1 - 1 / median(beside or [1]), 0)
    return min(save["blocked_s"] for save in saves) + slowdown * median(s["write_s"] for s in saves)


def rows():
    ours, output, saves = run("resil")
    theirs, _, _ = run("torch.save")
    parameters = of_kind(ours, "built")[0]["parameters"]
    device = (
        torch.cuda.get_device_name() if torch.cuda.device_count() else "the CPU, as a rehearsal"
    )
    yield f"{12 * parameters / 1e9:.1f} GB of state on {device}", "resil", "torchrun"

    staging_s = min(row["seconds"] for row in of_kind(theirs, "async_save"))
    held_s = {}
    for is_long, length in ((True, "long"), (False, "short")):
        usual_s = [step_s(log, is_long=is_long) for log in (ours, theirs)]
        yield f"A {length} step between snapshots", *(f"{s * 1000:.1f} ms" for s in usual_s)
        held_s[is_long] = step_s(ours, is_long=is_long, has_snapshot=True) - usual_s[0]
        cells = f"{held_s[is_long] * 1000:.0f} ms", f"{staging_s * 1000:.0f} ms with `async_save`"
        yield f"Held up by a snapshot before a {length} step", *cells

    saves_s = save_s(ours, saves), of_kind(theirs, "torch.save")[0]["seconds"]
    recoveries_s = recovery_s(ours), recovery_s(theirs)
    yield "A save", f"{saves_s[0]:.2f} s", f"{saves_s[1]:.2f} s with `torch.save`"
    yield "Recovery from a kill", *(f"{seconds:.1f} s" for seconds in recoveries_s)

    # A fault costs the recovery and, on average, half of the time between two kept states.
    pace = re.search(r"will be taken (?:every ([\d.]+) s|each step)", output)
    gaps_s = float(pace[1] or step_s(ours)), math.sqrt(2 * saves_s[1] * HOUR_S)
    yield "Time between kept states", *(f"{seconds:.0f} s" for seconds in gaps_s)
    shares = [(s + gap_s / 2) / HOUR_S for s, gap_s in zip(recoveries_s, gaps_s, strict=True)]
    shares[0] += held_s[True] / gaps_s[0] + saves_s[0] / RESILS_SAVE_GAP_S
    shares[0] += max(step_s(ours) / step_s(theirs) - 1, 0)
    shares[0] += held_s[True] * max(math.log2(gaps_s[0] / step_s(ours) / 7), 0) / HOUR_S
    shares[1] += saves_s[1] / gaps_s[1]
    yield "Total cost at a fault an hour", *(f"{share:.2%}" for share in shares)

    is_same = of_kind(ours, "end")[0]["sums"] == of_kind(theirs, "end")[0]["sums"]
    yield "Final weights after three kills", "the same bits" if is_same else "OTHER BITS", ""
