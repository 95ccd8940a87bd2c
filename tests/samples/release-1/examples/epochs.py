"""Epochs, gradient accumulation and validation, with an exact resume. It runs alone too.

resil launch --max-restarts 3 docs/examples/epochs.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from resil.checkpoint import Checkpointer, Epochs
from resil.signals import DistributedSignalHandler

ACCUMULATE = 4


def main():
    torch.manual_seed(0)
    points = torch.randn(1200, 8)
    labels = (points.norm(dim=1) > 2.7).long()
    loader = DataLoader(TensorDataset(points[200:], labels[200:]), 20, shuffle=True)
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    epochs, progress = Epochs(loader, 8), {"batches": 0, "best": 0.0}
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "data": epochs,
        "progress": progress,
    }
    with DistributedSignalHandler() as signals, Checkpointer("ckpt", state) as checkpoints:
        step = checkpoints.restore()
        for epoch in epochs:
            model.train()
            for inputs, targets in loader:
                (nn.functional.cross_entropy(model(inputs), targets) / ACCUMULATE).backward()
                progress["batches"] += 1  # enumerate would start from 0 after a resume
                if progress["batches"] % ACCUMULATE and progress["batches"] < len(loader):
                    continue
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                # Only here, as gradients are not saved.
                checkpoints.snapshot(step)
                if signals.should_stop():
                    checkpoints.save(step)
                    return
            model.eval()
            accuracy = (model(points[:200]).argmax(dim=1) == labels[:200]).float().mean().item()
            print(f"epoch {epoch}  step {step}  accuracy {accuracy:.3f}")
            progress.update(batches=0, best=max(progress["best"], accuracy))
            scheduler.step()
            checkpoints.save(step)
    print(f"best accuracy {progress['best']:.3f}")


if __name__ == "__main__":
    main()
