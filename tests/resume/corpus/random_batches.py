"""`while True`, batches drawn at random a step ahead, micro-batches and a rate set by hand."""

import math

import torch
import toy

toy.seed()
inputs, targets = toy.points()


def get_batch():
    chosen = torch.randint(len(inputs), (8,))
    return inputs[chosen], targets[chosen]


model = toy.network()
optimizer = torch.optim.AdamW(model.parameters())
groups = optimizer.param_groups
scaler = torch.amp.GradScaler("cpu", growth_interval=4)
step = 0
x, y = get_batch()
while True:
    for group in groups:
        group["lr"] = 0.01 * math.cos(step / 30)
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            loss = toy.error(model, x, y)
        x, y = get_batch()
        scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    step += 1
    if step >= 30:
        break
toy.report(model, scaler.get_scale())
