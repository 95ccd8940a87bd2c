"""No optimizer: the loop changes the weights itself, as soon as a step begins."""

import rig
import torch

device = rig.begin()
model = rig.network().to(device)
for _ in range(40):
    with torch.no_grad():
        model[3].weight.mul_(0.99)
    model.zero_grad()
    rig.error(model, torch.randn(16, 4, device=device)).backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 1e-4 * weight.grad
    rig.end_step()
rig.report(model)
