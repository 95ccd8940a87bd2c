"""Take the few values of a step's tensors that its record has room for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from resil.checkpoint.internal import local_part
from resil.core.system.gpu import send_to_host

_MOST_INPUTS, _MOST_RATES, _SAMPLED_VALUES = 12, 16, 8
_SAMPLED_WEIGHTS = 192


class Sample(NamedTuple):
    """Some values of a tensor. Those of a GPU's may still be on their way."""

    shape: list[int]
    values: torch.Tensor


def of_tensor(tensor: torch.Tensor) -> Sample:
    flat = local_part(tensor.detach()).reshape(-1)
    # An odd stride does not keep to one column, or to the corner of each image.
    values = flat[len(flat) // 17 :: len(flat) // _SAMPLED_VALUES | 1][:_SAMPLED_VALUES]
    return Sample(list(tensor.shape), send_to_host(values))


def of_inputs(inputs: Mapping[str, Any]) -> dict[str, Sample]:
    tensors: dict[str, torch.Tensor] = {}
    for name, value in inputs.items():
        _gather(name, value, tensors)
    return {name: of_tensor(tensor) for name, tensor in tensors.items()}


def of_rates(groups: list[dict[str, Any]]) -> list[Any]:
    rates = (group.get("lr") for group in groups[:_MOST_RATES])
    return [of_tensor(rate) if isinstance(rate, torch.Tensor) else _number(rate) for rate in rates]


def of_weights(weights: list[torch.Tensor]) -> Any:
    """Return an array with a few values of each, or of as many as fit. It may be on its way."""
    some = weights[:: len(weights) // _SAMPLED_WEIGHTS + 1]
    count, parts = _SAMPLED_WEIGHTS // max(len(some), 1), []
    with torch.no_grad():
        for weight in some:
            if not is_lazy(weight) and (local := local_part(weight)).is_floating_point():
                flat = local.reshape(-1)
                parts.append(flat[len(flat) // 17 :: len(flat) // count | 1][:count].float())
        if not parts:
            return torch.zeros(0).numpy()
        return send_to_host(torch.cat([part.to(parts[-1].device) for part in parts])).numpy()


def _gather(name: str, value: Any, tensors: dict[str, torch.Tensor], depth: int = 3) -> None:
    if len(tensors) >= _MOST_INPUTS:
        return
    if type(value) is torch.Tensor:
        is_plain = value.layout == torch.strided and not (value.is_complex() or value.is_quantized)
        is_new = all(value is not tensor for tensor in tensors.values())
        if is_plain and is_new and value.ndim and not (value.requires_grad or value.is_meta):
            tensors[name] = value
    elif depth and isinstance(value, tuple | list | Mapping) and len(value) <= _MOST_INPUTS:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            _gather(f"{name}[{key!r}]"[:80], item, tensors, depth - 1)


def _number(rate: Any) -> float | None:
    return None if rate is None else float(rate)
