"""What it costs that --auto-resume looks at all of a script's state."""

import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import BIN

AUTO_RESUME = BIN / "resil", "launch", "--auto-resume", "--fresh"
ROUNDS = 5
HEAD = """
import os, resource, signal, time
import numpy as np, torch, xxhash
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters())
def update():
    optimizer.zero_grad()
    loss = model(torch.randn(16, 8)).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()
def record(step):
    return {"step": step, "loss": step / 7, "rate": 0.001, "phase": "train"}
"""
HISTORY = """
history = [record(step) for step in range(20_000)]
began = time.process_time()
for epoch in range({epochs}):
    for step in range(3000 // {epochs}):
        history.append(record(step) | {{"loss": update()}})
print("figure", time.process_time() - began, len(history))
"""
# A snapshot comes between the end of one pass and the beginning of the next.
ONE_SNAPSHOT = """
{before}
gaps, ended = [], time.perf_counter()
for step in range(12):
    gaps.append(time.perf_counter() - ended)
    update()
    {change}
    ended = time.perf_counter()
print("figure", sorted(gaps[7:])[2], len(data))
began = time.perf_counter()
isinstance(data, np.ndarray) and xxhash.xxh3_64(data).digest()
print("figure", time.perf_counter() - began)
"""
DICTS = "data = [record(step) for step in range(200_000)]"
REPLAY_BUFFER = """
buffer = np.zeros((1000, 250_000), np.float32)
for episode in range({episodes}):
    for step in range(12 // {episodes}):
        is_first = episode == step == 0
        for row in range({rows}) if is_first else [step]:
            buffer[row] = row + step + 1
        update()
        is_late = episode * (12 // {episodes}) + step == 9
        if is_late and os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        if is_late:
            print("figure", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
"""


def figures(script, *command, **env):
    """Return what the script prints, and the CPU time of all the processes."""
    with tempfile.TemporaryDirectory(prefix="state-") as folder:
        Path(folder, "train.py").write_text(HEAD + script)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        output = subprocess.check_output(
            [*command, "train.py"],
            cwd=folder,
            env=os.environ | {"OMP_NUM_THREADS": "1", **env},
            text=True,
            stderr=subprocess.STDOUT,
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert "auto-resume cannot" not in output, output
    assert "SIGKILL" not in output or "; verified" in output, output
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return [*map(float, re.findall(r"^figure (\S+)", output, re.MULTILINE)), cpu_s]


def history_rows(epochs):
    script = HISTORY.format(epochs=epochs)
    pairs = [figures(script, *AUTO_RESUME) + figures(script, sys.executable) for _ in range(ROUNDS)]
    loop, whole, plain_loop, plain_whole = map(statistics.median, zip(*pairs, strict=True))
    label = f"3,000 steps in {epochs} pass{'es' * (epochs > 1)} that extend 20,000 dicts"
    for part, ours, plain in ("the loop", loop, plain_loop), ("the job", whole, plain_whole):
        yield (
            f"{label}: CPU time of {part}",
            f"{ours:.2f} s",
            f"{plain:.2f} s",
            f"{ours / plain:.2f}",
        )


def snapshot_rows():
    cases = {
        "200,000 dicts that the loop extends": (DICTS, "data.append(record(step))"),
        "200,000 dicts that it leaves alone": (DICTS, "pass"),
        "10 GB that it leaves alone, beside hashing that": ("data = np.ones(10**10, 'u1')", "pass"),
    }
    for label, (before, change) in cases.items():
        script = ONE_SNAPSHOT.format(before=before, change=change)
        seconds, hashing, _ = figures(script, *AUTO_RESUME, RESIL_SNAPSHOT_AT="7,8,9,10,11")
        beside = (f"{hashing:.2f} s", f"{seconds / hashing:.2f}") if "GB" in label else ("", "")
        yield f"One snapshot with {label}", f"{seconds:.2f} s", *beside


def memory_rows():
    for label, rows, episodes in ("a tenth full", 100, 1), ("full", 1000, 1), ("full", 1000, 3):
        script = REPLAY_BUFFER.format(rows=rows, episodes=episodes)
        ours, *_ = figures(script, *AUTO_RESUME, RESIL_SNAPSHOT_AT="5,9")
        plain, *_ = figures(script, sys.executable)
        label += ", in episodes" * (episodes > 1)
        extra = f"{ours - plain:.2f} GB more"
        yield (
            f"Peak memory in a restore, with a buffer of 1 GB, {label}",
            f"{ours:.2f} GB",
            f"{plain:.2f} GB",
            extra,
        )


def rows():
    yield "", "`--auto-resume`", "`python`", "Ratio"
    yield from history_rows(1)
    yield from history_rows(30)
    yield from snapshot_rows()
    yield from memory_rows()
