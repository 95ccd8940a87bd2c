"""The GPT example for 30 minutes, with a random fault of any kind every 10 s."""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from cluster import free_port
from harness import BIN, Workspace, wait_until

SCRIPT = Path(__file__).with_name("soak_gpt.py")
GAP_S, GIVE_UP_S, SOAK_MINUTES = 10, 45, 30
CRASHES = ["kill", "exception"]


class Step(NamedTuple):
    pid: int
    number: int
    at: float
    crc: int


class Job:
    def __init__(self, work, launcher, nodes, pause_s=0):
        self.work, self.launcher, self.nodes = work, launcher, [None] * nodes
        (work / "tmp").mkdir()
        self.env = {
            "SOAK_PAUSE_S": str(pause_s),
            "TMPDIR": str(work / "tmp"),
            "OMP_NUM_THREADS": "1",
        }
        self.faults, self.rescues = Counter(), 0
        self.start_all()

    def start_all(self):
        self.port = free_port()
        for node in range(len(self.nodes)):
            self.start(node)

    def start(self, node):
        command = [BIN / "torchrun"]
        if self.launcher == "resil":
            command = [BIN / "resil", "launch", "--run-dir=run", "--hang-timeout=4s"]
        command += [f"--nproc-per-node={2 // len(self.nodes)}", "--max-restarts=9999"]
        if len(self.nodes) > 1:
            command += ["--nnodes=2", f"--node-rank={node}", f"--master-port={self.port}"]
        self.nodes[node] = self.work.start(*command, SCRIPT, f"--steps={10**9}", env=self.env)

    def steps(self, rank=0):
        with suppress(FileNotFoundError):
            lines = (self.work / f"steps-{rank}").read_text().split("\n")[:-1]
            return [Step(int(p), int(n), float(t), int(c)) for p, n, t, c in map(str.split, lines)]
        return []

    def worker(self, rank):
        """The pid of the last to have made a step."""
        with (
            suppress(FileNotFoundError, IndexError),
            open(self.work / f"steps-{rank}", "rb") as file,
        ):
            file.seek(max(file.seek(0, os.SEEK_END) - 200, 0))
            return int(file.read().split(b"\n")[-2].split()[0])
        return None

    def await_new_workers(self, old):
        deadline = time.monotonic() + (GIVE_UP_S if self.launcher == "torchrun" else 170)
        while any(self.worker(rank) == old[rank] for rank in (0, 1)):
            if time.monotonic() > deadline or any(n.process.poll() is not None for n in self.nodes):
                assert self.launcher == "torchrun", [node.output[-3000:] for node in self.nodes]
                self.rescues += 1  # as a watchful user would
                self.kill()
                self.start_all()
                deadline = time.monotonic() + GIVE_UP_S
            time.sleep(0.05)

    def inject(self, fault, rank):
        workers = [self.worker(0), self.worker(1)]
        self.faults[fault] += 1
        if fault in ("kill", "hang"):
            os.kill(workers[rank], signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        elif fault == "exception":
            (self.work / f"raise-{rank}").touch()
        elif fault == "notice":
            self.stop(rank % len(self.nodes))
            self.start_all()
        else:
            self.nodes[1].signal(signal.SIGKILL)
            self.nodes[1].wait()
            self.start(1)
        self.await_new_workers(workers)

    def stop(self, node=0):
        self.nodes[node].signal(signal.SIGTERM)
        for each in self.nodes:
            each.expect(75) if self.launcher == "resil" else each.wait()

    def kill(self):
        for process in self.work.processes():
            with suppress(Exception):
                process.kill()
        self.work.await_no_process()

    def suffer(self, faults, minutes):
        """A fault that is due amid a recovery comes a second after it."""
        dice = random.Random(0)
        self.await_new_workers([None, None])
        end = (due := time.monotonic()) + minutes * 60
        deck = []
        while (due := max(due + GAP_S, time.monotonic() + 1)) < end:
            time.sleep(max(due - time.monotonic(), 0))
            deck = deck or dice.sample(faults, len(faults))
            self.inject(deck.pop(), dice.randrange(2))
        time.sleep(max(end - time.monotonic(), 1))
        self.stop()

    def leftovers(self):
        self.work.await_no_process()
        files = [*self.work.path.glob("tmp/*"), *self.work.path.glob("out/.*partial")]
        return [file.name for file in files if not file.name.startswith("torchinductor")]


@contextmanager
def job(*arguments, kind=Job, **options):
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        work = Workspace(Path(folder))
        try:
            yield kind(work, *arguments, **options)
        finally:
            work.close()


def soak(nodes):
    """Each step pauses, so that both soaks and their unbroken run fit on two cores."""
    with job("resil", nodes, pause_s=0.2) as run:
        run.suffer([*CRASHES, "notice", "hang", *["node"] * (nodes > 1)], SOAK_MINUTES)
        return run.steps(), run.faults, run.leftovers()


def rows():
    yield "Faults", "Result"
    with ThreadPoolExecutor() as pool:
        soaks = list(pool.map(soak, (1, 2)))
    with job("resil", 1) as unbroken:
        last = max(steps[-1].number for steps, _, _ in soaks)
        for step in [*range(100, last, 100), last]:
            wait_until(lambda step=step: len(unbroken.steps()) >= step, "the unbroken run")
        unbroken.stop()
        expected = {step.number: step.crc for step in unbroken.steps()}
    for nodes, (steps, faults, leftovers) in enumerate(soaks, 1):
        wrong = sum(step.crc != expected[step.number] for step in steps)
        kinds = ", ".join(f"{count} {kind}" for kind, count in faults.items())
        result = f"{steps[-1].number} steps, {wrong} unlike the unbroken run's; left: {leftovers}"
        yield f"{SOAK_MINUTES} minutes on {nodes} node(s): {kinds}", result
