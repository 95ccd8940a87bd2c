"""See that a Trainer's resume ends up with the weights that were saved.

The script may leave weights out of a checkpoint, or store them under names that nothing loads. It
may also change them in a hook that a resume calls again.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from resil.checkpoint.internal import checksum
from resil.core import all_gather_item
from resil.integrations.script_state import IsStored, Parts
from resil.resume._report import listed, refuse_change
from resil.resume._values.kinds import is_scheduler


class TrainerWeights:
    def __init__(self, parts: Parts, *, anyway: bool) -> None:
        self._parts, self._anyway = parts, anyway
        self._first = self._checksums()

    def record(self, is_stored: IsStored, *, with_checksums: bool) -> dict[str, Any]:
        """A frozen weight that is left out needs no copy, since the script builds it again."""
        lacking = {
            name: weight.detach().to("cpu", copy=True)
            for name, weight in self._weights().items()
            if not is_stored(name, weight) and _checksum_of(weight) != self._first.get(name)
        }
        return {"lacking": lacking, "checksums": self._checksums() if with_checksums else {}}

    def restore(self, record: dict[str, Any], load_again: Callable[[], None]) -> None:
        """All ranks call this with the first rank's record. Their buffers may be others."""
        self._fill(record["lacking"])
        is_first_rank = not torch.distributed.is_initialized() or not torch.distributed.get_rank()
        checksums = record["checksums"] if is_first_rank else {}
        if all_gather_item(len(self._differing(checksums)), torch.int32)[0]:
            load_again()  # A hook at the start of training may have overwritten them.
            self._fill(record["lacking"])
            if names := self._differing(checksums):
                problem = f"the Trainer has not loaded {listed(names)} as they were at the save"
                refuse_change(problem, anyway=self._anyway)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo what a hook does to the weights, the optimizers' settings and the schedulers."""
        weights = {name: w.detach().to("cpu", copy=True) for name, w in self._weights().items()}
        optimizers = self._optimizers()
        tables = [(t, dict(t)) for one in optimizers for t in (one.state, *one.param_groups)]
        states = [copy.deepcopy(scheduler.state_dict()) for scheduler in self._schedulers()]
        yield
        self._fill(weights)
        for table, contents in tables:
            table.update(contents)
        for now, saved in zip(self._optimizers(), optimizers, strict=False):
            if now is not saved:  # The hook has made it, as it made the one that was saved.
                now.load_state_dict(saved.state_dict())
        for scheduler, state in zip(self._schedulers(), states, strict=False):
            scheduler.load_state_dict(state)

    def _optimizers(self) -> list[Any]:
        return [part for part in self._parts.saved_by_the_trainer() if isinstance(part, Optimizer)]

    def _schedulers(self) -> list[Any]:
        parts: Iterable[Any] = self._parts.saved_by_the_trainer()
        return [part for part in parts if is_scheduler(part.__class__)]

    def _weights(self) -> dict[str, torch.Tensor]:
        model = self._parts.model
        found = {**dict(model.named_parameters()), **persistent_buffers(model)}
        return {name: w for name, w in found.items() if not (is_lazy(w) or w.is_meta)}

    def _checksums(self) -> dict[str, str]:
        return {name: _checksum_of(weight) for name, weight in self._weights().items()}

    def _differing(self, checksums: dict[str, str]) -> list[str]:
        """A sum says nothing about a weight that has another type or lies on another device now."""
        weights = self._weights()
        comparable = (
            name
            for name, then in checksums.items()
            if name in weights and then.startswith(_form_of(weights[name]))
        )
        return [name for name in comparable if _checksum_of(weights[name]) != checksums[name]]

    def _fill(self, values: dict[str, torch.Tensor]) -> None:
        for name, weight in self._weights().items():
            if name in values and values[name].shape == weight.shape:
                weight.data.copy_(values[name])


def persistent_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """`state_dict` would tell, but it is a collective for a model that is sharded."""
    return {
        f"{path}.{name}".removeprefix("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set  # noqa: SLF001 - torch has no public list
    }


def _form_of(weight: torch.Tensor) -> str:
    return f"{weight.dtype} {weight.device.type} "


def _checksum_of(weight: torch.Tensor) -> str:
    return f"{_form_of(weight)}{checksum([weight])}"
