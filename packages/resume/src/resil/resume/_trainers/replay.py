"""Record the update that follows each of a Trainer's saves, and compare it after a resume."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from resil.core.hooks.steps import after_each_step, before_each_step
from resil.core.ipc.remarks import log_once
from resil.integrations.script_state import Parts
from resil.resume._activity import before_each_backward
from resil.resume._checks.trace import Trace


class TrainerReplay:
    def __init__(self, parts: Parts, rank: int) -> None:
        self._parts, self._rank = parts, rank
        self._opened: Trace | None = None
        self._hooks = ExitStack()
        self._step: int | None = None  # The latest record is of this step.
        self._loss: Any = None

    def close(self) -> None:
        self._hooks.close()
        if self._opened:
            self._opened.close()

    def expect(self, checks_passed: list[str], *, excuse: str | None, anyway: bool) -> None:
        """With an `excuse`, the next step is known to be another than the first time."""
        self._trace.expect(self._parts.step() + 1, self._weights(), checks_passed, anyway=anyway)
        if excuse:
            self._trace.excuse(excuse)
        self.record_the_next_step()

    def record_the_next_step(self) -> None:
        if self._step == (step := self._parts.step() + 1):
            return
        self._step = step
        self._hooks.close()
        self._trace.begin(step, follows_snapshot=True, follows_save=False)
        self._hooks.callback(before_each_backward(self._on_backward))
        self._hooks.callback(before_each_step(self._before_step))
        self._hooks.callback(after_each_step(self._after_step))

    @property
    def _trace(self) -> Trace:
        """A run that never saves leaves no folder."""
        if not self._opened:
            if isinstance(folder := self._parts.folder, Path):
                with suppress(OSError):  # A full disk only means that a resume is not verified.
                    folder.mkdir(parents=True, exist_ok=True)
            self._opened = Trace(folder, self._rank)
        return self._opened

    def _on_backward(self, loss: Any) -> None:
        """The last one before the update counts, as a validation may have made earlier ones."""
        if self._trace.lacks("weights"):
            self._loss = loss.detach() if isinstance(loss, torch.Tensor) else None

    def _before_step(self, optimizer: Any) -> None:
        if self._trace.lacks("rates") and self._trains_the_model(optimizer):
            self._trace.note_rates(optimizer)
            self._announce()

    def _after_step(self, optimizer: Any) -> None:
        if self._trace.lacks("weights") and self._trains_the_model(optimizer):
            self._trace.note_backward({}, self._loss)
            self._trace.note_update(self._weights(), 1)
            self._trace.end_rehearsals()
            self._loss = None
            self._hooks.close()
            self._announce()

    def _trains_the_model(self, optimizer: Any) -> bool:
        trained = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        return not trained.isdisjoint(map(id, self._weights()))

    def _weights(self) -> list[torch.Tensor]:
        return list(self._parts.model.parameters())

    def _announce(self) -> None:
        verdict, self._trace.verdict = self._trace.verdict, None
        if verdict and self._trace.has_differed:
            log_once(verdict)
        elif verdict and self._rank == 0:
            log_once(f"the resume is {verdict}")
