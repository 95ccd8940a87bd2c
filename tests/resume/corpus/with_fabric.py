"""Lightning's Fabric, with a metric object that has state of its own."""

import torch
import toy
from lightning.fabric import Fabric
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric


def train(fabric):
    toy.seed()
    model, mean = toy.network(), MeanMetric()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.01))
    loader = fabric.setup_dataloaders(DataLoader(toy.Noisy(), 8, shuffle=True))
    for _ in range(5):
        for x, y in loader:
            optimizer.zero_grad()
            fabric.backward(loss := toy.error(model, x, y))
            optimizer.step()
            mean.update(loss.detach())
    toy.report(model, mean.compute())


Fabric(accelerator="cpu").launch(train)
