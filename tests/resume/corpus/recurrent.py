"""A hidden state is carried from step to step, over slices of a permutation."""

import torch
import toy

toy.seed()
inputs, targets = toy.points()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.temperature = torch.nn.LSTM(4, 1), 1.0
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def forward(self, x, hidden):
        self.seen += 1
        return self.cell(x * self.temperature + self.seen / 100, hidden)


model = Model()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
epoch = 0
while epoch < 5:
    hidden = None
    for chosen in torch.randperm(48).split(8):
        output, hidden = model(inputs[chosen], hidden and tuple(each.detach() for each in hidden))
        model.zero_grad()
        (output - targets[chosen]).square().mean().backward()
        optimizer.step()
    model.temperature *= 0.9
    epoch += 1
toy.report(model)
