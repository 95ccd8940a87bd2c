"""A CUDA graph that holds the address of cuDNN's random state."""

import rig
import torch

device = rig.begin()
model = torch.nn.GRU(4, 16, num_layers=2, dropout=0.5).to(device)
optimizer = torch.optim.Adam(model.parameters(), capturable=True)
inputs = torch.randn(8, 5, 4, device=device)


def train():
    model(inputs)[0].square().mean().backward()
    optimizer.step()


with torch.cuda.stream(side := torch.cuda.Stream()):
    side.wait_stream(torch.cuda.default_stream())
    for _ in range(3):
        optimizer.zero_grad()
        train()
optimizer.zero_grad()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    train()
for _ in range(40):
    inputs.normal_()
    graph.replay()
    rig.end_step()
rig.report(model)
