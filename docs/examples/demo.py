"""Train gpt.py under `resil launch`, SIGKILL a rank half-way, and watch training carry on."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from resil.core import read_events

STEPS, KILL_AFTER_STEP = 400, 200


def kill_rank_1(run_dir):
    starts = (event for event in read_events(run_dir) if event["event"] == "start")
    pid = next(event["pid"] for event in starts if event["container"] == "rank-1")
    print(f"\n>>> kill -KILL {pid}   # rank 1\n")
    os.kill(pid, signal.SIGKILL)


def main(folder):
    script = Path(__file__).resolve().with_name("gpt.py")
    options = ["--nproc-per-node", "2", "--max-restarts", "3", "--run-dir", "run"]
    print(f">>> resil launch {' '.join(options)} gpt.py\n")
    job = subprocess.Popen(
        [sys.executable, "-m", "resil.cli", "launch", *options, script, "--steps", str(STEPS)],
        cwd=folder,
        # Two ranks on the CPU, whatever GPUs there are, and none of c10d's remarks on DNS.
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "TORCH_CPP_LOG_LEVEL": "ERROR"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    losses = {}
    for line in job.stdout:
        print(line, end="", flush=True)
        if logged := re.match(r"step +(\d+) +loss ([\d.]+)", line):
            step = int(logged[1])
            if step == KILL_AFTER_STEP and step not in losses:
                kill_rank_1(folder / "run")
            losses[step] = float(logged[2])
    if job.wait() != 0:
        sys.exit(f"The demo failed: resil launch exited {job.returncode}.")
    recovery_s = max(event.get("recovery_s") or 0 for event in read_events(folder / "run"))
    print(
        f"\nTraining again {recovery_s:.2f} s after the kill. The loss was "
        f"{losses[KILL_AFTER_STEP]:.2f} then, and {losses[STEPS]:.2f} at the end."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="resil-demo-") as scratch:
        main(Path(scratch))
