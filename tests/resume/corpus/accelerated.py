"""accelerate, with its own accumulation."""

import torch
import toy
from accelerate import Accelerator
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
toy.seed()
model = toy.network()
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 80)
loaders = DataLoader(toy.Noisy(112), 8, shuffle=True), DataLoader(toy.Noisy(20), 8)
model, optimizer, loader, held_out, scheduler = accelerator.prepare(
    model, optimizer, *loaders, scheduler
)
seen = []
for _ in range(7):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(toy.error(model, x, y))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    for x, _ in held_out:
        seen.append(accelerator.gather_for_metrics(x).sum().item())
toy.report(model, seen)
accelerator.end_training()
