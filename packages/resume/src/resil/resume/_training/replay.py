"""Watch the step that follows a snapshot or a save, for the trace to record or to compare."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from typing import Any

import torch

from resil.core.hooks.steps import after_each_step, before_each_step
from resil.core.ipc.remarks import log_once
from resil.resume._checks.trace import Trace
from resil.resume._source.loops import RUNNING
from resil.resume._training.loop_stack import LoopStack
from resil.resume._training.weights import Weights
from resil.resume._values.feeds import TrackedLoader
from resil.resume._values.tensors import LostGraph


class StepWatch:
    def __init__(self, trace: Trace, stack: LoopStack, *, is_first_rank: bool) -> None:
        self._trace, self._stack, self._is_first_rank = trace, stack, is_first_rank
        self.resuming = ""  # This line waits for the verdict on the replayed step.
        LostGraph.is_checked = trace.checks_a_lost_gradient
        self._earlier = weakref.WeakValueDictionary[int, Any]()
        self._step_hook = ExitStack()
        self._weights: list[torch.Tensor] = []
        self._steps = self._steps_of_an_update = 0

    def close(self) -> None:
        TrackedLoader.latest_batches = None
        self._step_hook.close()

    def begin(
        self,
        step: int,
        weights: Weights,
        optimizer_count: int,
        *,
        follows_snapshot: bool,
        follows_save: bool,
    ) -> None:
        """So many optimizers have made the last step."""
        self._trace.begin(step, follows_snapshot=follows_snapshot, follows_save=follows_save)
        self.close()
        if follows_snapshot or follows_save:
            self._step_hook.callback(before_each_step(self._before_step))
            self._step_hook.callback(after_each_step(self._after_step))
            expected = self._trace.expected_steps
            self._steps, self._steps_of_an_update = (
                0,
                optimizer_count if expected is None else expected,
            )
            self._weights, TrackedLoader.latest_batches = weights.parameters, []
            self._trace.note_state(weights.parameters, weights.optimizers.values())
            # A dead tensor is left over from the last step, and is not there after a resume.
            self._earlier = weakref.WeakValueDictionary[int, Any]()
            for scope in self._stack.scopes():
                live = scope.live_variables()
                dead = (value for name, value in scope.variables().items() if name not in live)
                self._earlier.update((id(v), v) for v in dead if type(v) is torch.Tensor)
        self._announce()

    def on_backward(self, loss: Any) -> None:
        if self._trace.lacks("loss") and self._stack.levels:
            batches = enumerate(TrackedLoader.latest_batches or ())
            inputs = {"the batch" + " of another loader" * i: batch for i, batch in batches}
            for scope in self._stack.scopes()[::-1]:
                found = scope.variables().items()
                fresh = ((n, v) for n, v in found if type(v) is torch.Tensor and n != "_")
                inputs |= {scope.path_of(n): v for n, v in fresh if self._is_input(v)}
            TrackedLoader.latest_batches = None
            self._trace.note_backward(inputs, loss)
            self._announce()

    def at_the_end_of_the_step(self, optimizers: list[Any]) -> None:
        if self._trace.lacks("weights"):
            self._trace.note_update(self._weights, 0)
        if self._trace.lacks("next_rates"):
            self._trace.note_end(self._weights, optimizers)
        self._announce()

    def say_resuming(self, verdict: str) -> None:
        if self.resuming and (self._is_first_rank or self._trace.has_differed):
            log_once(f"{self.resuming}; {verdict}")
        self.resuming = ""

    def _before_step(self, optimizer: Any) -> None:
        if self._trace.lacks("rates") and RUNNING.is_here():
            self._trace.note_rates(optimizer)
            self._announce()

    def _after_step(self, optimizer: Any) -> None:
        """The sooner the update is on record, the fewer faults must go back for lack of it."""
        if self._trace.lacks("weights") and RUNNING.is_here():
            self._steps += 1
            if self._steps == self._steps_of_an_update:
                self._trace.note_update(self._weights, self._steps)
                self._announce()

    def _is_input(self, tensor: torch.Tensor) -> bool:
        return not self._stack.baseline.node_of(tensor) and id(tensor) not in self._earlier

    def _announce(self) -> None:
        if self._trace.verdict:
            self.say_resuming(self._trace.verdict)
