"""Keep Checkpointers that take turns in one loop at one step, whenever a crash comes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from resil.checkpoint.internal import CheckpointError
from resil.core.ipc.remarks import log_once
from resil.core.text import short_path
from resil.training._session import Restored, Session

_calls = itertools.count()  # All Checkpointers draw from it.
_open: dict[Turns, Session] = {}  # These take snapshots.


class Turns:
    """Where one Checkpointer stands among the others."""

    def __init__(self) -> None:
        self.step: int | None = None  # It has restored or been offered this step last.
        self._last_call: int | None = None
        self.resumed_at: int | None = None  # It is None if the run is new, or the script chose.
        self.first_steps: list[int] = []  # These two have been offered first after the restore.

    @contextmanager
    def joining(self, session: Session) -> Iterator[None]:
        _open[self] = session
        try:
            yield
        finally:
            del _open[self]

    def restored(self, restored: Restored, *, was_chosen: bool) -> None:
        self.step, self.first_steps = restored.step, []
        self.resumed_at = restored.step if restored.source and not was_chosen else None

    def take(self, session: Session, step: int) -> bool:
        """The script has called `snapshot`. Return whether one may be taken."""
        step_before, self.step = self.step, step
        if is_early := len(self.first_steps) < 2:
            self.first_steps.append(step)
        if len(_open) == 1:
            return True
        last_call, self._last_call = self._last_call, next(_calls)
        if last_call is not None and self._last_call > last_call + 1:
            _give_up_the_pace(session)
        others = [other for other in _open if other is not self]
        in_step = [other for other in others if other.step in (step_before, step)]
        _require_jointly(session, step, [str(_open[other].folder) for other in in_step])
        return not (is_early and any(map(self._may_have_resumed_apart, others)))

    def _may_have_resumed_apart(self, other: Turns) -> bool:
        """A crash between two saves leaves checkpoints of two steps.

        So does a Checkpointer that is called less often, and only the second step tells which it
        is. Until then no snapshot is taken, as a restart from it would hide the difference.
        """
        if None in (self.resumed_at, other.resumed_at) or self.resumed_at == other.resumed_at:
            return False
        if other.first_steps not in (self.first_steps, self.first_steps[:-1]):
            return False
        if len(other.first_steps) < 2:
            return True
        theirs, ours = (short_path(_open[turns].folder) for turns in (other, self))
        raise CheckpointError(
            f"{theirs} went on from step {other.resumed_at}, and {ours} from step "
            f"{self.resumed_at}, but they take turns in one loop; give both restore(step=N) once, "
            "with a step that `resil checkpoints` lists for both"
        )


def _give_up_the_pace(session: Session) -> None:
    """At paces of their own, they would have no step in common."""
    if session.pacer.snapshot_at_every_step() and session.rank == 0:
        log_once(
            "several Checkpointers take turns, so every call of snapshot takes one. "
            "Put all the state into one Checkpointer, which costs far less"
        )


def _require_jointly(session: Session, step: int, folders: list[str]) -> None:
    """The launcher drops the snapshot of `step` if the worker ends before those have theirs."""
    assert session.engine
    memory = session.engine.memory
    if folders or memory.ledger.joint_folders:
        with memory.recording() as ledger:
            ledger.joint_step, ledger.joint_folders = step, folders
