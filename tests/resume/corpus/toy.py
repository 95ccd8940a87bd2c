"""The data and the models that the corpus's scripts share."""

import random
import zlib

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset


def seed(number=0):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def points(count=48):
    dice = torch.Generator().manual_seed(count)
    inputs = torch.randn(count, 4, generator=dice)
    return inputs, inputs.sum(1, keepdim=True).sin()


class Noisy(Dataset):
    def __init__(self, count=48):
        self.inputs, self.targets = points(count)
        self.strength = 0.1

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = torch.rand(4) + random.random() + np.random.rand()
        return self.inputs[index] + self.strength * noise, self.targets[index]


def network(inputs=4, outputs=1):
    layers = nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(8, outputs))


def error(model, inputs, targets):
    return (model(inputs) - targets).square().mean()


def update(model, optimizer, inputs, targets):
    optimizer.zero_grad()
    loss = error(model, inputs, targets)
    loss.backward()
    optimizer.step()
    return loss.item()


def report(*things):
    def plain(thing):
        if isinstance(thing, nn.Module):
            tensors = thing.state_dict().values()
            return [getattr(each, "to_local", each.clone)().tolist() for each in tensors]
        return thing.tolist() if hasattr(thing, "tolist") else thing

    text = f"result {zlib.crc32(repr([plain(each) for each in things]).encode())}\n"
    print(text, end="")
