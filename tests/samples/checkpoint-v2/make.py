"""How this sample was written: python make.py. The tests build the same state to restore it."""

import random

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from resil.checkpoint import Checkpointer, Epochs


class Noisy(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + random.random()


def build():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    return {
        "model": model,
        "optimizer": torch.optim.SGD(model[0].parameters()),
        "data": Epochs(DataLoader(Noisy(), 2, shuffle=True, num_workers=2), 1),
        "notes": {},
    }


if __name__ == "__main__":
    state = build()
    torch.manual_seed(0)
    batches = [batch.tolist() for batch in state["data"].loader]
    state = build()
    torch.manual_seed(0)
    with Checkpointer(".", state) as checkpoints:
        state["optimizer"].step()
        state["optimizer"].add_param_group({"params": state["model"][1].parameters(), "lr": 0.5})
        state["model"][1].eval()
        state["notes"].update({"rest": batches[3:], 1: torch.ones(()), "1": torch.zeros(())})
        stream = state["data"].batches()
        for _ in range(3):
            next(stream)
        checkpoints.save(3)
