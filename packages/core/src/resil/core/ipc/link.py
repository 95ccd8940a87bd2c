"""A worker's link to its launcher: two inherited descriptors, named in the environment."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Literal

from resil.core.ipc.channel import Channel, Message
from resil.core.ipc.counters import Counters
from resil.core.system.environment import RUN_DIR_VARIABLE

_log = logging.getLogger("resil.core")

LINK_VARIABLE = "RESIL_LINK"

# These numbers are clear of those that shell scripts redirect, and of bash's own 255.
CHANNEL_FD = 240
COUNTERS_FD = 241

TURN_EVENT = "resil.turn"

_REPLY_TIMEOUT_S = 60.0

Report = Literal[
    "first_step",
    "steps_hidden",  # The optimizer's step is compiled, so its hook no longer runs.
    "raised",  # The script is ending with an exception or a non-zero status.
    "handler",  # resil's signal handler was entered (with its "signals") or left (with none).
    "lightning_handler",  # Lightning's own SIGTERM handler was installed or removed.
    "template",  # The attached channel leads to a process that can fork later workers.
    "remark",  # The user should read this once, however many ranks say it.
    "event",  # The launcher should add this to the run's events.
    "snapshot_memory",  # The worker asks for a folder's files, on the attached channel.
    "keep",  # The launcher should hold the attached file, as part of a folder's snapshot memory.
    "release",  # That folder's Checkpointer is closed.
    "flight_recorder",  # The attached channel leads to a thread that lists the latest collectives.
    "training",  # --auto-resume's loop has begun, or with "has_ended" has come to its end.
    "nonfinite",  # A parameter or an optimizer's tensor has stopped being finite.
]


def link_identity(channel_fd: int) -> str:
    """What `LINK_VARIABLE` holds. A grandchild can inherit the variable without the descriptor,
    so the number alone might name one of its own files."""
    status = os.fstat(channel_fd)
    return f"{status.st_dev}:{status.st_ino}"


class Link:
    def __init__(self) -> None:
        self._channel = Channel(CHANNEL_FD)
        self.counters = Counters(COUNTERS_FD)
        self.has_agreed_to_stop = False
        self.phases: dict[str, float] = {}  # These parts of the start-up took so many seconds.
        self.script_began_at = self.last_phase_ended_at = 0.0
        self._withheld: list[tuple[Report, list[int], dict[str, object]]] | None = None

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.last_phase_ended_at = time.monotonic()
        began = max(began, self.script_began_at)  # A standby worker's wait is no part of it.
        self.phases[name] = self.phases.get(name, 0.0) + self.last_phase_ended_at - began

    def send(self, report: Report, /, fds: Sequence[int] = (), **fields: object) -> None:
        if self._withheld is not None:
            self._withheld.append((report, list(map(os.dup, fds)), fields))
            return
        # A launcher that is gone takes the worker with it, which is no error of the script's.
        with suppress(OSError):
            self._channel.send(report, fds, **fields)

    @contextmanager
    def withheld(self) -> Iterator[None]:
        """A standby worker shares the link with the running one, until its own attempt begins."""
        self._withheld = []
        with self.counters.withheld():
            yield
        reports, self._withheld, self.phases = self._withheld, None, {}
        self.script_began_at = self.last_phase_ended_at = time.monotonic()
        for report, fds, fields in reports:
            self.send(report, fds, **fields)
            for fd in fds:
                os.close(fd)

    def snapshot_memory(self, folder: str) -> Message | None:
        """Ask for what earlier workers left for a checkpoint folder, and for directives."""
        ours, theirs = Channel.pair()
        self.send("snapshot_memory", [theirs], folder=folder)
        os.close(theirs)
        with closing(ours), suppress(EOFError):
            if reply := ours.receive(_REPLY_TIMEOUT_S):
                return reply
        _log.warning("the launcher gave no memory for snapshots within %g s", _REPLY_TIMEOUT_S)
        return None


@cache
def launcher_link() -> Link | None:
    """The link, or None when `resil launch` did not start this process."""
    with suppress(OSError):
        if os.environ.get(LINK_VARIABLE) == link_identity(CHANNEL_FD):
            return Link()
    return None


def wait_for_turn(action: str) -> None:
    """A standby worker waits here until its attempt begins. `action` is what the script does."""
    sys.audit(TURN_EVENT, action)


def start_up_phase(name: str) -> AbstractContextManager[None]:
    return link.phase(name) if (link := launcher_link()) else nullcontext()


def record_event(
    event: Literal[
        "restore", "save", "trainer_saved", "unprotected", "worker_notice", "worker_agreed_stop"
    ],
    **fields: object,
) -> None:
    """Add an event from inside a worker. The launcher builds its struct if there is a launcher,
    because the worker's interpreter (PYTHON_EXEC) may not have msgspec."""
    fields["event"] = event
    if link := launcher_link():
        link.has_agreed_to_stop |= event == "worker_agreed_stop"
        link.send("event", fields=fields)
    elif run_dir := os.environ.get(RUN_DIR_VARIABLE):
        from resil.core.records.event_files import EventWriter, event_from

        with closing(EventWriter(Path(run_dir), "worker")) as writer:
            writer.write(event_from(fields))
