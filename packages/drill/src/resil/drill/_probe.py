"""`--preload` brings this into a trial's workers. It traces each step, and places the fault."""

import json
import os
import time
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from resil.core._link import launcher_link
from resil.core._steps import is_filling_empty_state
from resil.drill import _digests, _faults, _trace
from resil.drill._digests import digest
from resil.drill._trace import Call, Plan, Start


class Probe:
    """It is made in the template, so it learns of its worker only at the first step."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._first_optimizer: int | None = None
        self._step = self._turn = 0
        self._innermost = False
        self._rates: list[float] = []
        self._data: int | None = None
        self._batches = 0

    def install(self) -> None:
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)
        register_module_forward_pre_hook(self._on_forward)
        _faults.watch_saves(self._on_save)

    @cached_property
    def _plan(self) -> Plan:
        return Plan(*json.loads((self._folder / _trace.PLAN).read_text()))

    @cached_property
    def _rank(self) -> int:
        return int(os.environ.get("RANK", 0))

    def _write(self, kind: str, fields: object) -> None:
        with _trace.trace_file(self._folder, self._rank).open("a") as file:
            file.write(json.dumps([kind, fields]) + "\n")

    def _on_forward(self, module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        """The first tensors that go into any module are the step's data."""
        if not torch.compiler.is_compiling() and self._data is None and torch.is_grad_enabled():
            found = digest(inputs)
            self._data = None if found == digest(()) else found

    def _before(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or is_filling_empty_state():
            return
        self._innermost = True  # one optimizer may wrap another
        self._rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        if self._first_optimizer is None:
            weights = _weights(optimizer)
            self._start = Start(
                os.getpid(),
                0,
                "exact",
                digest(weights),
                _state(optimizer),
                _digests.sample(weights),
            )

    def _after(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or not self._innermost:
            return
        self._innermost = False
        if self._first_optimizer is None:
            earlier = _trace.read_lives(_trace.trace_file(self._folder, self._rank))
            self._write("start", start := _trace.locate(self._start, earlier))
            self._first_optimizer, self._step = id(optimizer), start.step
        is_new_step = id(optimizer) == self._first_optimizer
        self._step, self._turn = (
            (self._step + 1, 0) if is_new_step else (self._step, self._turn + 1)
        )
        self._write("call", self._describe(optimizer))
        self._data = None
        plan = self._plan
        if self._step == plan.last_step:
            (self._folder / f"cut-{self._rank}").touch()
            _faults.hang()
        is_due = (self._rank, self._step) == (plan.rank, plan.step)
        if is_due and plan.fault not in (None, "kill-during-save") and _faults.claim(self._folder):
            _faults.strike(str(plan.fault), self._folder)

    def _describe(self, optimizer: torch.optim.Optimizer) -> Call:
        weights, link = _weights(optimizer), launcher_link()
        batches, self._batches = self._batches, link.pulse.read().batches if link else 0
        floats = (torch.finfo(each.dtype).eps for each in weights if each.is_floating_point())
        return Call(
            pid=os.getpid(),
            step=self._step,
            turn=self._turn,
            at=time.monotonic(),
            weights=digest(weights),
            state=_state(optimizer),
            rates=self._rates,
            gradients=digest([each.grad for each in weights]),
            data=self._data or 0,
            from_loader=self._batches > batches,
            generators=_digests.generators(),
            sample=_digests.sample(weights),
            epsilon=max(floats, default=0.0),
        )

    def _on_save(self) -> bool:
        if self._first_optimizer is None or os.getpid() != self._start.pid:
            return False
        self._write("save", self._step)
        is_due = self._plan.fault == "kill-during-save" and self._step >= self._plan.step
        return is_due and _faults.claim(self._folder)


def _weights(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _state(optimizer: torch.optim.Optimizer) -> int:
    return digest([optimizer.state.get(each) for each in _weights(optimizer)])


if _folder := os.environ.get(_trace.TRIAL_VARIABLE):
    Probe(Path(_folder)).install()
