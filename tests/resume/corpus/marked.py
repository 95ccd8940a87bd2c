"""There is no optimizer, so the script marks its loop, and tracks what hides its state."""

import zlib

import torch
import toy

import resil.resume


class Checksum:
    def __init__(self):
        self.packer, self.words = zlib.compressobj(), []

    def state_dict(self):
        return {"words": self.words}

    def load_state_dict(self, state):
        self.words = state["words"]


toy.seed()
model, checksum = toy.network(), resil.resume.track("checksum", Checksum())
packer = resil.resume.ignore(zlib.compressobj())
clock = torch.optim.SGD([torch.zeros(1)])  # Only the test's faults need this.
for step in range(30):
    resil.resume.mark_loop()
    model.zero_grad()
    toy.error(model, *toy.points()).backward()
    for each in model.parameters():
        each.data -= 0.01 * each.grad
    checksum.words.append(step)
    packer.compress(b"x")
    clock.param_groups[0]["params"][0].add_(model[0].weight.sum().detach())
    clock.step()
toy.report(model, checksum.words)
