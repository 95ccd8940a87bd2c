"""What the stacks share: small data, faults at named moments, and the record that is compared."""

import os
import random
import signal
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils import data

EPOCHS, BATCHES, ACCUMULATED, SIZE = 3, 6, 2, 2
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SAMPLES = BATCHES * SIZE * WORLD
# Each has a second fault soon after the resume from the first.
MOMENTS = {
    "mid-epoch": ["batch-7", "batch-9"],
    "last batch": ["batch-11", "batch-13"],
    "in validation": ["validation-1", "batch-15"],
    "in accumulation": ["batch-8", "batch-14"],
}


class Augmented(data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return torch.tensor([index / 10, torch.rand(()), random.random(), np.random.rand()]).float()


class Stream(data.IterableDataset):
    def __iter__(self):
        for index in np.random.permutation(BATCHES * SIZE):
            yield torch.tensor([index / 10, RANK, 1, np.random.rand()]).float()


def loader(kind, sampler=False):
    order = {"sampler": data.DistributedSampler(Augmented(), WORLD, RANK)} if sampler else {}
    order = order or {"shuffle": True}
    if kind == "stream":
        return data.DataLoader(Stream(), SIZE)
    if kind == "torchdata":
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(Augmented(), SIZE, **order)
    workers = {"plain": 0, "workers": 2, "persistent": 2}[kind]
    keep = kind == "persistent"
    return data.DataLoader(Augmented(), SIZE, num_workers=workers, persistent_workers=keep, **order)


def network():
    backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))
    return nn.Sequential(backbone, nn.Linear(8, 1))


def seed_all(seed):
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(seed)


def store():
    """With STORE, each case keeps its state at a URL of its own."""
    return (url := os.environ.get("STORE")) and "/".join([url, *Path.cwd().parts[-2:]])


def reach(moment):
    """A fault strikes the last rank, and only once."""
    for fault in os.environ.get("FAULTS", "").split():
        kind, _, due = fault.partition(":")
        if due == moment and RANK == WORLD - 1 and not os.path.exists(fault):
            Path(fault).touch()
            os.kill(os.getpid(), {"kill": signal.SIGKILL, "notice": signal.SIGTERM}[kind])


def record(number, batch, optimizer):
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    with open(f"batches-{RANK}", "a") as file:
        print(f"{number:03}", batch.tolist(), rates, file=file)
    reach(f"batch-{number}")


def finish(*modules):
    values = [[each.tolist() for each in module.state_dict().values()] for module in modules]
    Path(f"bits-{RANK}").write_text(str(zlib.crc32(repr(values).encode())))
