"""See that a Trainer's resume ends up with the weights that were saved.

The script may leave weights out of a checkpoint, or store them under names that nothing loads. It
may also change them in a hook that a resume calls again.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from resil.checkpoint.internal import add_restored_group, checksum, fill
from resil.core.distributed import has_process_group
from resil.integrations.script_state import Parts, Stored
from resil.resume._report import listed, object_to
from resil.resume._trainers.optimizers import make_room_for_lambdas, optimizers_of, schedulers_of


class TrainerWeights:
    def __init__(self, parts: Parts, *, anyway: bool) -> None:
        self._parts, self._anyway = parts, anyway
        self._first = self._checksums()

    def record(self, stored: Stored, *, with_checksums: bool) -> dict[str, Any]:
        weights = self._weights()
        lacking = {n: _copy_of(w) for n, w in weights.items() if self._is_lacking(n, w, stored)}
        names = {id(weight): name for name, weight in weights.items()}
        groups = [
            [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]
            for optimizer in optimizers_of(self._parts)
        ]
        checksums = self._checksums() if with_checksums else {}
        return {"lacking": lacking, "groups": groups, "checksums": checksums}

    def restore(self, record: dict[str, Any]) -> None:
        """Each rank has the first rank's record, though its own buffers may be others."""
        weights = self._weights()
        for name, values in record["lacking"].items():
            if name in weights and weights[name].shape == values.shape:
                fill(weights[name], values)
        is_first_rank = not (has_process_group() and torch.distributed.get_rank())
        if is_first_rank and (names := self._differing(record["checksums"])):
            object_to(
                f"the Trainer has not loaded {listed(names)} as they were at the save. Have the "
                "script build and load its model as it did then",
                self._anyway,
            )
        for optimizer, groups in zip(optimizers_of(self._parts), record["groups"], strict=False):
            for group in groups[len(optimizer.param_groups) :]:
                if weights.keys() >= set(group):
                    add_restored_group(optimizer, [weights[name] for name in group])
        make_room_for_lambdas(self._parts)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo what a hook does to the weights, the optimizers and the schedulers."""
        optimizers = optimizers_of(self._parts)
        tables = [
            (table, dict(table))
            for one in optimizers
            for table in (one.state, *one.state.values(), *one.param_groups)
            if isinstance(table, dict)
        ]
        values = (value for _, contents in tables for value in contents.values())
        tensors = [*self._weights().values(), *filter(torch.is_tensor, values)]
        copies = list(map(_copy_of, tensors))
        states = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers_of(self._parts)]
        yield
        for table, contents in tables:
            table.update(contents)
        for tensor, first in zip(tensors, copies, strict=True):
            if tensor.shape == first.shape:
                fill(tensor, first)
        for now, saved in zip(optimizers_of(self._parts), optimizers, strict=False):
            if now is not saved:  # The hook has made it, as it made the one that was saved.
                now.load_state_dict(saved.state_dict())
        for scheduler, state in zip(schedulers_of(self._parts), states, strict=False):
            scheduler.load_state_dict(state)

    def _weights(self) -> dict[str, torch.Tensor]:
        model = self._parts.model
        found = {**dict(model.named_parameters()), **persistent_buffers(model)}
        return {name: w for name, w in found.items() if not is_lazy(w) and _is_dense(w)}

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

    def _is_lacking(self, name: str, weight: torch.Tensor, stored: Stored) -> bool:
        """A frozen weight that is left out needs no copy, since the script builds it again."""
        if weight.data_ptr() in stored.addresses:
            return False
        if torch.is_tensor(other := stored.find(name)):
            return not torch.equal(other.cpu(), weight.cpu())
        return _checksum_of(weight) != self._first.get(name)


def persistent_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """`state_dict` would tell, but it is a collective for a model that is sharded."""
    return {
        f"{path}.{name}".removeprefix("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set  # noqa: SLF001 - torch has no public list
    }


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def _form_of(weight: torch.Tensor) -> str:
    return f"{weight.dtype} {weight.device.type} "


def _checksum_of(weight: torch.Tensor) -> str:
    return f"{_form_of(weight)}{checksum([weight])}"
