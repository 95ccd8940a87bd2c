"""Earlier epochs unfreeze a layer, add a group, change the data and switch the optimizer."""

import torch
import toy
from torch.utils.data import DataLoader

toy.seed()
data, model = toy.Noisy(), toy.network()
model[0].requires_grad_(False)
optimizer = torch.optim.Adam(model[1:].parameters(), 0.01)
for epoch in range(6):
    if epoch == 1:
        model[0].requires_grad_(True)
        optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.001})
        data.strength, model[3].p = 0.5, 0.4
    if epoch == 2:
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for x, y in DataLoader(data, 8 + 4 * (epoch > 3), shuffle=True):
        toy.update(model, optimizer, x, y)
    if epoch >= 2:
        scheduler.step()
toy.report(model)
