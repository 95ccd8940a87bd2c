"""The script saves after each epoch, and resumes from that by itself."""

import os

import torch
import toy
from torch.utils.data import DataLoader

toy.seed()
loader = DataLoader(toy.Noisy(), 8, shuffle=True)
model, start = toy.network(), 0
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    start = saved.pop("epoch") + 1
    for name, state in saved.items():
        parts[name].load_state_dict(state)
for epoch in range(start, 5):
    for x, y in loader:
        toy.update(model, optimizer, x + epoch, y)
    scheduler.step()
    torch.save(
        {"epoch": epoch, **{name: each.state_dict() for name, each in parts.items()}}, "last.pt"
    )
toy.report(model)
