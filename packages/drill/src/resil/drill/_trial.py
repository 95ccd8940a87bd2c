"""Run the script once under `resil launch`, in a folder of its own."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from resil.core import ExitStatus, ResilError, UsageError
from resil.core.records.event_files import load_events
from resil.core.records.events import Failure
from resil.core.system.environment import EXPERIMENT_VARIABLE, NOTIFY_VARIABLE, SAVE_DIR_VARIABLE
from resil.core.system.files import replacing
from resil.core.system.processes import die_with, shell_status
from resil.core.text import format_duration
from resil.drill import _confinement, _trace
from resil.drill._judge import Trial
from resil.drill._project_copy import project_copy
from resil.drill._trace import FaultPlan

SAVES = "saves"

_SNAPSHOT_AT_VARIABLE = "RESIL_SNAPSHOT_AT"
_POLL_S = 0.05
_EXIT_WAIT_S = 90.0
_STATUS_TO_RUN_AGAIN = {
    "preempt": ExitStatus.STOPPED.value,
    "notice-during-restart": ExitStatus.STOPPED.value,
    "node-lost": 128 + signal.SIGKILL,
}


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
    plan: FaultPlan,
    launch_words: Sequence[str],
    command: Sequence[str],
    limit_s: float,
    on_step: Callable[[], None],
) -> TrialRun:
    folder.mkdir(parents=True)
    (folder / _trace.PLAN).write_text(json.dumps(plan))
    argv = [sys.executable, "-m", "resil.cli", "launch", "--no-settings", *launch_words]
    rest = [f"--run-dir={folder}", "--preload=resil.drill._probe", *command]
    began = time.monotonic()
    # With several ranks, the loss of a node is survived by another, which has half of them.
    is_split = plan.fault == "node-lost" and plan.rank and not _has_devices(launch_words)
    nodes = _two_nodes(plan.rank + 1) if is_split else [_Node()]
    *others, struck = (node._replace(env={**node.env, **_ask_for_snapshot(plan)}) for node in nodes)
    with ExitStack() as undo:
        places = _make_places(folder, undo)
        survivors = [_start(node, argv, rest, places, undo) for node in others]
        status = _wait(_start(struck, argv, rest, places, undo), folder, began + limit_s, on_step)
        if status is not None and status == _STATUS_TO_RUN_AGAIN.get(str(plan.fault)):
            launcher = _start(struck, argv, rest, places, undo)  # A scheduler would do this.
            status = _wait(launcher, folder, began + limit_s, on_step)
        if status == 0:
            for launcher in survivors:
                status = _wait(launcher, folder, began + limit_s, on_step)
    trouble = None
    if status is None:
        trouble = f"it had not ended after {format_duration(limit_s)}"
    elif status:
        failures = load_events(folder, Failure)
        trouble = failures[-1].cause if failures else f"resil launch exited {status}"
    trial, fired = _trace.read_trial(folder), (folder / _trace.FIRED).exists()
    now = time.monotonic()
    return TrialRun(folder, trial, fired, seconds=now - began, ended_at=now, trouble=trouble)


class _Node(NamedTuple):
    words: Sequence[str] = ()
    env: Mapping[str, str] = {}


class _Places(NamedTuple):
    """The folders in which a trial may write."""

    trial: Path
    project: Path
    temporary: Path


def _make_places(folder: Path, undo: ExitStack) -> _Places:
    try:
        project = undo.enter_context(project_copy(folder.parent))
    except OSError as error:
        raise UsageError(f"cannot copy this folder for a trial: {error}") from None
    # The trial's own folder would do, but the path of a socket in it would be too long.
    temporary = undo.enter_context(tempfile.TemporaryDirectory(prefix="resil-drill-"))
    return _Places(folder, project, Path(temporary))


def _ask_for_snapshot(plan: FaultPlan) -> dict[str, str]:
    """Return the variable that brings a snapshot after the step before the fault.

    At the usual pace, the last one of a short trial may be that of its first step. A resume from
    there would hide most mistakes, since the data and the schedule have hardly moved by then.
    """
    if not plan.fault:
        return {}
    chosen_by_user = os.environ.get(_SNAPSHOT_AT_VARIABLE, "")
    return {_SNAPSHOT_AT_VARIABLE: f"{chosen_by_user},{plan.step - 1}".lstrip(",")}


def _has_devices(launch_words: Sequence[str]) -> bool:
    return any(word.startswith("--devices") for word in launch_words)


def _two_nodes(ranks: int) -> list[_Node]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = [
            "--nnodes=2",
            "--master-addr=127.0.0.1",
            f"--master-port={probe.getsockname()[1]}",
        ]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [str(rank) for rank in range(ranks)] if visible is None else visible.split(",")
    threads = os.environ.get("OMP_NUM_THREADS", "1")  # A rank that is alone would take all cores.
    return [
        _Node(
            [*meeting, f"--node-rank={node}", f"--nproc-per-node={end - start}"],
            {"CUDA_VISIBLE_DEVICES": ",".join(gpus[start:end]), "OMP_NUM_THREADS": threads},
        )
        for node, (start, end) in enumerate([(0, ranks // 2), (ranks // 2, ranks)])
    ]


def _start(
    node: _Node, argv: list[str], rest: list[str], places: _Places, undo: ExitStack
) -> "subprocess.Popen[bytes]":
    folder = places.trial
    env = os.environ | {_trace.TRIAL_VARIABLE: str(folder), SAVE_DIR_VARIABLE: str(folder / SAVES)}
    env |= {"PWD": str(places.project), "TMPDIR": str(places.temporary)}
    env |= {"WANDB_MODE": "disabled", **node.env}
    # A drill runs on one machine, and is no part of a Slurm job or experiment that it starts in.
    # Nobody is to be notified of its faults.
    for name in ("SLURM_STEP_NODELIST", EXPERIMENT_VARIABLE, NOTIFY_VARIABLE):
        env.pop(name, None)
    drill, writable = os.getpid(), [*places, *_confinement.system_folders()]

    def confine() -> None:
        die_with(drill)
        if _confinement.can_confine():  # Otherwise the user has been asked.
            _confinement.allow_writes_only_in(writable)

    with (folder / "output.log").open("ab") as log:
        launcher = subprocess.Popen(
            [*argv, *node.words, *rest],
            cwd=places.project,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=confine,
        )
    undo.callback(_end, launcher)
    with replacing(folder / _trace.LAUNCHER) as draft:
        draft.write_text(str(launcher.pid))
    return launcher


def _wait(
    launcher: "subprocess.Popen[bytes]", folder: Path, deadline: float, on_step: Callable[[], None]
) -> int | None:
    """Return the exit status, which is 0 if --steps cut the run short, or None after a timeout."""
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            return shell_status(launcher.wait(_POLL_S))
        on_step()
        cut = len(list(folder.glob("cut-*")))
        if cut and cut == len({track.rank for track in _trace.tracks_in(folder)}):
            return 0
    return None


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
