"""The whole step is compiled, with a loop inside it. The result has the count of graph breaks."""

import torch
import toy
from torch.utils.data import DataLoader


def deepen(layer, x):
    for _ in range(2):
        x = layer(x).tanh()
    return x


@torch.compile(backend="aot_eager", fullgraph=True)
def loss_of(x, y):
    return toy.error(model, deepen(layer, x), y)


@torch.compile(backend="aot_eager")
def train_step(x, y):
    for part in range(2):
        loss_of(x[part::2], y[part::2]).backward()


toy.seed()
model, layer = toy.network(), torch.nn.Linear(4, 4)
scripted = getattr(torch.jit, "script", lambda module: module)(torch.nn.Tanh())  # It is going.
optimizer = torch.optim.Adam([*model.parameters(), *layer.parameters()], 0.01)
for _ in range(5):
    for x, y in DataLoader(toy.Noisy(), 8, shuffle=True):
        optimizer.zero_grad()
        train_step(scripted(x), y)
        optimizer.step()
counters = torch._dynamo.utils.counters
toy.report(model, layer, sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"])
