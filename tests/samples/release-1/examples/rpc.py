"""A model with one layer on each worker, trained through torch.distributed.rpc.

resil launch --run-mode rpc --nproc-per-node 2 docs/examples/rpc.py
"""

import os

import torch
from torch.distributed import autograd, rpc
from torch.distributed.optim import DistributedOptimizer

WIDTH, STEPS = 4, 150


class Layer(torch.nn.Linear):
    def references(self):
        return [rpc.RRef(parameter) for parameter in self.parameters()]


def train(workers):
    layers = [rpc.remote(f"worker{rank}", Layer, (WIDTH, WIDTH)) for rank in range(workers)]
    parameters = [each for layer in layers for each in layer.rpc_sync().references()]
    optimizer = DistributedOptimizer(torch.optim.Adam, parameters, lr=0.05)
    for _ in range(STEPS):
        with autograd.context() as context:
            output = points = torch.randn(32, WIDTH)
            for layer in layers:
                output = layer.rpc_sync().forward(output)
            loss = (output - 2 * points).square().mean()
            autograd.backward(context, [loss])
            optimizer.step(context)
    print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    rank, workers = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.manual_seed(rank)
    rpc.init_rpc(os.environ["RESIL_WORKER_NAME"], rank=rank, world_size=workers)
    if rank == 0:
        train(workers)
    rpc.shutdown()  # the others serve until here
