"""An LSTM with dropout, for which cuDNN keeps a random state of its own."""

import rig
import torch
from torch.utils.data import DataLoader

device = rig.begin()
model = torch.nn.LSTM(4, 16, num_layers=2, dropout=0.5).to(device)
optimizer = torch.optim.Adam(model.parameters())
loader, hidden = DataLoader(torch.randn(50, 8, 4), 5, shuffle=True), None
for _ in range(4):
    for batch in loader:
        optimizer.zero_grad()
        output, hidden = model(batch.to(device), hidden)
        hidden = tuple(part.detach() for part in hidden)
        (output - torch.rand_like(output)).square().mean().backward()
        optimizer.step()
        rig.end_step()
rig.report(model)
