"""`resil drill` on a tiny script, and `resil report` on a million events."""

import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

RESIL = Path(sys.executable).with_name("resil")
EVENTS, NODES, RUNS = 1_000_000, 4, 3


def measured(folder, *args):
    """Seconds, and the peak of resident megabytes."""
    began = time.monotonic()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([RESIL, *args], cwd=folder, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0
    return time.monotonic() - began, usage.ru_maxrss / 1000


def one_round(attempt, samples):
    """Of a node with eight workers, 10 s apart."""
    ranks = [f"rank-{rank}" for rank in range(8)]
    yield "attempt", {}
    yield from (
        ("start", {"container": rank, "pid": 1, "command": "python train.py"}) for rank in ranks
    )
    yield "first_step", {"from_step": attempt * samples * 99}
    for sample in range(1, samples + 1):
        yield "steps", {"steps": 100 * sample}
        yield "usage", {"workers": {rank: {"cpu": 1.0, "memory": 10**9 + sample} for rank in ranks}}
        if sample % 10 == 0:
            yield "save", {"step": sample, "blocked_s": 0.1, "write_s": 2}
    yield from (("exit", {"container": rank, "returncode": 1, "ago_s": 0.1}) for rank in ranks)
    yield "failure", {"cause": "rank 3 raised ValueError at train.py:41 in load: bad batch"}


def write_events(folder, samples):
    (folder / "events").mkdir()
    for node in range(NODES):
        with open(folder / f"events/launcher.node{node}.1.jsonl", "w") as file:
            launch = {"event": "launch", "pod": f"node{node}", "meeting": "m"}
            print(json.dumps({"time": 1.8e9, **launch}), file=file)
            count = attempt = 0
            while count < EVENTS / NODES:
                for name, fields in one_round(attempt, samples):
                    count += 1
                    line = {"version": 1, "time": 1.8e9 + 5 * count, "event": name}
                    print(json.dumps(line | {"attempt": attempt} | fields), file=file)
                attempt += 1


def report_rows():
    for title, samples in (("in long rounds", 1000), ("in 47,000 failed rounds", 1)):
        with tempfile.TemporaryDirectory() as folder:
            write_events(Path(folder), samples)
            runs = [measured(folder, "report", "--html=page.html", ".") for _ in range(RUNS)]
            seconds, megabytes = map(median, zip(*runs, strict=True))
            yield (
                f"A report with a page, of a million events {title}",
                f"{seconds:.1f} s, {megabytes:.0f} MB",
            )


def rows():
    yield "Measure", "resil"
    with tempfile.TemporaryDirectory() as folder:
        script = runpy.run_path(Path(__file__).parents[1] / "drill/scripts.py")["RIGHT"]
        Path(folder, "train.py").write_text(script)
        command = ["drill", "--faults=kill,preempt", "train.py", "{run_dir}"]
        seconds = median(measured(folder, *command)[0] for _ in range(RUNS))
        yield "A drill of a tiny script, with kill and preempt", f"{seconds:.1f} s"
    yield from report_rows()
