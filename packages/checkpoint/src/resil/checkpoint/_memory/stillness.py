"""Tell whether the weights and the optimizers' tensors have changed since the end of a step."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from resil.checkpoint._state.entries import ModuleEntry
from resil.checkpoint._state.optimizers import OptimizerEntry
from resil.checkpoint._state.state import State
from resil.checkpoint._state.tree import local_part, sample_of
from resil.core.system.gpu import mark_stream

_PROBES, _PROBED_VALUES = 3, 8
_SUMMED_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Stillness:
    """Version counters show most changes, but not one through `.data`. So a few parameters are
    probed at each step, which shows a swap for a validation, and all of them now and then."""

    def __init__(self, state: State) -> None:
        self._entries = state.entries.values()
        self._weights: list[torch.Tensor] = []
        self._probed: list[torch.Tensor] = []
        self._versions: list[Any] = []
        self._probes: list[Any] = []
        self._samples: str | None = None
        self._step_done: Any = None
        self._reviews = 0
        self._sees_updates = self._is_unreliable = False

    @property
    def device(self) -> torch.device | None:
        return self._step_done and self._step_done.device  # type: ignore[no-any-return]

    def review(self) -> None:
        """Look the parameters up anew, and have the next update check all of them."""
        self._weights, self._reviews = self._parameters(), self._reviews + 1
        trained = [each for each in self._weights if each.requires_grad and not is_lazy(each)]
        self._probed = trained[:: -max(len(trained) // _PROBES, 1)][:_PROBES]
        self._samples = self._sample()
        self.mark()

    def mark(self) -> None:
        self._versions, self._probes = self._read_versions(), list(map(_probe, self._probed))
        self._step_done = mark_stream()

    def forget(self) -> None:
        self._samples = None

    def before_update(self) -> None:
        if self._samples is not None and self._read_versions() == self._versions:
            self._is_unreliable |= self._samples != self._sample()
        self._samples, self._sees_updates = None, True

    def holds(self) -> bool:
        # A GPU runs behind, and may not have reached the step that the versions belong to.
        has_arrived = self._step_done is None or self._step_done.query()
        if not (has_arrived and self._sees_updates) or self._is_unreliable:
            return False
        are_same = list(map(id, self._parameters())) == list(map(id, self._weights))
        probes = zip(map(_probe, self._probed), self._probes, strict=True)
        look_same = all(a == b if isinstance(a, bytes) else a.equal(b) for a, b in probes)
        return are_same and look_same and self._read_versions() == self._versions

    def _parameters(self) -> list[torch.Tensor]:
        modules = (each for each in self._entries if isinstance(each, ModuleEntry))
        return [parameter for module in modules for parameter in module.parameters().values()]

    def _read_versions(self) -> list[Any]:
        states = (each.tensors() for each in self._entries if isinstance(each, OptimizerEntry))
        return [versions(self._weights), *map(versions, states)]

    def _sample(self) -> str:
        """Reading every value costs much, so only reviews 1, 2, 4, 8 and so on do that."""
        look = _sum_of if self._reviews.bit_count() == 1 else _peek
        return repr([look(each) or sample_of(each) for each in self._weights])


def versions(tensors: list[torch.Tensor]) -> list[int]:
    """The counter is private, but torch has no other sign of a change in place."""
    return [each._version for each in tensors]


def _sum_of(weight: torch.Tensor) -> float | None:
    """Add up this rank's values, if they are plain numbers."""
    if is_lazy(weight) or weight.is_meta:
        return None
    local = local_part(weight.detach())
    is_plain = type(local) is torch.Tensor and local.dtype in _SUMMED_TYPES and not local.is_sparse
    # Half precision would lose a row in the total, and casting all of it would take a copy.
    return local.sum(-1).sum(dtype=torch.float32).item() if is_plain else None


def _peek(weight: torch.Tensor) -> bytes | None:
    """Read a few values from the middle by their address, if the tensor is in host memory."""
    if type(weight) is not torch.nn.Parameter or not (weight.is_cpu and weight.is_contiguous()):
        return None
    count, size = weight.numel(), weight.itemsize
    wanted = min(count - count // 2, _PROBED_VALUES)
    return ctypes.string_at(weight.data_ptr() + count // 2 * size, wanted * size)


def _probe(weight: torch.Tensor) -> Any:
    """Copy a few values from the middle, without making the step wait for a GPU."""
    if (values := _peek(weight)) is not None:
        return values
    local = local_part(weight.detach())
    row = local[tuple(size // 2 for size in local.shape[:-1])] if local.numel() else local
    return row.reshape(-1)[:_PROBED_VALUES].clone()
