"""What the scripts of all adapters share: the data, the model, and the rate in a config file."""

import json
import os
import zlib
from pathlib import Path

import torch
from torch import nn

STEPS, BATCH = 24, 4


def rate():
    return json.loads(Path(os.environ.get("CONFIG", "config.json")).read_text())["rate"]


def rows():
    torch.manual_seed(0)
    return torch.randn(8 * BATCH, 4) * float(Path("data.txt").read_text())


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3000), nn.Dropout(), nn.Linear(3000, 1))


def report(model):
    print("result", zlib.crc32(repr([weight.tolist() for weight in model.parameters()]).encode()))
