"""`--cluster local`: one detached process runs a submission's batch script for each element."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from resil.core import ExitStatus, ResilError
from resil.core.system.files import take_lock
from resil.core.system.processes import shell_status
from resil.slurm import _commands
from resil.slurm._execution.run import JobRun
from resil.slurm._state.batch import Batch, BatchPlan
from resil.slurm._state.ledger import Root
from resil.slurm._state.survey import local_id
from resil.slurm._task import LOCAL_VARIABLE

_POLL_S = 0.2
_AFTER_POLL_S = 1.0


def start(batch: Batch) -> str:
    """Start the runner. It inherits the lock that shows it is alive, so that never has a gap."""
    with open(batch.alive, "a") as alive, open(batch.path / "runner.log", "a") as log:
        take_lock(alive.fileno())
        command = [sys.executable, "-m", "resil.slurm._local", str(batch.path)]
        subprocess.run(
            ["sh", "-c", '"$@" &', "-", *command],  # The runner is then not our child to reap.
            env=_commands.environment(keep_gpus=True),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[alive.fileno()],
            start_new_session=True,
            check=True,
        )
    return local_id(batch)


def main(batch: Batch) -> None:
    plan, stopping = batch.plan(), threading.Event()
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        signal.signal(signum, lambda *_: stopping.set())
    with ThreadPoolExecutor(plan.parallelism) as pool:
        list(pool.map(lambda index: _run(batch, plan, index, stopping), range(len(plan.tasks))))


def _run(batch: Batch, plan: BatchPlan, index: int, stopping: threading.Event) -> None:
    def unwanted() -> bool:
        return stopping.is_set() or batch.is_cancelled(index)

    job_id = local_id(batch) + (f"_{index}" if len(plan.tasks) > 1 else "")
    while not (unwanted() or _have_completed(batch.root, plan.after)):
        stopping.wait(_AFTER_POLL_S)  # That takes as long as it takes, as in Slurm's queue.
    for requeues in range(plan.dependents + 1):
        run = JobRun(batch, plan, index, job_id, requeues)
        if unwanted() or run.begin(unwanted) is not None:
            return
        status = _run_script(batch, index, unwanted)
        if not status or unwanted() or requeues == plan.dependents:
            break
        run.record_requeue("failure")
    stopped = status == ExitStatus.STOPPED and not batch.is_cancelled(index)
    run.end(status, "it stopped before the end; --retry goes on" if stopped else "")


def _have_completed(root: Root, sigs: Sequence[str]) -> bool:
    try:
        entries = root.load().entries if sigs else {}
    except ResilError as error:
        # The jobs stay pending, as in Slurm's queue, and `resil status` shows the same error.
        _log_once(f"resil: {error}")
        return False
    jobs = [entries[sig].jobs[-1] for sig in sigs if sig in entries]
    finished = (Batch(root.batch(job.tag)).has_finished(job.index) for job in jobs)
    return len(jobs) == len(sigs) and all(finished)


@cache
def _log_once(text: str) -> None:
    print(text, flush=True)


def _run_script(batch: Batch, index: int, unwanted: Callable[[], bool]) -> int:
    with open(batch.output(index), "a") as log:
        job = subprocess.Popen(
            ["bash", str(batch.script)],
            env={**os.environ, LOCAL_VARIABLE: f"{index} {os.getpid()}"},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    told = False
    while job.poll() is None:  # This needs no deadline, as the launcher's grace bounds a stop.
        if not told and unwanted():
            os.killpg(job.pid, signal.SIGTERM)
            told = True
        with suppress(subprocess.TimeoutExpired):
            job.wait(_POLL_S)
    return shell_status(job.returncode)


if __name__ == "__main__":
    main(Batch(Path(sys.argv[1])))
