"""The gradients that the weights have at a safe point. Most loops clear them before any use."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from resil.core.hooks.graphs import current_capture, has_training_graphs
from resil.core.hooks.steps import before_each_step
from resil.resume._torch import version_of

_FREE_BYTES = 1 << 24  # So many add next to nothing to a snapshot, and are saved unasked.
_UNUSED = 0  # This stands for a gradient whose values nothing will read. It still is not None.


class Gradients:
    def __init__(self, parameters: list[torch.Tensor], optimizers: Mapping[str, Any]) -> None:
        self._parameters, self._optimizers = parameters, optimizers
        self._carried: set[str] = set()
        self._findings: dict[str, torch.Tensor] = {}  # Reading a probe's finding waits for a GPU.
        self._signs: dict[str, object] = {}
        self._probes = ExitStack()

    @property
    def carried(self) -> set[str]:
        """These optimizers' gradients outlast a step."""
        self._carried.update(name for name, has_values in self._findings.items() if has_values)
        self._findings.clear()
        return self._carried

    def state(self, *, is_at_the_end: bool) -> list[Any]:
        """Nothing has shown what the code after the loop does with them."""
        gradients = [parameter.grad for parameter in self._parameters]
        size = sum(grad.numel() * grad.element_size() for grad in gradients if grad is not None)
        cleared = (one for name, one in self._optimizers.items() if name not in self.carried)
        unused = {id(parameter) for one in cleared for parameter in parameters_of(one)}
        if size <= _FREE_BYTES or is_at_the_end:
            unused = {
                id(p) for p in self._parameters if id(p) in unused and hasattr(p, "device_mesh")
            }
        pairs = zip(self._parameters, gradients, strict=True)
        return [_storable(grad, is_unused=id(parameter) in unused) for parameter, grad in pairs]

    def restore(self, carried: Mapping[str, Any], state: list[Any] | None) -> None:
        """Version 1 has no `state`, and has the gradients in `carried`."""
        self._carried |= carried.keys()
        pairs = list(zip(self._parameters, state or (), strict=False))
        for name, gradients in carried.items():
            pairs += zip(parameters_of(self._optimizers[name]), gradients, strict=False)
        for parameter, saved in pairs:
            parameter.grad = _restored(saved, parameter)

    def note_accumulation(self, stepped: list[Any]) -> None:
        """An optimizer that has got gradients and has not stepped may use them later."""
        for name, optimizer in self._optimizers.items():
            gradients = (parameter.grad for parameter in reversed(parameters_of(optimizer)))
            last = next(
                (grad for grad in gradients if type(grad) is torch.Tensor and not grad.is_sparse),
                None,
            )
            sign = None if last is None else (last.data_ptr(), version_of(last))
            has_stepped = any(other.param_groups is optimizer.param_groups for other in stepped)
            if sign and sign != self._signs.get(name, sign) and not has_stepped:
                self._carried.add(name)
            self._signs[name] = sign

    def probe(self) -> None:
        """See whether the next backward pass adds to gradients that are there now."""
        self.end_probes()
        for name, optimizer in self._optimizers.items():
            with_gradient = [p for p in parameters_of(optimizer) if p.grad is not None]
            if with_gradient and name not in self._carried:
                self._probe(name, with_gradient[-1])

    def end_probes(self) -> None:
        self._probes.close()

    def _probe(self, name: str, parameter: Any) -> None:
        has_come = False

        def before_accumulation(_: object) -> None:
            nonlocal has_come
            if not (has_come or current_capture()):
                has_come = True
                self._look_at(name, parameter.grad)

        def before_step(optimizer: Any) -> None:
            if optimizer.param_groups is self._optimizers[name].param_groups:
                before_accumulation(None)

        if parameter.requires_grad and not hasattr(parameter, "device_mesh"):
            hook = unserializable_hook(before_accumulation)  # type: ignore[no-untyped-call]
            self._probes.callback(parameter.register_hook(hook).remove)
            self._probes.callback(before_each_step(before_step))

    def _look_at(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None and gradient.is_sparse:
            self._carried.add(name)
        elif gradient is not None:
            self._findings[name] = gradient.any() | self._findings.get(name, False)


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _storable(grad: Any, *, is_unused: bool) -> Any:
    if grad is None:
        return None
    if grad.is_sparse:
        grad = grad.coalesce()
        return [grad.indices(), grad.values()]
    return _UNUSED if is_unused else grad


def _restored(saved: Any, parameter: torch.Tensor) -> torch.Tensor | None:
    if isinstance(saved, list):
        indices, values = saved
        sparse = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=True)
        return sparse.to(parameter.device, copy=True)
    if saved is None:
        return None
    dtype = saved.dtype if isinstance(saved, torch.Tensor) else parameter.dtype
    # A graph writes to the very tensor that is there. Otherwise the loop may have replaced that.
    gradient = parameter.grad if has_training_graphs() else None
    if gradient is None or gradient.dtype != dtype:
        gradient = torch.empty_like(parameter, dtype=dtype)
    return gradient.copy_(saved) if isinstance(saved, torch.Tensor) else gradient.zero_()
