"""Autocast and a scaler that skips steps, a fused optimizer, an average, and a pinning loader."""

import copy
import sys

import rig
import torch
from torch import nn
from torch.utils.data import DataLoader

device, dtype = rig.begin(), getattr(torch, sys.argv[1])
layers = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.Dropout()
model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4, 1))
model.to(device, memory_format=torch.channels_last)
average = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
scaler = torch.amp.GradScaler(device.type, growth_interval=2, enabled=dtype == torch.float16)
images = torch.randn(80, 3, 6, 6)
loader = DataLoader(images, 8, shuffle=True, num_workers=1, pin_memory=rig.HAS_GPU)
for _ in range(4):
    for batch in loader:
        batch = batch.to(device, non_blocking=True)
        with torch.autocast(device.type, dtype):
            loss = (model(batch) - batch.mean()).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        for slow, quick in zip(average.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(quick.data, 0.1)
        rig.end_step()
rig.report(model, average, torch.tensor(scaler.get_scale()))
