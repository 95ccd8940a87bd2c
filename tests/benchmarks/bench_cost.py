"""All that protection and faults cost, under resil, torchrun with torch.save, and Ravex."""

import math
import os
import random
import re
import signal
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from cluster import free_port
from harness import BIN, Workspace

HERE = Path(__file__).parent
GAPS = {"10 minutes": 600, "hour": 3600, "day": 86_400}
JOBS = os.environ.get("JOBS", "gpt2 small lightning transformers").split()
KILLS, RESILS_SAVE_GAP_S = 3, 600
# To be measured in a short run, saves come more often than they would. The sums undo that.
SECONDS = {"gpt2": 75, "small": 45}
STEPS_BETWEEN_SAVES = {"gpt2": 6, "small": 200}
# One script serves all jobs, so it imports in functions what a job's own would import at its top.
IMPORTED_LATE = {
    "gpt2": "transformers.models.gpt2.modeling_gpt2",
    "lightning": "lightning",
    "transformers": "transformers.trainer",
}


class Step(NamedTuple):
    pid: int
    began: float
    ended: float
    snapshots: int


class Figures(NamedTuple):
    step_s: float
    between_steps_s: float  # This is the mean of the gaps that have no snapshot or save in them.
    recovery_s: float  # This is from a kill to the end of the next step, less one step.
    settling_s: float  # After each start, the early ones of those gaps take so much longer in all.
    save_s: float = 0.0  # It includes the processor time of threads that write in the background.
    snapshot_s: float = 0.0
    snapshot_gap_s: float = 0.0


@contextmanager
def workspace():
    with tempfile.TemporaryDirectory(prefix="cost-") as folder:
        work = Workspace(Path(folder))
        work.cold = True
        try:
            yield work
        finally:
            work.close()


def start(work, side, *words):
    command = [BIN / "torchrun", f"--master-port={free_port()}"]
    if side == "resil":
        command = [BIN / "resil", "launch", "--auto-resume", "--run-dir=run"]
    env = {"OMP_NUM_THREADS": "1"}
    if side == "ravex":
        env["PYTHONPATH"] = os.environ["RAVEX_FOLDER"]
    return work.start(*command, "--nproc-per-node=2", "--max-restarts=9", *words, env=env)


def steps_of(work, rank):
    file = work / f"steps-{rank}"
    rows = map(str.split, file.read_text().split("\n")[:-1] if file.exists() else [])
    return [Step(int(pid), float(a), float(b), int(count)) for pid, a, b, count in rows]


def await_steps(work, command, count, unlike_pid=None):
    """Return rank 0's steps in its latest process, once there are so many."""

    def enough():
        time.sleep(0.2)  # Looking more often would take time from the job.
        steps = steps_of(work, 0)
        latest = [step for step in steps if step.pid == steps[-1].pid != unlike_pid]
        return len(latest) >= count and latest

    return command.until(enough, f"{count} steps")


def background_s(pid, early_threads):
    """Return the processor time of all threads but these, including those that have ended."""
    process = psutil.Process(pid)
    early = (
        one.user_time + one.system_time for one in process.threads() if one.id in early_threads
    )
    return sum(process.cpu_times()[:2]) - sum(early)


def measure(side, model, loop):
    every, seconds = STEPS_BETWEEN_SAVES[model], SECONDS[model]
    words = [HERE / "cost_job.py", model, loop]
    if side == "resil":
        words.insert(0, f"--save-every={seconds / 3.5}s")
        if module := IMPORTED_LATE.get(model) or IMPORTED_LATE.get(loop):
            words.insert(0, f"--preload={module}")
    elif side != "none":
        words, seconds = [*words, side, every], seconds / 2.5
    with workspace() as work:
        command = start(work, side, *words)
        await_steps(work, command, 3)
        pids = [steps_of(work, rank)[0].pid for rank in (0, 1)]
        early = {pid: {thread.id for thread in psutil.Process(pid).threads()} for pid in pids}
        before = {pid: background_s(pid, early[pid]) for pid in pids}
        time.sleep(seconds)
        writing_s = max(background_s(pid, early[pid]) - before[pid] for pid in pids)
        # The later rank sets the pace, so a gap is from its end of a step to its next beginning.
        pairs = zip(steps_of(work, 0), steps_of(work, 1), strict=False)
        steps = [Step(*map(max, *pair)) for pair in pairs][2:]
        saves = work.events("save") if side == "resil" else []
        step_s = median(later.ended - step.ended for step, later in pairwise(steps))
        recoveries = [] if side == "none" else kill_a_few_times(work, command, step_s)
    gaps = {
        number: later.began - step.ended for number, (step, later) in enumerate(pairwise(steps), 3)
    }
    # A step's count of snapshots is from before the gap that follows it.
    counts = enumerate(pairwise(step.snapshots for step in steps), 3)
    with_snapshot = [number for number, (count, later) in counts if later > count]
    with_save = [event["step"] for event in saves if event["step"] in gaps]
    if side == "torch.save":
        with_save = [number for number in gaps if number % every == 0]
    # A write in the background also holds up the gaps beside it, which is a cost of that save.
    beside_a_write = {
        event["step"] + later
        for event in saves
        for later in range(1, math.ceil(event["write_s"] / step_s) + 1)
    }
    slowed = {*with_save, *(beside_a_write & gaps.keys()).difference(with_snapshot)}
    usual = [gap for n, gap in gaps.items() if n not in {*with_snapshot, *slowed}]
    usual_s = mean(usual[len(usual) // 3 :])
    settling_s = max(sum(usual) - len(usual) * usual_s, 0)
    figures = Figures(step_s, usual_s, median(recoveries or [0]), settling_s)
    if with_save:
        # resil allocates the memory for its first save, which is a cost of that start.
        once_s = gaps[with_save[0]] - gaps[with_save[-1]] if side == "resil" else 0
        blocked_s = sum(gaps[number] - usual_s for number in slowed) - once_s
        figures = figures._replace(settling_s=settling_s + once_s)
        figures = figures._replace(save_s=(blocked_s + max(writing_s, 0)) / len(with_save))
    if side == "resil":
        # The first two have allocated their memory, which a recovery's time has in it.
        snapshot_s = median(gaps[number] for number in with_snapshot[1:]) - usual_s
        last_two = [steps[number - 3].ended for number in with_snapshot[-2:]]
        figures = figures._replace(snapshot_s=snapshot_s, snapshot_gap_s=last_two[1] - last_two[0])
    print(side, model, loop, figures, file=sys.stderr)
    return figures


def kill_a_few_times(work, command, step_s):
    """The steps just after a recovery may be slow too, so three of them are timed."""
    dice, recoveries = random.Random(0), []
    for number in range(KILLS):
        time.sleep(dice.random() * step_s)
        pid, victim = steps_of(work, 0)[-1].pid, steps_of(work, number % 2)[-1].pid
        killed_at = time.monotonic()
        os.kill(victim, signal.SIGKILL)
        steps = await_steps(work, command, 4, unlike_pid=pid)
        recoveries.append(steps[2].ended - killed_at - 3 * step_s)
        print(f"kill to next step: {steps[0].ended - killed_at:.2f} s", file=sys.stderr)
    return recoveries


def share_lost(side, ours, plain, hooks_s, fault_gap_s):
    """A fault costs the recovery and, on average, half of the time between two kept states."""
    share = max(ours.between_steps_s - plain.between_steps_s, 0) / ours.step_s
    per_fault_s = ours.recovery_s + ours.settling_s
    if side == "ravex":  # By default it saves a delta after every step, so its steps are longer.
        share, interval_s = 1 - plain.step_s / ours.step_s, ours.step_s
    elif side == "resil":
        interval_s = ours.snapshot_gap_s * math.sqrt(min(fault_gap_s / 3600, 1))
        share += ours.snapshot_s / interval_s + ours.save_s / RESILS_SAVE_GAP_S
        share += hooks_s / ours.step_s
        per_fault_s += ours.snapshot_s * math.log2(interval_s / ours.step_s)  # the doubling ones
    else:
        interval_s = math.sqrt(2 * ours.save_s * fault_gap_s)
        share += ours.save_s / interval_s
    return share + (per_fault_s + interval_s / 2) / fault_gap_s


def added_to_a_step_s(*arguments):
    """The two take turns, and each one's quickest round counts."""
    times = {"resil": [], "none": []}
    for side in [*times] * 2:
        with workspace() as work:
            output = start(work, side, HERE / "empty_steps.py", *arguments).expect(0)
        times[side].append(float(re.search(r"microseconds (\S+)", output)[1]) / 1e6)
    print("empty steps", arguments, times, file=sys.stderr)
    return min(times["resil"]) - min(times["none"])


def rows():
    columns = "Step", "Snapshot", "Save", "Recovery", *(f"A fault every {gap}" for gap in GAPS)
    yield "Job", "Protection", *columns
    bare_s, hooks_s = added_to_a_step_s(), added_to_a_step_s("loader")
    for job in JOBS:
        model, loop = (job, "plain") if job in SECONDS else ("small", job)
        sides = ["resil", "torch.save", "ravex"] if loop == "plain" else ["resil", "none"]
        measured = {side: measure(side, model, loop) for side in sides}
        plain = measured.pop("none", None) or measured["torch.save"]
        for side, ours in measured.items():
            snapshot = f"{ours.snapshot_s * 1000:.0f} ms every {ours.snapshot_gap_s:.0f} s"
            times = (f"{s:.3g} s" * bool(s) for s in (ours.save_s, ours.recovery_s))
            shares = (f"{share_lost(side, ours, plain, hooks_s, gap):.2%}" for gap in GAPS.values())
            step = f"{ours.step_s * 1000:.0f} ms"
            yield job, side, step, snapshot * (side == "resil"), *times, *shares
    for source, seconds in (("a range", bare_s), ("a DataLoader", hooks_s)):
        yield f"An empty step over {source}", "resil", f"{seconds * 1e6:+.0f} µs", *[""] * 6
