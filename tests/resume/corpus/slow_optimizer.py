"""After a while, one of two optimizers begins to accumulate several batches."""

import torch
import toy

toy.seed()
model = toy.network()
quick, slow = (
    torch.optim.SGD(model[0].parameters(), 0.1),
    torch.optim.SGD(model[1:].parameters(), 0.1),
)
for step in range(32):
    toy.error(model, *toy.points()).backward()
    for optimizer in [quick, slow] if step < 6 or step % 4 == 0 else [quick]:
        optimizer.step()
        optimizer.zero_grad()
toy.report(model)
