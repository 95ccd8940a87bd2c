"""Keep several Checkpointers at one step. See docs/guides/snapshots.md.

Two take turns if they are given the same steps, one after the other.
"""

from __future__ import annotations

from collections.abc import Iterable
from weakref import WeakSet

from resil.checkpoint.internal import ResumeError, State
from resil.core.hooks.joins import open_joins
from resil.core.ipc.remarks import log_once
from resil.core.text import short_path
from resil.training._pacer import FORECAST_TOPIC
from resil.training._policy import Actions
from resil.training._session import Restored, Session

_WAY_ON = (
    "give each restore(step=N) once, with the same step if `resil checkpoints` lists one for both"
)
_CALLS_TO_TELL = 3  # By this call of `snapshot`, it is plain whether another one takes turns.

_open: WeakSet[Turns] = WeakSet()  # A script need not close its Checkpointers.


class Turns:
    """Where one open Checkpointer stands among the others."""

    def __init__(self, session: Session, state: State, objects: Iterable[object]) -> None:
        self.session, self.state, self.name = session, state, short_path(session.folder)
        self.object_ids = set(map(id, objects))
        self.recent: list[int] = []  # These are the last two steps of `restore` and `snapshot`.
        self.resumed_at: int | None = None  # It is None if the script chose the step itself.
        self.had_a_state = False
        self.first_step: int | None = None  # The first `snapshot` or `save` had this step.
        self.calls = 0  # So many calls of `snapshot` have come since the restore.
        self.has_failed = False  # Its last snapshot was not taken, as the state was not finite.
        self._was_in_doubt = False
        # These others have been called since this one's last call of `snapshot`.
        self.called_since = WeakSet[Turns]()
        _open.add(self)

    def close(self, *, is_orderly: bool) -> None:
        _open.discard(self)
        # It was only a guess that the others take turns.
        if is_orderly and self.calls == 1 and not self._was_in_doubt:
            self._keep_only_with({}, None)

    def note_restore(self, restored: Restored, *, was_chosen: bool) -> None:
        self.resumed_at = None if was_chosen else restored.step
        self.had_a_state = bool(restored.source)
        self.recent, self.first_step, self.calls = [restored.step], None, 0

    def before_save(self, step: int) -> None:
        if self.first_step is None:
            self._note_first_step(step)
        if step not in self.recent and (partners := self._partners(self.recent)) and self.calls:
            self._keep_only_with(dict.fromkeys(partners, step), step)
        self._tell_the_others()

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
        if self.calls == _CALLS_TO_TELL and self.session.rank == 0:
            self._advise(partners)
        self._refuse_turns_from_different_steps()
        in_doubt = self._in_doubt()
        self._was_in_doubt = bool(in_doubt)
        is_held_back = any(partner.has_failed for partner in partners)
        is_held_back |= self._was_in_doubt and self.calls == 2
        called = list(self.called_since)
        self.called_since.clear()
        self._tell_the_others()
        actions = self.session.boundary(step, can_snapshot=not is_held_back, is_wanted=bool(called))
        if actions.snapshot:
            self._keep_only_with(self._steps_needed(step, called, partners, in_doubt), step)
        return actions

    def _steps_needed(
        self, step: int, called: list[Turns], partners: list[Turns], in_doubt: list[Turns]
    ) -> dict[Turns, int]:
        """Return the step that each other one must have kept, for this step's snapshot to count."""
        needed = {
            other: other.step_that_goes_with(self)
            for other in (called if self.calls > 1 else self._others())
            if other.calls or other.had_a_state
        }
        for partner in partners:
            needed[partner] = step
        for other in in_doubt:  # It must get past its first step.
            needed[other] = max(needed[other], other.first_step or step) + 1
        return needed

    def step_that_goes_with(self, other: Turns) -> int:
        """Without this one's snapshot of that step, the other's latest would be ahead of it."""
        ours, theirs = self.recent[-1], other.recent[-1]
        # Just after a resume, the counts do not show yet which of the two is called in each step.
        may_be_called_more = self.calls > other.calls or (self.had_a_state and other.calls == 1)
        is_still_to_come = may_be_called_more and theirs == ours + 1
        return theirs if is_still_to_come else ours

    def _tell_the_others(self) -> None:
        for other in self._others():
            other.called_since.add(self)

    def _advise(self, partners: list[Turns]) -> None:
        if partners and self.session.takes_snapshots:
            log_once(
                "several Checkpointers take turns, so every call of snapshot takes one. "
                "Put all the state into one Checkpointer, which costs far less",
                topic=FORECAST_TOPIC,  # The pace that the forecast gives would not be kept.
            )
        for other in self._others():
            # One that has had more calls is of an earlier phase, or has said this itself.
            is_rarer = other not in partners and other.calls < self.calls
            if is_rarer and not other.object_ids <= self.object_ids:
                log_once(
                    f"{self.name} and {other.name} are not given the same steps, so a fault can "
                    "leave them at different moments. If they belong together, put all their "
                    "state into one Checkpointer"
                )

    def _others(self) -> list[Turns]:
        return [other for other in _open if other is not self]

    def _partners(self, *histories: list[int]) -> list[Turns]:
        """Before the first step, every other one that has restored the same step may be one."""
        return [other for other in self._others() if other.recent in histories]

    def _keep_only_with(self, needed: dict[Turns, int], step: int | None) -> None:
        """The launcher drops this step's copy if the worker ends before those have those steps."""
        steps = {
            str(other.session.folder): their_step
            for other, their_step in needed.items()
            if other.session.takes_snapshots
        }
        if engine := self.session.engine:
            with engine.memory.recording() as ledger:
                ledger.joint_step, ledger.needed_steps = step, steps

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

    def _in_doubt(self) -> list[Turns]:
        """Return the others that have resumed elsewhere, and may yet turn out to take turns.

        Only the second step tells that. A restart from a snapshot before it would hide the
        difference, so the first counts only once they are past it, and the second is not taken.
        """
        return [
            other
            for other in self._resumed_from_other_states()
            if other.first_step in (None, self.first_step) and self.calls - other.calls in (0, 1)
        ]

    def _refuse_turns_from_different_steps(self) -> None:
        for other in self._resumed_from_other_states():
            if other.calls == self.calls == 2 and other.recent == self.recent:
                difference = self._difference_from(other)
                raise ResumeError(f"{difference}, but they take turns in one loop; {_WAY_ON}")

    def _resumed_from_other_states(self) -> list[Turns]:
        if self.calls > 2 or not self.had_a_state:  # One with no state may be for a later phase.
            return []
        return [other for other in self._resumed_elsewhere() if other.had_a_state]
