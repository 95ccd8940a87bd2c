"""A character-level GPT, trained with DDP. Plain PyTorch: torchrun runs it too.

It resumes from its checkpoint after a crash, and on SIGTERM to any rank it saves and stops.

resil launch --nproc-per-node 2 --max-restarts 3 docs/examples/gpt.py [--text FILE]
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from gpt_model import GPT, Corpus
from torch.nn.parallel import DistributedDataParallel

from resil.signals import DistributedSignalHandler


def parse_args():
    parser = argparse.ArgumentParser(description="Train a small character-level GPT.")
    parser.add_argument("--text", type=Path, help="default: the text of Python's own help topics")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the checkpoint")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--log-every", type=int, default=25)
    return parser.parse_args()


def save(path, **state):
    """Write beside the old checkpoint and rename, so that a crash leaves one of them whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".partial")
    with draft.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def main():
    args = parse_args()
    corpus = Corpus.load(args.text)
    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = GPT(len(corpus.alphabet)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    checkpoint, step = args.out / "gpt.pt", 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["adam"])
        step = state["step"]
        if rank == 0:
            print(f"resumed at step {step}")

    parallel = DistributedDataParallel(model)
    losses, began = [], time.monotonic()
    with DistributedSignalHandler() as signals:
        while step < args.steps:
            # The step picks the batch, so a resumed run sees the data that an unbroken one would.
            inputs, targets = corpus.batch(seed=step * world_size + rank)
            loss = parallel(inputs.to(device), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            losses.append(loss.item())
            if rank == 0 and step % args.log_every == 0:
                mean, elapsed = sum(losses) / len(losses), time.monotonic() - began
                print(f"step {step:4d}  loss {mean:.3f}  {elapsed:5.1f} s")
                losses.clear()
            stop = signals.should_stop()
            if rank == 0 and (stop or step % args.save_every == 0 or step == args.steps):
                save(checkpoint, step=step, model=model.state_dict(), adam=optimizer.state_dict())
            if stop:
                print(f"rank {rank} stopped at step {step}")
                break
        dist.barrier()  # no rank leaves while rank 0 is saving
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
