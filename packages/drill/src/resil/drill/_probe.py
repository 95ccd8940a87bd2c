"""Trace each step of a trial's worker, and inject the fault. `--preload` imports this module."""

import atexit
import functools
import gc
import json
import os
import time
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from resil.core.hooks.audit import on_audit_events
from resil.core.hooks.steps import after_each_step, before_each_step, before_each_update
from resil.core.ipc.link import launcher_link
from resil.drill import _digests, _faults, _trace
from resil.drill._digests import digest
from resil.drill._project_copy import unlink_if_linked
from resil.drill._trace import Call, FaultPlan, Start, Track


class Probe:
    """The probe is made in the template, so it learns its rank only at the first step."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers: dict[torch.Tensor | None, int] = {}  # An optimizer's first weight names it.
        self._steps: dict[Track, int] = {}
        self._pid: int | None = None
        self._before_step: tuple[Start, list[float]]
        self._data: int | None = None
        self._batches = 0

    def install(self) -> None:
        before_each_step(self.before_step)
        after_each_step(self.after_step)
        before_each_update(self._before_update)
        register_module_forward_pre_hook(self._on_forward)
        _faults.watch_saves(self._on_save)
        _let_large_files_be_replaced(self._folder.parent)
        make = torch.optim.Optimizer.__init__

        @functools.wraps(make)
        def numbering(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
            make(optimizer, *args, **kwargs)
            self._number(optimizer)
            self._while_starting()

        torch.optim.Optimizer.__init__ = numbering  # type: ignore[method-assign,assignment]

    @cached_property
    def _plan(self) -> FaultPlan:
        return FaultPlan(*json.loads((self._folder / _trace.PLAN).read_text()))

    def _number(self, optimizer: torch.optim.Optimizer) -> int:
        return self._numbers.setdefault(next(iter(_weights(optimizer)), None), len(self._numbers))

    def _track(self, optimizer: torch.optim.Optimizer) -> Track:
        return Track(int(os.environ.get("RANK", 0)), self._number(optimizer))

    def _write(self, track: Track, kind: str, fields: object) -> None:
        with _trace.trace_file(self._folder, track).open("a") as file:
            file.write(json.dumps([kind, fields]) + "\n")

    def _while_starting(self) -> None:
        is_restart = (self._folder / _trace.FIRED).exists()
        is_due = is_restart and self._plan.fault == "notice-during-restart"
        if is_due and _faults.claim(self._folder, "noticed"):
            _faults.inject("preempt", self._folder)

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        track, plan = self._track(optimizer), self._plan
        is_due = (track.rank, self._steps.get(track, 0) + 1) == (plan.rank, plan.step)
        if is_due and plan.fault == "nan" and _faults.claim(self._folder):
            _faults.poison_gradients(_weights(optimizer))

    def _on_forward(self, module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        """The first tensors that go into any module are the step's data."""
        if not torch.compiler.is_compiling() and self._data is None and torch.is_grad_enabled():
            found = digest(inputs)
            self._data = None if found == digest(()) else found

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        weights = _weights(optimizer)
        is_first = self._track(optimizer) not in self._steps
        state, sample = (_state(optimizer), _digests.sample(weights)) if is_first else (0, [])
        rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        self._before_step = Start(0, "exact", digest(weights), state, sample), rates

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        start, rates = self._before_step
        track, plan = self._track(optimizer), self._plan
        if track not in self._steps:
            earlier = _trace.read_attempts(_trace.trace_file(self._folder, track))
            unbroken_file = plan.unbroken and _trace.trace_file(Path(plan.unbroken), track)
            unbroken = _trace.read_attempts(unbroken_file) if unbroken_file else []
            located = _trace.locate(start, earlier, unbroken)
            self._write(track, "start", located)
            if earlier or not plan.fault:
                # Nothing resumes from this worker, so it may skip the slow cleanup at its exit.
                atexit.unregister(gc.unfreeze)
            self._steps[track], self._pid = located.step, os.getpid()
        self._steps[track] = step = self._steps[track] + 1
        self._write(track, "call", self._describe(optimizer, step, start.weights, rates))
        self._data = None
        if step == plan.last_step:
            (self._folder / f"cut-{track.rank}").touch()
            _faults.hang()
        is_due = (track.rank, step) == (plan.rank, plan.step)
        strikes_here = plan.fault not in (None, "kill-during-save", "nan")
        if is_due and strikes_here and _faults.claim(self._folder):
            _faults.inject(str(plan.fault), self._folder)

    def _describe(
        self, optimizer: torch.optim.Optimizer, step: int, weights_before: int, rates: list[float]
    ) -> Call:
        weights, link = _weights(optimizer), launcher_link()
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        batches = self._batches
        self._batches = link.counters.read().batches if link else 0
        floats = (torch.finfo(weight.dtype).eps for weight in weights if weight.is_floating_point())
        return Call(
            step=step,
            at=time.monotonic(),
            weights_before=weights_before,
            weights=digest(weights),
            state=_state(optimizer),
            rates=rates,
            gradients=digest(gradients),
            data=self._data or 0,
            from_loader=self._batches > batches,
            generators=_digests.generators(),
            sample=_digests.sample(weights),
            gradient_sample=_digests.sample(
                [gradient for gradient in gradients if not gradient.is_sparse]
            ),
            epsilon=max(floats, default=0.0),
        )

    def _on_save(self) -> bool:
        if os.getpid() != self._pid:  # Either no step was made yet, or this is a child process.
            return False
        track, step = max(self._steps.items(), key=lambda item: item[1])
        self._write(track, "save", step)
        is_due = self._plan.fault == "kill-during-save" and step >= self._plan.step
        return is_due and _faults.claim(self._folder)


def _let_large_files_be_replaced(drill_folder: Path) -> None:
    """They are links in the copy of the project, and a write through one would be refused."""
    save = torch.save

    @functools.wraps(save)
    def saving(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(f, str | os.PathLike):  # torch opens it in C++, where no audit hook sees it.
            unlink_if_linked(f, drill_folder)
        save(obj, f, *args, **kwargs)

    def before_open(event: str, details: tuple[Any, ...]) -> None:
        if details[2] & os.O_TRUNC and not isinstance(details[0], int):
            unlink_if_linked(os.fsdecode(details[0]), drill_folder)

    torch.save = saving
    on_audit_events(["open"], before_open)


def _weights(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _state(optimizer: torch.optim.Optimizer) -> int:
    return digest([optimizer.state.get(weight) for weight in _weights(optimizer)])


if _folder := os.environ.get(_trace.TRIAL_VARIABLE):
    Probe(Path(_folder)).install()
