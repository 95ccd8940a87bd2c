"""`resil stacks` and `resil timer-server`."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from resil import slurm
from resil.cli._experiments import find_one
from resil.cli._output import show_messages, warn
from resil.core import ResilError, UsageError
from resil.core.storage.runs import DEFAULT_PARENT
from resil.core.system.processes import NOTICE_SIGNALS, signal_name

if TYPE_CHECKING:
    from resil.timers import FileTimerRequest


def stacks(
    run: Annotated[
        str | None,
        typer.Argument(
            metavar="RUN", help="Give a run folder or an experiment, or get the latest run."
        ),
    ] = None,
) -> None:
    """Show where each rank of a live job is."""
    from resil.launch import live_stacks

    sheep = None
    if run and not (os.path.isdir(run) or os.path.isdir(DEFAULT_PARENT / run)):
        with suppress(UsageError):
            sheep = find_one(slurm.Shepherd(None, warn), run)
    if sheep and sheep.state() != "RUNNING":
        raise ResilError(f"job {sheep.job_id} is {sheep.state()}, so it has no stacks")
    if sheep and sheep.submission and sheep.submission.cluster == "slurm":
        from resil.slurm.internal import on_each_node

        command = [sys.executable, "-m", "resil.cli", "stacks", str(sheep.folder)]
        print(on_each_node(str(sheep.job_id), *command))
    else:
        print(live_stacks(sheep.folder if sheep else run))


def timer_server(
    path: Annotated[str, typer.Argument(metavar="PATH", help="Make the named pipe here.")],
    as_json: Annotated[bool, typer.Option("--json", help="Log JSON lines.")] = False,
) -> None:
    """Run a watchdog that signals processes whose timers expire."""
    from resil.launch.internal import console
    from resil.timers import FileTimerServer

    stops = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        stops.add(signal.SIGHUP)
    # This comes before any thread starts, so that all inherit it. Slurm's notices are not for us.
    signal.pthread_sigmask(signal.SIG_BLOCK, {*stops, *NOTICE_SIGNALS})
    show_messages(beside_workers=True)
    output = console(1)  # A reader that stalls must not stall the watchdog.

    def log_event(name: str, request: "FileTimerRequest | None") -> None:
        details = {"skipped": server.skipped} if name == "watchdog stopped" else {}
        line = _as_json(name, request, details) if as_json else _as_text(name, request, details)
        output.write_output(f"{line}\n".encode())

    server = FileTimerServer(path, log_event=log_event)
    server.start()
    signal.sigwait(stops)
    server.stop()
    output.flush()


def _as_json(name: str, request: "FileTimerRequest | None", details: dict[str, int]) -> str:
    fields = json.loads(request.to_json()) if request else {}
    return json.dumps({"version": 1, "time": time.time(), "event": name, **fields, **details})


def _as_text(name: str, request: "FileTimerRequest | None", details: dict[str, int]) -> str:
    parts = [f"{count} lines {what}" for what, count in details.items()]
    if request:
        parts += [f"pid {request.worker_pid}", f"scope {request.scope_id!a}"]
        if name == "set timer":
            parts.append(f"in {request.expiration_time - time.time():.1f} s")
        if request.signal > 0:
            parts.append(signal_name(request.signal))
    return (
        f"{time.strftime('%Y-%m-%d %H:%M:%S')} {name}" + (": " if parts else "") + ", ".join(parts)
    )
