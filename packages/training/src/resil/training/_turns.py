"""Keep several Checkpointers at one step. See docs/design/snapshots.md.

Two take turns if they are given the same steps, one after the other.
"""

from __future__ import annotations

from weakref import WeakSet

from resil.checkpoint.internal import CheckpointError, State
from resil.core.hooks.joins import open_joins
from resil.core.ipc.remarks import log_once
from resil.core.text import short_path
from resil.training._policy import Actions
from resil.training._session import Restored, Session

_WAY_ON = (
    "give each restore(step=N) once, with the same step if `resil checkpoints` lists one for both"
)

_open: WeakSet[Turns] = WeakSet()  # A script need not close its Checkpointers.


class ResumeError(CheckpointError):
    """The run would go on wrongly. The launcher knows this name, and does not restart."""


class Turns:
    """Where one open Checkpointer stands among the others."""

    def __init__(self, session: Session, state: State) -> None:
        self.session, self.state, self.name = session, state, short_path(session.folder)
        self.recent: list[int] = []  # These are the last two steps of `restore` and `snapshot`.
        self.resumed_at: int | None = None  # It is None if the script chose the step itself.
        self.had_a_state = False
        self.first_step: int | None = None  # The first `snapshot` or `save` had this step.
        self.calls = 0  # So many calls of `snapshot` have come since the restore.
        self.has_failed = False  # Its last snapshot was not taken, as the state was not finite.
        self.is_awaited = False  # Another has been given a step since this one was.
        _open.add(self)

    def close(self, *, is_orderly: bool) -> None:
        _open.discard(self)
        if is_orderly and self.calls == 1:  # It was only a guess that the others take turns.
            self._keep_only_with([], None)

    def note_restore(self, restored: Restored, *, was_chosen: bool) -> None:
        self.resumed_at = None if was_chosen else restored.step
        self.had_a_state = bool(restored.source)
        self.recent, self.first_step, self.calls = [restored.step], None, 0

    def before_save(self, step: int) -> None:
        if self.first_step is None:
            self._note_first_step(step)
        if step not in self.recent and (partners := self._partners(self.recent)) and self.calls:
            self._keep_only_with(partners, step)

    def boundary(self, step: int) -> Actions:
        """Do the session's `boundary` in step with the others. It may raise ResumeError."""
        if open_joins:  # The ranks make different calls there.
            return self.session.boundary(step)
        self.calls += 1
        if self.first_step is None:
            self._note_first_step(step)
        earlier, self.recent = self.recent, [*self.recent[-1:], step]
        if len(_open) == 1:
            return self.session.boundary(step)
        partners = self._partners(earlier, self.recent)
        if partners and self.calls > 1 and self.session.rank == 0:
            log_once(
                "several Checkpointers take turns, so every call of snapshot takes one. "
                "Put all the state into one Checkpointer, which costs far less"
            )
        is_held_back = self._may_be_apart() or any(partner.has_failed for partner in partners)
        is_wanted, self.is_awaited = self.is_awaited, False
        for other in self._others():
            other.is_awaited = True
        actions = self.session.boundary(step, can_snapshot=not is_held_back, is_wanted=is_wanted)
        if actions.snapshot:
            ahead = [other for other in self._others() if other.calls and step in other.recent]
            self._keep_only_with([*partners, *ahead], step)
        return actions

    def _others(self) -> list[Turns]:
        return [other for other in _open if other is not self]

    def _partners(self, *histories: list[int]) -> list[Turns]:
        """Before the first step, every other one that has restored the same step may be one."""
        return [other for other in self._others() if other.recent in histories]

    def _keep_only_with(self, others: list[Turns], step: int | None) -> None:
        """The launcher drops this step's copy if the worker ends before those have theirs."""
        folders = {str(other.session.folder) for other in others if other.session.takes_snapshots}
        if engine := self.session.engine:
            with engine.memory.recording() as ledger:
                ledger.joint_step, ledger.joint_folders = step, sorted(folders)

    def _resumed_elsewhere(self) -> list[Turns]:
        if self.resumed_at is None:
            return []
        return [
            other for other in self._others() if other.resumed_at not in (None, self.resumed_at)
        ]

    def _difference_from(self, other: Turns) -> str:
        return (
            f"{other.name} went on from step {other.resumed_at}, "
            f"and {self.name} from step {self.resumed_at}"
        )

    def _note_first_step(self, step: int) -> None:
        """To have resumed elsewhere is right for one that keeps the best model, but never for an
        optimizer and its weights."""
        self.first_step = step
        for other in self._resumed_elsewhere():
            if other.first_step != step:
                continue
            difference, ours, theirs = self._difference_from(other), self.state, other.state
            if ours.needs_the_weights_of(theirs) or theirs.needs_the_weights_of(ours):
                raise ResumeError(f"{difference}, but one has the other's optimizer; {_WAY_ON}")
            if self.session.rank == 0:
                log_once(f"{difference}. If they belong together, this run is not exact; {_WAY_ON}")

    def _may_be_apart(self) -> bool:
        """Only the second step tells one that takes turns from one that is called less often.

        Until then no snapshot is taken, as a restart from it would hide the difference.
        """
        if self.calls > 2 or not self.had_a_state:  # One with no state may be for a later phase.
            return False
        others = [other for other in self._resumed_elsewhere() if other.had_a_state]
        for other in others:
            if other.calls == self.calls == 2 and other.recent == self.recent:
                difference = self._difference_from(other)
                raise ResumeError(f"{difference}, but they take turns in one loop; {_WAY_ON}")
        return any(
            other.first_step in (None, self.first_step) and self.calls - other.calls in (0, 1)
            for other in others
        )
