"""Notice the ways in which a script's loop can use its loaders that a resume cannot follow."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import DataLoader

from resil.checkpoint._state.data import wrappers
from resil.checkpoint._state.data.iterators import is_overridden
from resil.checkpoint._state.data.position import Position
from resil.checkpoint._state.data.sampler_state import warn_once
from resil.core.hooks.steps import before_each_update

_MOST_UPDATES_FOR_A_BATCH = 8  # A loader that moves more rarely than this is not trained on.


class LoaderUsageChecker:
    """It compares one loader's progress with the optimizers' updates."""

    def __init__(self, position: Position, *, has_epochs: bool, follows_epochs: bool) -> None:
        self._position, self._has_epochs, self._follows_epochs = (
            position,
            has_epochs,
            follows_epochs,
        )
        self._is_restored = False
        self._updates = self._moved_at = 0
        self._pass = self._done = 0  # The latest update found the loader here.
        self._first_take = 0  # The pass's first update followed this many batches,
        self._take = 0  # and the latest one followed this many.

    def watch(self) -> Callable[[], None]:
        """Return a function that ends the watch."""
        self._position.on_unfinished_pass = self._note_unfinished_pass
        return before_each_update(self._note_update)

    def note_restore(self) -> None:
        self._is_restored, self._updates, self._pass, self._take = True, 0, 0, 0

    def check_end_of_step(self) -> None:
        if not self._take or self._position.passes != self._pass:
            return
        if self._position.batches_done - self._done >= self._take:
            self._warn_of_prefetching()

    def _note_update(self, optimizer: object) -> None:
        self._updates += 1
        if self._updates == 1 and not self._is_restored:
            _point_out_unsaved_workers()
        now, done = self._position.passes, self._position.batches_done
        if now != self._pass:
            is_whole = self._updates > 1 or not self._is_restored
            self._first_take = done if is_whole else 0
            self._take = 0
        elif done <= self._done:
            return
        elif self._updates - self._moved_at <= _MOST_UPDATES_FOR_A_BATCH:
            self._take = done - self._done
            if self._first_take > self._take and not self._position.is_at_the_end:
                self._warn_of_prefetching()
            self._first_take = 0
        self._pass, self._done, self._moved_at = now, done, self._updates

    def _warn_of_prefetching(self) -> None:
        # A scaler skips updates, above all the first few, which looks the same from here.
        is_past_those = self._pass > 1 and self._first_take > self._take
        if is_past_those or not self._has_a_scaler:
            warn_once(
                "the loop takes batches from its loader ahead of their step, and a resume leaves "
                "those out; take each batch in its own step, and let the loader's workers prefetch"
            )

    @cached_property
    def _has_a_scaler(self) -> bool:
        return any(scaler.is_enabled() for scaler in _instances_of(torch.amp.GradScaler))

    def _note_unfinished_pass(self) -> None:
        if self._pass == self._position.passes and self._updates:
            # `zip` drops its other loaders when the first runs out, and `Epochs` shows when.
            if not (self._follows_epochs and self._take):
                warn_once(
                    "the loop cuts its loader's passes short, and a resume may go on with such a "
                    "pass for too long; give the loader a sampler of the length that you want"
                )
        elif self._is_restored and not (self._updates or self._has_epochs or self._follows_epochs):
            warn_once(
                "the loader's restored pass was dropped before any step, so its epoch starts "
                "again; take an example batch before restore(), or count the epochs with Epochs"
            )


def _point_out_unsaved_workers() -> None:
    for loader in map(wrappers.base_of, _instances_of(DataLoader)):
        if loader.persistent_workers and loader.generator is None and not is_overridden(loader):
            warn_once(
                "a loader with persistent workers is not in the Checkpointer's state, so it draws "
                "another seed after a resume, which shifts all later random numbers; put it there"
            )


def _instances_of(kind: type) -> list[Any]:
    """`isinstance` would run the code of every proxy in the process."""
    kinds = [kind]
    for known in kinds:
        kinds += known.__subclasses__()
    return [value for value in gc.get_referrers(*kinds) if type(value) in kinds]
