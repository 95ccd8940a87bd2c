"""Two optimizers, and a critic that makes several steps for each batch."""

import torch
import toy
from torch.utils.data import DataLoader

toy.seed()
generator, critic = toy.network(2, 4), toy.network()
optimizers = {
    name: torch.optim.RMSprop(each.parameters(), 0.01)
    for name, each in [("g", generator), ("c", critic)]
}
fixed = torch.randn(4, 2)
for _epoch in range(2):
    for real, _ in DataLoader(toy.Noisy(), 8, shuffle=True):
        for _ in range(2):
            optimizers["c"].zero_grad()
            (critic(generator(torch.randn(8, 2)).detach()).mean() - critic(real).mean()).backward()
            optimizers["c"].step()
        optimizers["g"].zero_grad()
        (-critic(generator(torch.randn(8, 2))).mean()).backward()
        optimizers["g"].step()
toy.report(generator, critic, generator(fixed))
