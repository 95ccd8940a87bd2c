"""`resil launch` beside torchrun, taking turns, with 2 gloo ranks."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

BIN = Path(sys.executable).parent
LAUNCHERS = {"resil": [BIN / "resil", "launch"], "torchrun": [BIN / "torchrun"]}
GIVE_UP_S = 45
RUNS, HEAVY_RUNS, RESTARTS = 10, 4, 200


class Run:
    def __init__(self, launcher, *options, script="ddp_steps.py", **env):
        self.folder = tempfile.TemporaryDirectory()
        self.reports = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.reports.bind(address := f"{self.folder.name}/reports")
        command = [
            *LAUNCHERS.get(launcher, [launcher]),
            "--nproc-per-node=2",
            "--max-restarts=1000",
            *options,
        ]
        self.began = time.monotonic()
        self.process = psutil.Popen(
            [*command, Path(__file__).with_name(script)],
            cwd=self.folder.name,
            env={**os.environ, "BENCH_SOCKET": address, **env},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        tree = self.tree() if self.process.is_running() else []
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(tree, timeout=10)
        self.reports.close()
        self.folder.cleanup()

    def tree(self):
        return [self.process, *self.process.children(recursive=True)]

    def both_report(self, kind, timeout_s=GIVE_UP_S, ranks=2):
        """{rank: (pid, value)}, or None if the time ran out."""
        deadline, seen = time.monotonic() + timeout_s, {}
        while len(seen) < ranks:
            self.reports.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                said, rank, pid, value = self.reports.recv(200).decode().split()
            except TimeoutError:
                return None
            if said == kind:
                seen[int(rank)] = int(pid), float(value)
        return seen

    def first_step(self, timeout_s=GIVE_UP_S):
        """When the later of the two ranks finished its first step."""
        if first := self.both_report("first", timeout_s):
            self.pids = {rank: pid for rank, (pid, _) in first.items()}
            return max(at for _, at in first.values())
        return None

    def recovery_s(self, rank=1, timeout_s=GIVE_UP_S):
        killed_at = time.monotonic()
        os.kill(self.pids[rank], signal.SIGKILL)
        stepped_at = self.first_step(timeout_s)
        return stepped_at and stepped_at - killed_at

    def footprint(self):
        tree = self.tree()
        megabytes = sum(process.memory_full_info().pss for process in tree) / 1e6
        return len(tree), sum(process.num_fds() for process in tree), round(megabytes)

    def launcher_cpu_percent(self, seconds):
        """Of every process but the workers."""
        helpers = [process for process in self.tree() if process.pid not in self.pids.values()]

        def used_ns():
            threads = (t for p in helpers for t in Path(f"/proc/{p.pid}/task").iterdir())
            return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads)

        before, began = used_ns(), time.monotonic()
        while time.monotonic() - began < seconds:
            self.both_report("step_time")
        return (used_ns() - before) / 1e7 / (time.monotonic() - began)


def one_run(launcher, heavy):
    with Run(launcher, BENCH_HEAVY_IMPORTS="1" if heavy else "") as run:
        figures = {"start": run.first_step() - run.began}
        if not heavy:
            figures["step"] = run.both_report("step_time")[0][1]
            figures["memory"] = run.footprint()[2]
            figures["cpu"] = run.launcher_cpu_percent(3)
        return {**figures, "recovery": run.recovery_s()}


def take_turns(count, heavy):
    runs = {launcher: [] for launcher in LAUNCHERS}
    for _ in range(count):
        for launcher in LAUNCHERS:
            runs[launcher].append(one_run(launcher, heavy))
    return runs


def compare(title, runs, key, unit, scale=1):
    cells, medians = [], []
    for results in runs.values():
        values = [run[key] * scale for run in results if run[key] is not None]
        medians.append(median(values) if values else float("nan"))
        spread = f" ({min(values):.3g} to {max(values):.3g})" if values else ""
        lost = len(results) - len(values)
        never = f"; {lost} of {len(results)} never recovered" if key == "recovery" else ""
        cells.append(f"{medians[-1]:.3g} {unit}{spread}{never}")
    return title, *cells, f"{medians[0] / medians[1]:.3g}"


def many_restarts():
    with Run("resil") as run:
        run.first_step()
        times, footprints = [], []
        for restart in range(1, RESTARTS + 1):
            if (recovery_s := run.recovery_s(rank=restart % 2)) is None:
                break
            times.append(recovery_s)
            if restart in (10, RESTARTS):
                run.both_report("step_time")
                footprints.append(run.footprint())
    growth = " then ".join("{} processes, {} descriptors, {} MB".format(*f) for f in footprints)
    summary = f"{len(times)} of {RESTARTS}; median {median(times):.3f} s, worst {max(times):.3f} s"
    return f"{RESTARTS} restarts of one job", f"{summary}; after 10 and all: {growth}", "", ""


def help_time():
    def timed(*command):
        began = time.monotonic()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True, timeout=GIVE_UP_S)
        return {"help": time.monotonic() - began}

    runs = {name: [timed(BIN / name, "--help") for _ in range(5)] for name in LAUNCHERS}
    return compare("--help", runs, "help", "s")


def rows():
    yield "Measure", "resil", "torchrun", "Ratio"
    yield help_time()
    small = take_turns(RUNS, heavy=False)
    yield compare("SIGKILL to the next step", small, "recovery", "s")
    yield compare("Command to first step", small, "start", "s")
    yield compare("Step time", small, "step", "ms", 1000)
    yield compare("Memory (PSS) of the tree", small, "memory", "MB")
    yield compare("CPU outside the workers", small, "cpu", "%")
    heavy = take_turns(HEAVY_RUNS, heavy=True)
    yield compare("Heavy imports: SIGKILL to the next step", heavy, "recovery", "s")
    yield compare("Heavy imports: command to first step", heavy, "start", "s")
    yield many_restarts()
