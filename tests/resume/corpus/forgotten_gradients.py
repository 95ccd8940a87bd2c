"""Bare tensors are trained, and the gradients are only halved between steps."""

import torch
import toy

toy.seed()
inputs, targets = toy.points()
weight, bias = torch.randn(4, 1, requires_grad=True), torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([weight, bias], 0.01, momentum=0.5)
losses = []
for _ in range(40):
    loss = (inputs @ weight + bias - targets).square().mean()
    loss.backward()
    optimizer.step()
    weight.grad /= 2
    bias.grad /= 2
    losses.append(loss.detach())
toy.report(weight, bias, torch.stack(losses))
