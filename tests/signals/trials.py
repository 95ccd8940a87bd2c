"""Real ranks, real signals, and a new handler for each seeded trial."""

import os
import random
import signal
import sys
import threading
import time

import torch.distributed as dist

from resil.signals import DistributedSignalHandler

KINDS = ["lockstep", "far apart", "last step", "after one has left", "two at once", "any moment"]


def trial(seed, rank, world_size):
    """Returns the call at which this rank stopped, or None."""
    plan = random.Random(seed)
    kind = KINDS[seed % len(KINDS)]
    lengths = [10] * world_size
    pauses = [0 if kind == "lockstep" else plan.choice([0, 0.0002, 0.002]) for _ in lengths]
    targets = plan.sample(range(world_size), 2 if kind == "two at once" else 1)
    at = 10 if kind == "last step" else plan.randint(1, 8)
    if kind == "after one has left":
        lengths[(targets[0] + 1) % world_size] = pauses[(targets[0] + 1) % world_size] = 0
    stopped_at, sender = None, None
    with DistributedSignalHandler() as handler:
        if kind == "any moment" and rank in targets:
            sender = threading.Timer(plan.random() / 100, os.kill, (os.getpid(), signal.SIGTERM))
            sender.start()
        for call in range(1, lengths[rank] + 1):
            dist.barrier() if kind == "lockstep" else time.sleep(pauses[rank])
            if call == at and rank in targets and not sender:
                signal.raise_signal(signal.SIGTERM)
            if handler.should_stop():
                assert handler.should_stop(), "it must stay True"
                stopped_at = call
                break
        if sender:
            sender.join()
    everyone = [None] * world_size
    dist.all_gather_object(everyone, stopped_at)
    stop = max(call or 0 for call in everyone)
    expected = [stop if 0 < stop <= length else None for length in lengths]
    assert everyone == expected, (seed, kind, everyone)
    assert kind != "lockstep" or at <= stop <= at + 1, (seed, at, stop)
    return stop


if __name__ == "__main__":
    dist.init_process_group("gloo")
    count, threads = int(sys.argv[1]), threading.active_count()
    stops = [trial(seed, dist.get_rank(), dist.get_world_size()) for seed in range(count)]
    assert sum(map(bool, stops)) > count / 4
    assert threading.active_count() <= threads + 2
    print(f"{count} trials, no disagreement")
    dist.destroy_process_group()
