"""Steps redone after a fault at a random moment, with 1 GB of state on two ranks."""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from cluster import Cluster, free_port
from harness import Workspace, wait_until

SCRIPT = Path(__file__).with_name("big_ddp.py")
ENV = {"OMP_NUM_THREADS": "1"}
ON_ONE_NODE = ["kill"] * 30 + ["hang"] * 10 + ["notice"] * 4 + ["ctrl-c"] * 3 + ["last kill"] * 3


class Step(NamedTuple):
    pid: int
    number: int
    at: float
    crc: int
    is_whole: bool


class Job:
    def __init__(self, work, nodes, *arguments):
        self.work, self.script = work, (SCRIPT, *arguments)
        self.cluster = Cluster(work, "c10d", free_port()) if nodes > 1 else None
        self.nodes = [self.start(f"--node-rank={rank}") for rank in range(nodes)]
        self.snapshots_missed = 0  # So often a resume went back past the last paced snapshot.

    def start(self, *options):
        if not self.cluster:
            limits = "--max-restarts=999", "--fatal-exit-codes=139", "--hang-timeout=5s"
            return self.work.launch("--nproc-per-node=2", *limits, *self.script, env=ENV)
        options, conf = ("--nnodes=2", "--max-restarts=999", *options), "keep_alive_interval=0.5"
        return self.cluster.node(*options, script=self.script, env=ENV, conf=conf)

    def steps(self, rank=0):
        with suppress(FileNotFoundError):
            lines = (self.work / f"steps-{rank}").read_text().split("\n")[:-1]
            rows = map(str.split, lines)
            return [Step(int(p), int(n), float(t), int(c), w == "1") for p, n, t, c, w in rows]
        return []

    def await_steps(self, count, old=None):
        """Return the steps of rank 0's new worker, once both ranks have made that many."""

        def made(rank):
            steps = self.steps(rank)
            is_new = steps and (not old or steps[-1].pid != old[rank])
            return [each for each in steps if each.pid == steps[-1].pid] if is_new else []

        self.nodes[0].until(lambda: min(len(made(0)), len(made(1))) >= count, "new steps")
        return made(0)

    def strike(self, fault, pid):
        if fault in ("kill", "hang"):
            os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            return
        if fault == "last kill":
            os.kill(pid, signal.SIGSEGV)
        else:
            signals = {"notice": signal.SIGTERM, "ctrl-c": signal.SIGINT, "node": signal.SIGKILL}
            self.nodes[-1].signal(signals[fault])
        self.nodes[-1].wait()
        self.nodes[-1] = self.start()

    def suffer(self, faults, most_steps_apart):
        """Return the steps redone after each. The step that it interrupted counts as one."""
        dice, redone, old = random.Random(0), [], None
        for fault in dice.sample(faults, len(faults)):
            # The first step of an attempt takes a whole snapshot, so the fault must come later.
            made = self.await_steps(dice.randint(4, most_steps_apart), old)
            time.sleep(dice.uniform(0, made[-1].at - made[-2].at))
            old = [self.steps(rank)[-1].pid for rank in (0, 1)]
            self.strike(fault, dice.choice(old))
            resumed = self.await_steps(1, old)[0].number
            reached = max(s.number for rank in (0, 1) for s in self.steps(rank) if s.pid in old)
            redone.append(max(reached + 2 - resumed, 0))
            print(f"{fault}: {redone[-1]} redone", file=sys.stderr)
            whole = [each.number for each in self.steps() if each.pid == old[0] and each.is_whole]
            self.snapshots_missed += resumed <= max(whole)
        return redone


@contextmanager
def job(*arguments):
    with tempfile.TemporaryDirectory(prefix="endings-") as folder:
        work = Workspace(Path(folder))
        try:
            yield Job(work, *arguments)
        finally:
            work.close()


def unbroken(last, *arguments):
    with job(1, *arguments) as run:
        for step in [*range(50, last, 50), last]:
            wait_until(lambda step=step: len(run.steps(1)) > step, "the unbroken run")
        return [run.steps(rank) for rank in (0, 1)]


def rows():
    yield "Faults", "Steps redone (how often)", "Steps unlike the unbroken run's", "Remark"
    for arguments, cases in (
        (
            (),
            [("DDP on one node", 1, ON_ONE_NODE, 5), ("DDP, a node replaced", 2, ["node"] * 50, 5)],
        ),
        (("--sharded",), [("FSDP2, a node replaced", 2, ["node"] * 4, 24)]),
    ):
        results = []
        for title, nodes, faults, apart in cases:
            with job(nodes, *arguments) as run:
                redone = run.suffer(faults, apart)
                results.append((title, redone, [run.steps(0), run.steps(1)], run.snapshots_missed))
        expected = unbroken(max(steps[0][-1].number for _, _, steps, _ in results), *arguments)
        step_s = median(b.at - a.at for a, b in pairwise(expected[0]))
        whole = [each.number for each in expected[0] if each.is_whole]
        for title, redone, steps, missed in results:
            pairs = ((each, expected[rank]) for rank in (0, 1) for each in steps[rank])
            wrong = sum(each.crc != right[each.number - 1].crc for each, right in pairs)
            counts = ", ".join(f"{n} ({count})" for n, count in sorted(Counter(redone).items()))
            remark = f"a step takes {step_s:.2f} s; paced snapshots at steps {whole[:4]}; "
            remark += f"{missed} went back past the last of those"
            yield title, counts, f"{wrong} of {len(steps[0]) + len(steps[1])}", remark
