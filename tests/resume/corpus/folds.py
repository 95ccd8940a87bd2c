"""Each fold builds its own data, model and optimizer."""

import torch
import toy
from torch.utils.data import DataLoader, Subset

toy.seed()
data, scores = toy.Noisy(), {}
for fold in range(3):
    kept = [index for index in range(48) if index % 3 != fold]
    loader = DataLoader(Subset(data, kept), 8, shuffle=True)
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    for _ in range(3):
        for x, y in loader:
            loss = toy.update(model, optimizer, x, y)
            scheduler.step()
    scores[fold] = loss
toy.report(model, scores)
