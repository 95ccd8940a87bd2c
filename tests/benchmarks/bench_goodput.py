"""The GPT example with a random fault every 10 s, beside torchrun with periodic checkpoints."""

import sys
import time
from itertools import pairwise
from statistics import mean, median

from bench_faults import CRASHES, SCRIPT, Job, job

from cluster import free_port
from harness import wait_until

MINUTES = 2.5


class BareJob(Job):
    """Two ranks with no launcher at all, which is the quickest that any new command can be."""

    def start(self, node):
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
        for rank in "01":
            ours = self.env | env | {"RANK": rank, "LOCAL_RANK": rank}
            self.work.start(sys.executable, SCRIPT, f"--steps={10**9}", env=ours)


def seconds_to_first_step(launcher):
    began = time.monotonic()
    with job(launcher, 1, kind=Job if launcher else BareJob) as run:
        wait_until(run.steps, "the first step")
        return run.steps()[0].at - began


def measure(launcher, nodes, faults):
    with job(launcher, nodes) as run:
        run.suffer(faults, MINUTES)
        steps = run.steps()
    step_s = mean(b.at - a.at for a, b in pairwise(steps) if a.pid == b.pid)
    goodput = (steps[-1].number - 1) * step_s / (steps[-1].at - steps[0].at)
    kinds = ", ".join(f"{count} {kind}" for kind, count in run.faults.items())
    rescues = f"; started again by hand {run.rescues} times" if run.rescues else ""
    return f"{goodput:.1%} with {kinds}{rescues}", run.faults["notice"]


def rows():
    yield "Measure", "resil", "Peer"
    yield "Goodput with crashes, one node", measure("resil", 1, CRASHES)[0], ""
    yield "The same, two nodes", measure("resil", 2, CRASHES)[0], ""
    ours, notices = measure("resil", 1, [*CRASHES, "notice"])
    starts = [(seconds_to_first_step("resil"), seconds_to_first_step(None)) for _ in range(5)]
    start_s, bare_s = map(median, zip(*starts, strict=True))
    peers, _ = measure("torchrun", 1, [*CRASHES, "notice"])
    yield "Goodput with crashes and notices, one node", ours, f"torchrun: {peers}"
    yield (
        "Time from a command to its first step",
        f"{start_s:.2f} s",
        f"no launcher: {bare_s:.2f} s",
    )
    floor = 1 - notices * bare_s / (60 * MINUTES)
    yield "The goodput if those starts were the only loss", "", f"no launcher: {floor:.1%}"
