"""The Checkpointer beside a bare copy, torch.save, async_save and torch.load."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil

from resil.core import read_events

RESIL = Path(sys.executable).with_name("resil")
ROUNDS, KILLS, TENSORS = 7, 100, 32


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def resident_bytes():
    return psutil.Process().memory_info().rss


def measure(size, with_adam):
    """With Adam, two thirds of the state are the optimizer's. Each attempt is one restore."""
    import torch
    from torch.distributed import checkpoint as dcp

    from resil.checkpoint import Checkpointer

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # as a rank has
    model = torch.nn.ParameterList(
        torch.ones(size // (12 if with_adam else 4) // TENSORS) for _ in range(TENSORS)
    )
    optimizer = (torch.optim.Adam if with_adam else torch.optim.SGD)(model.parameters())
    attempt, figures = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), {}

    def note(name, value):
        figures.setdefault(name, []).append(value)

    def whole():
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def torch_save():
        with open("plain.pt", "wb") as file:
            torch.save(whole(), file)
            os.fsync(file.fileno())

    def torch_load():
        state = torch.load("plain.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    checkpoints = Checkpointer("ckpt", {"model": model, "optimizer": optimizer}, overhead=1, keep=1)
    if attempt == 0:
        sum(each.sum() for each in model).backward()
        optimizer.step()
        checkpoints.restore()
        tensors = [each.detach() for each in model]
        tensors += [each for state in optimizer.state.values() for each in state.values()]
        copies = [each.clone() for each in tensors]
        before = resident_bytes()
        checkpoints.snapshot(1)
        note("snapshot memory", (resident_bytes() - before) / size)
        before = peak = resident_bytes()
        checkpoints.save(1)
        while not Path("ckpt/step-000001").exists():
            peak = max(peak, resident_bytes())
            time.sleep(0.002)
        note("save memory", (peak - before) / size)
        for step in range(2, 2 + ROUNDS):
            note("torch.save", timed(torch_save))
            note("copy", timed(lambda: list(map(torch.Tensor.copy_, copies, tensors))))
            note("save", timed(lambda step=step: checkpoints.save(step)))
            checkpoints.wait()
            began = time.perf_counter()
            future = dcp.async_save(whole(), checkpoint_id="async")
            note("async_save", time.perf_counter() - began)
            future.result()
            shutil.rmtree("async")
            note("snapshot", timed(lambda step=step: checkpoints.snapshot(step)))
    elif attempt % 2:
        note("restore", timed(checkpoints.restore))
    else:
        note("torch.load", timed(torch_load))
    torch.optim.SGD([torch.zeros(1)]).step()  # restarts that make no progress are delayed
    with open("figures", "a") as file:
        print(json.dumps(figures), file=file)
    os._exit(0) if attempt == 2 * ROUNDS else os.kill(os.getpid(), signal.SIGKILL)


def blocking(size, with_adam):
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--max-restarts={2 * ROUNDS}", "--preload=resil.training._checkpointer"]
        command = [RESIL, "launch", *options, __file__, "measure", str(size), str(with_adam)]
        job = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
        assert job.returncode == 0, job.stderr
        for line in Path(folder, "figures").read_text().splitlines():
            for name, values in json.loads(line).items():
                figures.setdefault(name, []).extend(values)
    return {name: median(values) for name, values in figures.items()}


def train(steps):
    """Until `stop` exists, if no number of steps is given."""
    import torch
    from ranks import Run

    from resil.checkpoint import Checkpointer

    run, rank = Run(), int(os.environ["RANK"])
    with (
        Checkpointer("ckpt", run.state, overhead=1) as checkpoints,
        open(f"steps-{rank}", "a") as log,
    ):
        step = checkpoints.restore()
        while step != steps:
            run.step()
            step += 1
            print(step, file=log, flush=True)
            checkpoints.snapshot(step)
            if step % 20 == 0:
                checkpoints.save(step)
            torch.distributed.broadcast(stop := torch.tensor(os.path.exists("stop")), 0)
            steps = step if stop else steps
    print(f"rank {rank} ended {step} {run.digest()}")
    torch.distributed.destroy_process_group()


def killed_and_unbroken():
    def start(folder, steps):
        options = ["--nproc-per-node=2", f"--max-restarts={KILLS}", "--run-dir=run"]
        command = [RESIL, "launch", *options, "--preload=ranks", __file__, "train", str(steps)]
        env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1] / "checkpoint")}
        with open(Path(folder, "output"), "w") as output:
            return subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)

    def ends(job, folder):
        assert job.wait(600) == 0, Path(folder, "output").read_text()[-3000:]
        return sorted(
            re.findall(r"rank (\d) ended (\d+) (\d+)", Path(folder, "output").read_text())
        )

    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as other:
        job = start(folder, -1)
        for attempt in range(KILLS):
            # Every fifth can land in start-up or in the restore.
            awaited = "start" if attempt % 5 == 4 else "first_step"
            while True:
                assert job.poll() is None, Path(folder, "output").read_text()[-3000:]
                events = [e for e in read_events(f"{folder}/run") if e.get("attempt") == attempt]
                pids = [event["pid"] for event in events if event["event"] == "start"]
                if len(pids) == 2 and any(event["event"] == awaited for event in events):
                    break
                time.sleep(0.02)
            time.sleep(chance.uniform(0, 0.3))
            os.kill(chance.choice(pids), signal.SIGKILL)
        Path(folder, "stop").touch()
        killed = ends(job, folder)
        logs = (map(int, Path(folder, f"steps-{rank}").read_text().split()) for rank in (0, 1))
        redone = [before + 1 - after for log in logs for before, after in pairwise(log)]
        same = killed == ends(start(other, killed[0][1]), other)
    return f"{'the same' if same else 'OTHER'} bits after {killed[0][1]} steps", max(redone)


def rows():
    columns = [blocking(size, with_adam) for with_adam in (0, 1) for size in (10**8, 10**9)]
    yield "Measure", "Model, 100 MB", "Model, 1 GB", "With Adam, 100 MB", "With Adam, 1 GB"
    for name in ("copy", "snapshot", "save", "async_save", "torch.save", "restore", "torch.load"):
        yield name, *(f"{figures[name] * 1000:.0f} ms" for figures in columns)
    for name in ("snapshot memory", "save memory"):
        yield name, *(f"{figures[name]:.2f} copies" for figures in columns)
    bits, redone = killed_and_unbroken()
    yield f"{KILLS} SIGKILLs", bits, f"at most {redone} steps redone for each", "", ""


if __name__ == "__main__":
    {"measure": measure, "train": train}[sys.argv[1]](*map(int, sys.argv[2:]))
