"""The loop changes a config, a table and the labels of its data set."""

import pandas
import torch
import toy
from omegaconf import OmegaConf
from torch.utils.data import DataLoader


class Relabelled(toy.Noisy):
    def __init__(self):
        super().__init__()
        self.labels = {}

    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs, target + self.labels.get(index, 0)


toy.seed()
config, log = (
    OmegaConf.create({"data": {"scale": 1.0}}),
    pandas.DataFrame(columns=["epoch", "loss"]),
)
data, model = Relabelled(), toy.network()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(5):
    for x, y in DataLoader(data, 8):
        loss = toy.update(model, optimizer, x * config.data.scale, y)
    config.data.scale *= 0.9
    data.labels[epoch] = 1
    log.loc[len(log)] = epoch, loss
toy.report(model, log.to_csv())
