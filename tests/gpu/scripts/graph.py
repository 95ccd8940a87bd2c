"""A CUDA graph as torch's manual has it: a warm-up loop, a capture, and a loop of replays.

The graph has the "whole" step, or only the forward and backward "passes".
"""

import sys

import rig
import torch

if not rig.HAS_GPU:
    import graph_on_cpu  # noqa: F401

device, is_whole = rig.begin(), sys.argv[1] == "whole"
model = rig.network().to(device)
rate = torch.tensor(0.001, device=device)
optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True, capturable=rig.HAS_GPU)
inputs = torch.randn(16, 4, device=device)
streams = torch.get_device_module(device)

side = streams.Stream()
side.wait_stream(streams.current_stream())
with streams.stream(side):
    for _ in range(3):
        optimizer.zero_grad()
        rig.error(model, inputs).backward()
        optimizer.step()
streams.current_stream().wait_stream(side)

graph = torch.cuda.CUDAGraph()
optimizer.zero_grad()
with torch.cuda.graph(graph):
    loss = rig.error(model, inputs)
    loss.backward()
    if is_whole:
        optimizer.step()

total = torch.zeros((), device=device)
for _ in range(40):
    inputs.copy_(torch.randn(16, 4, device=device))
    graph.replay()
    if not is_whole:
        optimizer.step()
    optimizer.param_groups[0]["lr"].mul_(0.95)
    total += loss.detach()
    rig.end_step()
rig.report(model, total)
