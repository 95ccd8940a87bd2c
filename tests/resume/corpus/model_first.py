"""Each epoch begins by saving the best model, and by weighting the samples with their losses."""

import torch
import toy
from torch.utils.data import DataLoader, WeightedRandomSampler

toy.seed()
data, model, best = toy.Noisy(), toy.network(), 1e9
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(5):
    with torch.no_grad():
        losses = (model(data.inputs) - data.targets).square().flatten()
    if losses.mean() < best:
        best = losses.mean()
        torch.save(model.state_dict(), "best.pt")
    for x, y in DataLoader(data, 8, sampler=WeightedRandomSampler(losses, 48)):
        toy.update(model, optimizer, x, y)
toy.report(model, *torch.load("best.pt").values())
