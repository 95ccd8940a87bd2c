"""Train gpt_plain.py with --auto-resume, SIGKILL a rank half-way, and compare with torchrun."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from resil.core import read_events

STEPS, KILL_AFTER_STEP = 150, 75
RUN = ".resil/runs/latest"


def kill_rank_1(run_dir):
    starts = (event for event in read_events(run_dir) if event["event"] == "start")
    pid = next(event["pid"] for event in starts if event["container"] == "rank-1")
    print(f"\n>>> kill -KILL {pid}   # rank 1\n")
    os.kill(pid, signal.SIGKILL)


def train(folder, kill):
    """Returns the final weights."""
    folder.mkdir()
    script = Path(__file__).resolve().with_name("gpt_plain.py")
    if kill:
        name, module = "resil launch", ["resil.cli", "launch"]
        options = ["--auto-resume", "--nproc-per-node", "2"]
    else:
        name, module = "torchrun", ["torch.distributed.run"]
        options = ["--master-addr", "127.0.0.1", "--nproc-per-node", "2"]
    print(f">>> {name} {' '.join(options)} {script.name}", flush=True)
    job = subprocess.Popen(
        [sys.executable, "-m", *module, *options, script, "--steps", str(STEPS)],
        cwd=folder,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},  # The two ranks share the CPU.
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    output, killed = [], False
    for line in job.stdout:
        output.append(line)
        if kill:
            print(line, end="", flush=True)
            if re.match(rf"step +{KILL_AFTER_STEP} ", line) and not killed:
                killed = True
                kill_rank_1(folder / RUN)
    if job.wait() != 0:
        sys.exit(f"{''.join(output[-20:])}The demo failed: {name} exited {job.returncode}.")
    return torch.load(folder / "gpt.pt")


def main(folder):
    weights = train(folder / "killed", kill=True)
    events = read_events(folder / "killed" / RUN)
    recovery_s = max(event.get("recovery_s") or 0 for event in events)
    print(f"\nTraining again {recovery_s:.2f} s after the kill. Now the same with no kill:\n")
    unbroken = train(folder / "unbroken", kill=False)
    if different := [name for name in weights if not torch.equal(weights[name], unbroken[name])]:
        sys.exit(f"The demo failed: the two runs differ in {', '.join(different)}.")
    count = sum(tensor.numel() for tensor in weights.values())
    print(f"\nAll {count:,} weights of the killed run equal the unbroken run's, bit for bit.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="resil-demo-") as scratch:
        main(Path(scratch))
