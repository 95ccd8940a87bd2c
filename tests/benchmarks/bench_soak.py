"""30 minutes of healthy training under `--hang-timeout auto`, with a busy loop for every core."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from resil.core import read_events

MINUTES = 30


def train():
    """With no heartbeat() or section(), and with validations that outlast the learnt limit."""
    import torch
    import torch.distributed as dist

    sys.path.insert(0, str(Path(__file__).parents[2] / "docs" / "examples"))
    from gpt_model import GPT, Corpus

    from resil.signals import DistributedSignalHandler

    dist.init_process_group("gloo")
    corpus = Corpus.load(None)
    windows = corpus.windows()
    model = GPT(len(corpus.alphabet))
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    validations_s, ballast = [5, 90, 500], torch.zeros(25_000_000)
    with DistributedSignalHandler() as signals:
        for step in range(1, 10**9):
            optimizer.zero_grad()
            parallel(windows[torch.randint(len(windows), (16,))]).backward()
            optimizer.step()
            if signals.should_stop():
                break
            if step % 300 == 0 and dist.get_rank() == 0:  # rank 1 waits meanwhile
                end = time.monotonic() + (validations_s.pop(0) if validations_s else 20)
                with torch.no_grad():
                    while time.monotonic() < end:
                        model(windows[:16])
                with open("model.pt", "wb") as file:
                    torch.save([model.state_dict(), ballast], file)
                    os.fsync(file.fileno())
                print("validated and saved")


def rows():
    yield "Minutes", "Steps", "Validations and saves", "Kills"
    spin = [sys.executable, "-c", "while True: pass"]
    load = [subprocess.Popen(spin) for _ in os.sched_getaffinity(0)]
    try:
        with tempfile.TemporaryDirectory() as folder:
            resil = Path(sys.executable).with_name("resil")
            options = ["--hang-timeout=auto", f"--time-limit={MINUTES}m", "--grace=2m"]
            command = [resil, "launch", "--nproc-per-node=2", "--run-dir=run", *options, __file__]
            began = time.monotonic()
            job = subprocess.run(command, cwd=folder, capture_output=True, timeout=MINUTES * 70)
            events = read_events(f"{folder}/run")
    finally:
        for process in load:
            process.kill()
            process.wait()
    steps = max(event.get("steps", 0) for event in events)
    kills = sum(event["event"] == "hang" for event in events)
    minutes = f"{(time.monotonic() - began) / 60:.1f}"
    yield minutes, str(steps), str(job.stdout.count(b"validated and saved")), str(kills)


if __name__ == "__main__":
    train()
