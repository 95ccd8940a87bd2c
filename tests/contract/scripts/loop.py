import common
import torch
from torch.utils.data import DataLoader

loader, model = DataLoader(common.rows(), common.BATCH, shuffle=True), common.network()
optimizer = torch.optim.Adam(model.parameters(), common.rate())
for _ in range(common.STEPS // len(loader)):
    for batch in loader:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
common.report(model)
