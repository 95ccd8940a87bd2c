"""A character-level GPT, trained with DDP. It ends with the same bits however it is interrupted.

resil launch --nproc-per-node 2 --max-restarts 3 docs/examples/gpt.py [--text FILE]
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from gpt_model import BATCH, GPT, Corpus
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from resil.checkpoint import Checkpointer, Epochs
from resil.signals import DistributedSignalHandler


def parse_args():
    parser = argparse.ArgumentParser(description="Train a small character-level GPT.")
    parser.add_argument("--text", type=Path, help="default: the text of Python's own help topics")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for checkpoints")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--save-every", type=int, default=150)
    parser.add_argument("--log-every", type=int, default=25)
    return parser.parse_args()


def main():
    args = parse_args()
    corpus = Corpus.load(args.text)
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
    data = Epochs(DataLoader(windows, BATCH, sampler=DistributedSampler(windows)))

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": data}
    batches, losses, began = data.batches(), [], time.monotonic()
    with DistributedSignalHandler() as signals, Checkpointer(args.out, state) as checkpoints:
        for step in range(checkpoints.restore() + 1, args.steps + 1):
            loss = model(next(batches).to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            checkpoints.snapshot(step)
            losses.append(loss.item())
            if rank == 0 and step % args.log_every == 0:
                mean, elapsed = sum(losses) / len(losses), time.monotonic() - began
                print(f"step {step:4d}  loss {mean:.3f}  {elapsed:5.1f} s")
                losses.clear()
            stop = signals.should_stop()
            if stop or step % args.save_every == 0 or step == args.steps:
                checkpoints.save(step)
            if stop:
                print(f"rank {rank} stopped at step {step}")
                break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
