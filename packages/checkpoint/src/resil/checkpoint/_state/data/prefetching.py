"""Notice a loop that takes batches ahead of their step. A resume would leave those out."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import torch

from resil.checkpoint._state.data.instances import instances_of
from resil.checkpoint._state.flaws import Flaws
from resil.core.ipc.remarks import log_once

_REMEDY = "Take each batch in its own step, and let the loader's workers prefetch"
_PROBLEM = f"gives the loop batches ahead of their step, and a resume leaves those out. {_REMEDY}"
_USUAL_STEPS_FOR_AN_ODD_ONE = 20  # With more odd ones, the loop drops batches by their contents.

Start = list[int]  # So many batches were taken before a first update, and so many updates skipped.


class Prefetching:
    """A loop has a *lead* if its first update takes more batches than the later ones.

    So has one that drops a bad first batch, and so a lead is only a suspicion. It counts as
    certain if the loop has one again at a resume, and otherwise takes its batches regularly.
    """

    def __init__(self, flaws: Flaws) -> None:
        self._flaws = flaws
        self.take = 0  # An update takes so many batches,
        self._usual = self._odd = 0  # as so many have done, and so many have not.
        self._first_start: Start | None = None
        self._resumed_start: Start | None = None  # It waits here until it can be judged.
        self._has_resumed_a_pass = False
        self._scales: list[float] = []

    def state(self) -> dict[str, Any]:
        return {
            "counts": [self.take, self._usual, self._odd],
            "starts": [self._first_start, self._resumed_start],
        }

    def restore(self, state: dict[str, Any] | None, *, is_in_a_pass: bool) -> None:
        self.take, self._usual, self._odd = state["counts"] if state else (0, 0, 0)
        self._first_start, self._resumed_start = state["starts"] if state else (None, None)
        self._has_resumed_a_pass = is_in_a_pass

    def before_pass(self) -> None:
        if self._has_resumed_a_pass or not self._first_start:
            self._scales = [scaler.get_scale() for scaler in self._scalers]

    def note_first_update(self, batches: int) -> None:
        """Call this for the first update of each pass that has batches left."""
        if self._first_start and not self._has_resumed_a_pass:
            return
        start = [batches, self._skipped_updates()]
        self._first_start = self._first_start or start
        if self._has_resumed_a_pass:
            self._has_resumed_a_pass, self._resumed_start = False, start
            self._judge()

    def note_later_update(self, batches: int) -> None:
        if batches == self.take:
            self._usual += 1
        elif not self.take or (batches < self.take and not self._usual):
            self.take = batches
        else:
            self._odd += 1
        if self._resumed_start or self._usual == 1:
            self._judge()

    def note_batch_from_before_the_step(self) -> None:
        """An update has used only batches that were taken before the last state could be kept."""
        self._flaws.note_for_this_pass(_PROBLEM)

    def _judge(self) -> None:
        if not self.take:
            return
        is_regular = self._odd * _USUAL_STEPS_FOR_AN_ODD_ONE <= self._usual
        if not (is_regular and self._has_a_lead(self._first_start)):
            self._resumed_start = None
            return
        log_once(
            f"{self._flaws.name} seems to give the loop batches ahead of their step. If so, a "
            f"resume in the middle of a pass will be refused. {_REMEDY}"
        )
        if self._usual >= _USUAL_STEPS_FOR_AN_ODD_ONE:
            start, self._resumed_start = self._resumed_start, None
            if self._has_a_lead(start):
                self._flaws.refuse(_PROBLEM)

    def _has_a_lead(self, start: Start | None) -> bool:
        batches, skipped = start or (0, 0)
        return batches > (1 + skipped) * self.take

    def _skipped_updates(self) -> int:
        """A scaler lowers its scale by the same factor for each update that it skips."""
        skipped = [0]
        for scaler, before in zip(self._scalers, self._scales, strict=False):
            if 0 < (now := scaler.get_scale()) < before:
                skipped.append(round(math.log(now / before, scaler.get_backoff_factor())))
        return max(skipped)

    @cached_property
    def _scalers(self) -> list[Any]:
        return [scaler for scaler in instances_of(torch.amp.GradScaler) if scaler.is_enabled()]
