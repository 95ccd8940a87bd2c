"""Run a task inside `--wrap`, and bring notices to it there.

A wrapper may drop the environment, die of a signal, or keep one to itself. So the variables go in
as an argument, the wrapper ignores notices, and they are sent straight to resil's process in it.
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from resil.core.system import proc
from resil.core.system.processes import NOTICE_SIGNALS, shell_status
from resil.slurm._state.batch import Batch, BatchPlan

# Others can read a command's arguments, so this leaves out SLURM_JWT and the user's variables.
_HANDED_OVER = re.compile(
    r"SLURM_(ARRAY_(JOB|TASK)_ID|JOB_(ID|NODELIST|NUM_NODES)|STEP_\w+|NODEID|PROCID|LOCALID"
    r"|RESTART_COUNT)|SLURMD_NODENAME|(CUDA|ROCR)_VISIBLE_DEVICES"
)
_POLL_S = 0.1
_LEAST_PATIENCE_S = 60


def run_wrapped(batch: Batch, plan: BatchPlan, index: str, more: Mapping[str, str]) -> int:
    variables = {name: v for name, v in os.environ.items() if _HANDED_OVER.fullmatch(name)}
    python, proof = plan.python or ["python3"], _proof(batch, index)
    inside = [
        *python,
        "-m",
        "resil.slurm._task",
        str(batch.path),
        json.dumps({**variables, **more}),
    ]
    notices: list[tuple[int, float]] = []
    for signum in NOTICE_SIGNALS:
        signal.signal(signum, lambda number, _: notices.append((number, time.monotonic())))
    try:
        wrapper = subprocess.Popen([*plan.wrap, *inside], preexec_fn=_ignore_notices)
    except OSError as error:
        sys.exit(f"resil: --wrap cannot run {plan.wrap[0]} ({error.strerror}); see --setup")
    ours, passed_on, told_wrapper = None, 0, False
    patience_s = max(plan.lead_s, _LEAST_PATIENCE_S)
    while wrapper.poll() is None:
        ours = ours or _listener_below(wrapper.pid)
        if ours:
            for number, _ in notices[passed_on:]:
                passed_on += 1
                with suppress(ProcessLookupError):
                    os.kill(ours, number)
        elif notices and not told_wrapper:  # Docker's processes are not ours, but it passes it on.
            told_wrapper = True
            wrapper.send_signal(notices[0][0])
        elif notices and time.monotonic() > notices[0][1] + patience_s:
            print(f"resil: waited {patience_s} s for {plan.wrap[0]} to stop; sending SIGKILL")
            wrapper.kill()
        with suppress(subprocess.TimeoutExpired):
            wrapper.wait(_POLL_S)
    if not (notices or proof.exists()):
        print(
            f"resil: the job never started inside --wrap; check that it runs the words after it, "
            f"that {python[0]} has resil there (--python names another), and that it sees "
            f"{batch.root.path}"
        )
        return shell_status(wrapper.returncode) or 1
    return shell_status(wrapper.returncode)


def leave_proof(batch: Batch, index: str) -> None:
    """A wrapper such as `bash -c` exits 0 without having run the task."""
    _proof(batch, index).touch()


def _proof(batch: Batch, index: str) -> Path:
    env = os.environ
    return (
        batch.path
        / f"{index}.inside-{env.get('SLURM_RESTART_COUNT', 0)}-{env.get('SLURM_PROCID', 0)}"
    )


def _ignore_notices() -> None:
    for signum in NOTICE_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)


def _listener_below(pid: int) -> int | None:
    """Return the topmost process of resil's own, once it has its handlers."""
    arguments = proc.read(f"{pid}/cmdline").split("\0")[1:3]
    is_ours = arguments in (["-m", "resil.slurm._task"], ["-m", "resil.cli"])
    if is_ours and all(proc.catches(pid, signum) for signum in NOTICE_SIGNALS):
        return pid  # As PID 1 the launcher has none, and its child does the work.
    return next(filter(None, map(_listener_below, proc.children(pid))), None)
