"""What tracking a DataLoader costs, and what a snapshot of many tensors costs."""

import json
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

import torch
from torch.utils.data import DataLoader, Dataset

from resil.checkpoint import Checkpointer

ROUNDS = 7


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


class Images(Dataset):
    def __len__(self):
        return 6400

    def __getitem__(self, index):
        image, (x, y) = torch.rand(3, 40, 40), torch.randint(8, (2,)).tolist()
        return (image[:, x : x + 32, y : y + 32].flip(2) - 0.5) / 0.25, index


def throughput(dataset):
    plain, tracked = (DataLoader(dataset, 32, True, num_workers=2) for _ in range(2))
    Checkpointer("unused", {"data": tracked})
    pairs = [
        [timed(lambda each=each: sum(1 for _ in each)) for each in (tracked, plain)]
        for _ in range(3 * ROUNDS)
    ]
    ours, theirs = (len(plain) / median(times) for times in zip(*pairs, strict=True))
    return f"{ours:.0f} batches a second", f"{theirs:.0f} untracked", f"{ours / theirs:.1%}"


def resume_s(done):
    """Return the time from the start of the restore to the first batch."""
    with tempfile.TemporaryDirectory() as folder:
        loaders = [DataLoader(range(10**6), 100, True) for _ in range(ROUNDS + 1)]
        with Checkpointer(folder, {"data": (first := loaders.pop())}) as checkpoints:
            batches = iter(first)
            sum(1 for _ in islice(batches, done // 100))
            checkpoints.save(1)
        times = []
        for loader in loaders:
            with Checkpointer(folder, {"data": loader}) as checkpoints:
                times.append(timed(lambda: (checkpoints.restore(), next(iter(loader)))))  # noqa: B023
        return median(times)


def bare_copy_s(model):
    copies = [each.clone() for each in model.state_dict().values()]

    def copy():
        for target, source in zip(copies, model.state_dict().values(), strict=True):
            target.copy_(source)

    return median(timed(copy) for _ in range(ROUNDS))


def measure():
    """Each model has 400 MB."""
    torch.set_num_threads(1)
    figures = {}
    for name, count, size in [("many", 20_000, 5000), ("few", 200, 500_000)]:
        model = torch.nn.ParameterList(torch.ones(size) for _ in range(count))
        with Checkpointer(name, {"model": model}, overhead=1, keep=1) as checkpoints:
            snapshots, saves, wholes = [], [], []
            for step in range(1, ROUNDS + 5):
                snapshots.append(timed(lambda step=step: checkpoints.snapshot(step)))
            for step in range(20, 24):
                saves.append(timed(lambda step=step: checkpoints.save(step)))
                wholes.append(saves[-1] + timed(checkpoints.wait))
        bare = bare_copy_s(model)
        figures[name] = median(snapshots[4:]), median(saves[1:]), median(wholes[1:]), bare
    Path("figures").write_text(json.dumps(figures))


def rows():
    yield "Measure", "resil", "Beside", "Ratio"
    yield "Small images with augmentation, 2 workers", *throughput(Images())
    yield "Bare numbers, 2 workers", *throughput(range(32_000))
    late, early = resume_s(900_000), resume_s(0)
    yield "Resume at sample 900,000", f"{late:.2f} s", f"{early:.2f} s at sample 0", ""
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("resil"), "launch", __file__]
        subprocess.run(command, cwd=folder, check=True, timeout=900, stderr=subprocess.DEVNULL)
        figures = json.loads(Path(folder, "figures").read_text())
    for title, ours, beside, call in [
        ("`snapshot` of 20,000 tensors, beside 200", "many", "few", 0),
        ("`save` of the same", "many", "few", 1),
        ("The same until it is on disk", "many", "few", 2),
        ("A bare `state_dict` and copy of the same", "many", "few", 3),
    ]:
        a, b = figures[ours][call], figures[beside][call]
        yield title, f"{1000 * a:.0f} ms", f"{1000 * b:.0f} ms", f"{a / b:.2f}"


if __name__ == "__main__":
    measure()
