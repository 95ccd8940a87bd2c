"""`resil submit` beside submitit, on the sandbox's real Slurm."""

import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import Workspace, wait_until
from sandbox import User, sandbox

RACES = 50

SUBMITIT_ARRAY = """
import sys, time, submitit
executor = submitit.SlurmExecutor("logs")
executor.update_parameters(additional_parameters={"hold": True})
began = time.monotonic()
jobs = executor.map_array(abs, range(1000))
print(time.monotonic() - began, end=" ", flush=True)
if sys.argv[1:]:
    began = time.monotonic()
    states = [job.state for job in jobs]
    print(time.monotonic() - began)
"""
RESIL_ARRAY = """
import os, time
from resil.slurm import Executor, SlurmConfig
executor = Executor(SlurmConfig(sbatch={"hold": True}))
began = time.monotonic()
executor.map(abs, range(1000))
print(time.monotonic() - began, flush=True)
os._exit(0)
"""
METRICS = """
import time
from resil.core import log_metrics
log_metrics(0, loss=0)
for pause_s in (0, 0.001):  # After a pause the thread that writes is asleep, as it is in training.
    spent_s = 0
    for step in range(5000):
        pause_s and time.sleep(pause_s)
        began = time.perf_counter()
        log_metrics(step, loss=1 / (step + 3), lr=3e-4)
        spent_s += time.perf_counter() - began
    print(f"{spent_s / 5000 * 1e6:.1f}")
"""

# Both count steps of 0.1 s, and save on their tool's warning.
SUBMITIT_COUNTER = """
import os, time, submitit
class Count(submitit.helpers.Checkpointable):
    step = 0
    def __call__(self):
        while True:
            time.sleep(0.1)
            self.step += 1
            open("steps", "a").write(f"{os.environ.get('SLURM_RESTART_COUNT', 0)} {self.step}\\n")
executor = submitit.SlurmExecutor("logs")
executor.update_parameters(time=30)
executor.submit(Count())
"""
RESIL_COUNTER = """
from resil.signals import DistributedSignalHandler
step = int(Path("saved").read_text()) if os.path.exists("saved") else 0
with DistributedSignalHandler() as signals:
    while not signals.should_stop():
        time.sleep(0.1)
        step += 1
        open("steps", "a").write(f"{os.environ.get('SLURM_RESTART_COUNT', 0)} {step}\\n")
    mark("saved", step)
"""


@contextmanager
def new_user(slurm):
    with tempfile.TemporaryDirectory() as folder:
        work = Workspace(Path(folder))
        work.script("pass")
        try:
            yield User(work, slurm.env)
        finally:
            slurm.cancel_all()
            work.close()


def counted(user, *args):
    """The seconds that a command takes, and the Slurm commands that it runs."""
    calls = user.work.write("calls", "")
    began = time.monotonic()
    user.resil(*args).expect(0)
    return time.monotonic() - began, calls.read_text().split()


def give_events(user):
    """Each experiment gets the events and the metrics of a real run."""
    if not (user.work / "run").exists():
        user.work.launch("--nproc-per-node=2", user.work.write("log.py", METRICS)).expect(0)
    for folder in user.work.path.glob(".resil/experiments/*"):
        shutil.copytree(user.work / "run/events", folder / "events", dirs_exist_ok=True)
        shutil.copytree(
            user.work / "run/metrics", folder / "metrics", copy_function=link, dirs_exist_ok=True
        )


def link(source, target):
    with suppress(FileExistsError):
        os.link(source, target)


def timed(slurm, start):
    """The median seconds of the whole process, and of what it has timed itself."""
    figures = []
    for _ in range(5):
        with new_user(slurm) as user:
            began = time.monotonic()
            output = start(user).expect(0)
            own = re.fullmatch(r"[\d.]+\s*", output)
            figures.append((time.monotonic() - began, float(output) if own else 0))
    return [f"{median(each):.2f} s" for each in zip(*figures, strict=True)]


def sweep_rows(slurm):
    sweep = ["submit", "--sbatch=hold", f"--sweep=a={','.join(map(str, range(1000)))}"]
    peer = timed(slurm, lambda user: user.python("-c", SUBMITIT_ARRAY))
    command = timed(slurm, lambda user: user.resil(*sweep, "train.py"))
    yield "Submit a sweep of 1,000: the whole command", command[0], peer[0]
    yield (
        "The call of map alone",
        timed(slurm, lambda user: user.python("-c", RESIL_ARRAY))[1],
        peer[1],
    )
    with new_user(slurm) as user:
        peer_states_s = float(user.python("-c", SUBMITIT_ARRAY, "states").expect(0).split()[-1])
    with new_user(slurm) as user:
        in_a_row, paced = user.python("-c", METRICS).expect(0).split()
        yield "log_metrics with two values", f"{in_a_row} µs in a row, {paced} µs after a pause", ""
        for command in ("sbatch", "squeue", "sacct", "scontrol", "sinfo"):
            user.wrap(command, f'echo {command} >> calls; exec $REAL "$@"')
        _, calls = counted(user, *sweep, "--sweep=b=0", "train.py")
        yield "Calls of sbatch for that sweep", str(calls.count("sbatch")), "1"
        for count, peer in ((1000, f"{peer_states_s:.2f} s for the states alone"), (10_000, "")):
            if count > 1000:
                user.submit(*sweep[1:], "--sweep=b=1,2,3,4,5,6,7,8,9", "train.py")
            give_events(user)
            runs = [counted(user, "status") for _ in range(3)]
            ours = f"{median(s for s, _ in runs):.2f} s, queries: {', '.join(runs[-1][1])}"
            yield f"resil status for {count:,}", ours, peer


def races(slurm):
    """Three submitters at once. One is killed at a random moment; every other race is a retry."""
    dice, duplicates, orphans, wrong_cancels, killed = random.Random(0), 0, 0, 0, 0
    with new_user(slurm) as user:
        foreign = slurm.run("sbatch", "--parsable", "--hold", "--job-name=train", "--wrap=true")
        began = time.monotonic()
        for command in [user.resil("submit", "--sbatch=hold", "train.py", "0") for _ in range(3)]:
            command.expect(0)
        takes_s = time.monotonic() - began
        for race in range(RACES):
            command = ["submit", "--retry", "--sbatch=hold", "train.py", str((race + 2) // 2)]
            if race % 2:
                slurm.run("scancel", user.status()[-1]["job"])
            before = set(slurm.live_jobs())
            submitters = [user.resil(*command) for _ in range(3)]
            time.sleep(dice.uniform(0.6, 1.0) * takes_s)
            for submitter in submitters[: dice.randint(1, 3)]:
                with suppress(ProcessLookupError):
                    submitter.signal(signal.SIGKILL)
            killed += sum(submitter.wait() != 0 for submitter in submitters)
            user.resil(*command).expect(0)
            live = set(slurm.live_jobs())
            duplicates += len(live - before) != 1
            orphans += len(live - {foreign} - {row["job"] for row in user.status()})
            wrong_cancels += len(before - live)
    found = f"{duplicates} duplicates, {orphans} orphans, {wrong_cancels} wrong cancels"
    return f"{found}; {killed} submitters were killed"


def steps_lost(slurm, start):
    with new_user(slurm) as user:
        start(user)

        def steps(run):
            lines = (
                (user.work / "steps").read_text().splitlines()
                if (user.work / "steps").exists()
                else []
            )
            return [int(line.split()[1]) for line in lines if line.startswith(f"{run} ")]

        wait_until(lambda: len(steps(0)) > 50, "training")
        slurm.preempt()
        wait_until(lambda: steps(1), "the requeue")
        return f"{steps(0)[-1] + 1 - steps(1)[0]} of {steps(0)[-1]}"


def rows():
    yield "Measure", "resil", "submitit"
    os.environ.pop("SLURM_CONF", None)
    with sandbox() as slurm:
        yield (
            "Steps lost in a preemption",
            steps_lost(slurm, lambda user: user.submit(user.work.script(RESIL_COUNTER))),
            steps_lost(
                slurm, lambda user: user.work.python("-c", SUBMITIT_COUNTER, env=user.env).expect(0)
            ),
        )
        yield f"{RACES} races and killed submitters", races(slurm), ""
        yield from sweep_rows(slurm)
