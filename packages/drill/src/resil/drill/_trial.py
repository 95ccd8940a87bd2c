"""Run the script once under `resil launch`, in a folder of its own."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from resil.core import ExitStatus, ResilError
from resil.core.environment import EXPERIMENT_VARIABLE, SAVE_DIR_VARIABLE
from resil.core.events import Failure
from resil.core.events.files import load_events
from resil.core.files import replacing
from resil.core.processes import die_with, shell_status
from resil.core.text import format_duration
from resil.drill import _trace
from resil.drill._judge import Trial
from resil.drill._trace import Plan

SAVES = "saves"

_POLL_S = 0.05
_EXIT_WAIT_S = 90.0


@dataclass(frozen=True)
class TrialRun:
    folder: Path
    trial: Trial
    fired: bool
    seconds: float
    ended_at: float
    trouble: str | None  # This says why the script did not reach its end, if it did not.


def run_trial(
    folder: Path,
    plan: Plan,
    launch_words: Sequence[str],
    command: Sequence[str],
    limit_s: float,
    on_step: Callable[[], None],
) -> TrialRun:
    folder.mkdir(parents=True)
    (folder / _trace.PLAN).write_text(json.dumps(plan))
    argv = [sys.executable, "-m", "resil.cli", "launch", "--no-settings", *launch_words]
    argv += [f"--run-dir={folder}", "--preload=resil.drill._probe", *command]
    began = time.monotonic()
    status = _launch(argv, folder, began + limit_s, on_step)
    if plan.fault == "preempt" and status == ExitStatus.STOPPED:
        status = _launch(argv, folder, began + limit_s, on_step)  # A scheduler would requeue it.
    trouble = None
    if status is None:
        trouble = f"it had not ended after {format_duration(limit_s)}"
    elif status:
        failures = load_events(folder, Failure)
        trouble = failures[-1].cause if failures else f"resil launch exited {status}"
    trial, fired = _trace.read_trial(folder), (folder / _trace.FIRED).exists()
    now = time.monotonic()
    return TrialRun(folder, trial, fired, seconds=now - began, ended_at=now, trouble=trouble)


def _launch(
    argv: list[str], folder: Path, deadline: float, on_step: Callable[[], None]
) -> int | None:
    """Return the exit status, which is 0 if --steps cut the run short, or None after a timeout."""
    env = os.environ | {_trace.TRIAL_VARIABLE: str(folder), SAVE_DIR_VARIABLE: str(folder / SAVES)}
    env["WANDB_MODE"] = "disabled"
    # A drill runs on one node, and is no part of a Slurm job or experiment that it is started in.
    for name in ("SLURM_STEP_NODELIST", EXPERIMENT_VARIABLE):
        env.pop(name, None)
    drill = os.getpid()
    with (folder / "output.log").open("ab") as log:
        launcher = subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: die_with(drill),
        )
    try:
        with replacing(folder / _trace.LAUNCHER) as draft:
            draft.write_text(str(launcher.pid))
        while time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                return shell_status(launcher.wait(_POLL_S))
            on_step()
            cut = len(list(folder.glob("cut-*")))
            if cut and cut == len({track.rank for track in _trace.tracks_in(folder)}):
                return 0
        return None
    finally:
        _end(launcher)


def _end(launcher: "subprocess.Popen[bytes]") -> None:
    """Send SIGINT until the launcher exits. At the second, it kills and reaps its workers."""
    deadline = time.monotonic() + _EXIT_WAIT_S
    while launcher.poll() is None:
        if time.monotonic() > deadline:
            launcher.kill()
            raise ResilError(f"waited {_EXIT_WAIT_S:g} s for a trial's launcher to exit")
        launcher.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            launcher.wait(_POLL_S)
