"""A run that suffers the faults which its arguments name, and records each step that it makes.

A fault is written KIND:MOMENT:STEP:RANK, and strikes once, in the order given. At the end, each
rank writes a hash of its whole state to a file.
"""

import argparse
import os
import select
import signal
import sys
import threading
import time
import warnings
import zlib
from contextlib import ExitStack
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from resil.checkpoint import Checkpointer, Epochs
from resil.checkpoint._disk import writing
from resil.checkpoint._memory.buffer import SnapshotBuffer
from resil.checkpoint._state.state import State
from resil.signals import DistributedSignalHandler

parser = argparse.ArgumentParser()
parser.add_argument("faults", nargs="*")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--save-every", type=int, default=5)
parser.add_argument("--paced", action="store_true", help="otherwise each step has a snapshot")
parser.add_argument("--timeout", default="30m")
parser.add_argument("--sharded", action="store_true")
parser.add_argument("--no-handler", action="store_true")
parser.add_argument("--nan-at", type=int, nargs="*", default=[], help="these batches are bad")
parser.add_argument("--check-loss", action="store_true")
parser.add_argument("--out", default="ckpt")
args = parser.parse_args()
now = {"step": 0}


def relative(word):
    """Return the launcher, or one of its helpers."""
    launcher = next(p for p in psutil.Process().parents() if "launch" in p.cmdline())
    return (
        launcher
        if word == "launcher"
        else next((each for each in launcher.children(recursive=True) if each.name() == word), None)
    )


def send_and_await(signum):
    """Wait until the launcher has passed the signal on, or this quick run would be over first."""
    woken, wakeup = os.pipe2(os.O_NONBLOCK)
    is_main = threading.current_thread() is threading.main_thread()
    if is_main:
        signal.set_wakeup_fd(wakeup)
    relative("launcher").send_signal(signum)
    if is_main and not now.get("is_stopping"):
        select.select([woken], [], [], 10)


def strike(kind):
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif kind == "raise":
        raise RuntimeError("a fault on request")
    elif kind == "hang":
        time.sleep(3600)
    elif kind == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif kind in ("notice", "ctrl-c"):
        send_and_await(signal.SIGTERM if kind == "notice" else signal.SIGINT)
    elif kind == "slurm":  # It signals every process.
        for each in [relative("launcher"), *relative("launcher").children(recursive=True)]:
            if each.pid != os.getpid():
                each.terminate()
        os.kill(os.getpid(), signal.SIGTERM)
    elif kind == "node":
        relative("launcher").kill()
        time.sleep(3600)
    elif helper := relative(f"resil-{kind}"):
        helper.kill()


def await_the_other_rank():
    """This makes it the hard case, in which the other rank finishes the step."""
    file, deadline = Path(f"steps-{1 - dist.get_rank()}"), time.monotonic() + 10
    while time.monotonic() < deadline and file.read_text().split()[-1] != str(now["step"]):
        time.sleep(0.005)


def moment(name):
    for number, fault in enumerate(args.faults):
        kind, when, step, rank = fault.split(":")
        if (mark := Path(f"struck-{number}")).exists():
            continue
        is_due = name in ("start", "restore", "stop") or now["step"] >= int(step)
        if (when, rank) == (name, os.environ["RANK"]) and is_due:
            mark.write_text(str(now["step"]))
            if name == "update":
                await_the_other_rank()
            strike(kind)
        return


def before(owner, name, label):
    original = getattr(owner, name)
    setattr(owner, name, lambda *a, **k: (moment(label), original(*a, **k))[1])


def digest(model, optimizer):
    tensors = [*model.parameters(), *model.buffers(), torch.get_rng_state()]
    for parameter in model.parameters():
        state = optimizer.state.get(parameter, {})
        tensors += [state[key] for key in sorted(state)]
    local = (each.to_local() if hasattr(each, "to_local") else each for each in tensors)
    return zlib.crc32(repr([each.tolist() for each in local]).encode())


def main():
    warnings.simplefilter("ignore")
    before(SnapshotBuffer, "describe", "snapshot")
    before(writing, "write_pieces", "save")
    before(State, "apply", "restore")
    moment("start")
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    points = torch.randn(40, 6)
    model = nn.Sequential(nn.Linear(6, 300), nn.BatchNorm1d(300), nn.Dropout(), nn.Linear(300, 200))
    if args.sharded:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        model = fully_shard(model, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    torch.manual_seed(rank)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    data = Epochs(StatefulDataLoader(points, 4, sampler=DistributedSampler(points)))
    counts = {"samples": 0, "best": float("inf"), "mask": torch.full((2,), float("-inf"))}
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": data}
    state["counts"] = counts
    overhead = 0.05 if args.paced else 1
    with ExitStack() as stack:
        signals = args.no_handler or stack.enter_context(DistributedSignalHandler())
        checkpoints = Checkpointer(args.out, state, overhead=overhead, timeout=args.timeout)
        stack.enter_context(checkpoints)
        first, batches = checkpoints.restore() + 1, data.batches()
        for step in range(first, args.steps + 1):
            now["step"] = step
            batch = next(batches)
            moment("forward")
            loss = model(batch * float("nan") if step in args.nan_at else batch).square().mean()
            if args.check_loss and not loss.isfinite():
                raise FloatingPointError("the loss is not finite")
            optimizer.zero_grad()
            loss.backward()
            moment("update")
            optimizer.step()
            scheduler.step()
            counts["samples"] += len(batch)
            with open(f"steps-{rank}", "a") as file:
                print(step, file=file)
            checkpoints.snapshot(step)
            moment("after")
            stop = not args.no_handler and signals.should_stop()
            if stop:
                now["is_stopping"] = True
                moment("stop")
            if args.save_every and (stop or step % args.save_every == 0 or step == args.steps):
                checkpoints.save(step)
            if stop:
                return
    result = digest(model, optimizer), counts["samples"], scheduler.get_last_lr()
    Path(f"result-{rank}").write_text(repr(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    sys.exit(main())
