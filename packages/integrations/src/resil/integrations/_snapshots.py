"""Snapshots for a framework's trainer, between the checkpoints that the framework writes itself."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._state.entries import Entry
from resil.core import UsageError, all_gather_item
from resil.core.hooks.finite import Action, finite_watch, has_nan
from resil.core.ipc.link import launcher_link
from resil.core.ipc.remarks import report_unprotected
from resil.core.storage.stores import Location, names_in
from resil.training._checkpointer import Checkpointer


class Protection(NamedTuple):
    overhead: float
    nonfinite: Action | None


class Held(Entry):
    """State that the framework has to be handed at the right moment, so a restore only holds it."""

    per_rank = True

    def __init__(self, read: Callable[[], Any], *, is_common: bool = False) -> None:
        self._read, self.is_common = read, is_common
        self.is_readable = False  # The loop's state does not exist before the loop.
        self.value: Any = None

    def read(self) -> Any:
        return self._read() if self.is_readable else None

    def write(self, state: Any, same_world: bool) -> None:
        self.value = state


class TrainerSnapshots:
    """All ranks make the same calls. Until `open` has succeeded, they do nothing."""

    def __init__(self, protection: Protection, rank: int, *, are_all_there_is: bool) -> None:
        """With `are_all_there_is`, the framework's own checkpoints go with the machine."""
        self._protection, self._rank = protection, rank
        self.are_all_there_is = are_all_there_is
        self._checkpointer: Checkpointer | None = None
        self._undo = ExitStack()
        self._has_taken = False
        watch = finite_watch()
        self._undo.callback(watch.act_by, watch.action)
        watch.act_by(protection.nonfinite or watch.action)

    @property
    def are_on(self) -> bool:
        return self._checkpointer is not None

    def open(
        self, folder: Location, state: Mapping[str, Any], after: int, *, will_save: bool = False
    ) -> bool:
        """Restore a state that is newer than step `after`, and return whether there was one."""
        will_save |= self.are_all_there_is or bool(launcher_link() and self._protection.overhead)
        if not all_gather_item(int(will_save or bool(names_in(folder))), torch.int32)[0]:
            return False
        self._held = [each for each in state.values() if isinstance(each, Held)]
        # With a bucket ours are the only lasting copy, so keep a second in case one is damaged.
        keep = 2 if self.are_all_there_is else 1
        checkpointer = Checkpointer(folder, state, keep=keep, overhead=self._protection.overhead)
        try:
            self._checkpointer = self._undo.enter_context(checkpointer)
        except CheckpointError as error:
            self._give_up(error)
            return False
        return checkpointer._restore_after(after).source != "elsewhere"

    def take(self, step: int, *, also_save: bool = False) -> None:
        if not self._checkpointer:
            return
        for each in self._held:
            each.is_readable = True
        try:
            self._checkpointer.snapshot(step)
            if also_save:
                # An earlier save has reported its own failure, which must not cost this one too.
                self._checkpointer._saver.forget_failure()
                self._checkpointer.save(step)
        except CheckpointError as error:
            if self._has_taken or "cannot save" not in str(error):
                raise
            self._give_up(error)
        self._has_taken = True

    def wait(self) -> None:
        if self._checkpointer:
            self._checkpointer.wait()

    def note_saved(self, step: int | None) -> None:
        if self._checkpointer and not (self.are_all_there_is and step is not None):
            self._checkpointer._note_saved_elsewhere(step)

    def close(self) -> None:
        self._checkpointer = None
        if self.are_all_there_is:  # After an exception, an outage must not be waited for.
            self._undo.__exit__(*sys.exc_info())
        self._undo.close()

    def refuse_if_needed(self, obstacle: str) -> None:
        if self.are_all_there_is:
            raise UsageError(
                f"resil cannot save the state itself with {obstacle}; keep the framework's own "
                "checkpoints on a disk that lasts, and give resil no URL"
            )

    def _give_up(self, reason: CheckpointError) -> None:
        if self.are_all_there_is:
            raise reason
        self._checkpointer = None
        if self._rank == 0:
            problem = f"{reason}; taking no snapshots, so a crash goes back to a checkpoint"
            report_unprotected(problem, reason)


def has_nan_weights(model: torch.nn.Module) -> bool:
    """Whether a checkpoint would have NaN in it, and so must not displace one. It is collective."""
    return any(all_gather_item(int(has_nan(model.parameters())), torch.int32))


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
