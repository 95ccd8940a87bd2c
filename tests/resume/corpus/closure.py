"""L-BFGS calls a closure, which counts the passes in a list."""

import torch
import toy

toy.seed()
image, wanted = torch.randn(30, requires_grad=True), torch.randn(30, 30)
optimizer, calls = torch.optim.LBFGS([image], 0.01, max_iter=2), [0]
while calls[0] < 60:

    def closure():
        optimizer.zero_grad()
        loss = (wanted @ image - 1).pow(4).mean()
        loss.backward()
        calls[0] += 1
        return loss

    optimizer.step(closure)
toy.report(image, calls)
