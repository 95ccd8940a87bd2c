"""A character-level GPT, trained with DDP. It has no checkpoint code, and does not import resil.

resil launch --auto-resume --nproc-per-node 2 docs/examples/gpt_plain.py
"""

import argparse
import itertools
import os
import time

import torch
import torch.distributed as dist
from gpt_model import BATCH, GPT, Corpus
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def main():
    parser = argparse.ArgumentParser(description="Train a small character-level GPT.")
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    corpus = Corpus.load(None)
    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank = dist.get_rank()

    torch.manual_seed(rank)
    model = DistributedDataParallel(GPT(len(corpus.alphabet)).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20)
    windows = corpus.windows()
    loader = DataLoader(windows, BATCH, sampler=DistributedSampler(windows))

    step, losses, began = 0, [], time.monotonic()
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            loss = model(batch.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            step += 1
            losses.append(loss.item())
            if rank == 0 and step % 25 == 0:
                mean, elapsed = sum(losses) / len(losses), time.monotonic() - began
                print(f"step {step:4d}  loss {mean:.3f}  {elapsed:5.1f} s")
                losses.clear()
            if step == args.steps:
                break
        if step == args.steps:
            break
    if rank == 0:
        torch.save(model.module.state_dict(), "gpt.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
