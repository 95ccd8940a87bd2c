"""Make tensors and arrays from what `encoding` wrote, or fill those that the script has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from resil.checkpoint.internal import checksum, fill, local_part
from resil.core.system.gpu import own_device
from resil.resume._report import LOST_GRADIENT, MisfitError, refuse
from resil.resume._values import constants, memory
from resil.resume._values.memory import RestoredMemory


def made_tensor(
    contents: Any, stored: RestoredMemory, decode: Callable[[Any], Any]
) -> torch.Tensor:
    """Return its values, in a tensor that has no part in autograd yet."""
    match contents:
        case ["view", number, dtype, shape, stride, _]:
            return stored.tensor(number, dtype_named(dtype), shape, stride)
        case ["sparse", saved, _]:
            layout, shape, *parts = decode(saved)
            if layout == torch.sparse_coo:
                indices, values, is_coalesced = parts
                return torch.sparse_coo_tensor(
                    indices, values, shape, is_coalesced=is_coalesced, check_invariants=True
                )
            compressed, plain, values = parts
            return torch.sparse_compressed_tensor(
                compressed, plain, values, shape, layout=layout, check_invariants=True
            )
    values, device, _ = contents
    tensor: torch.Tensor = values.to(own_device(device), copy=True)
    return tensor


def new_tensor(kind: Any, values: torch.Tensor, role: str, present: Any, is_shared: bool) -> Any:
    """An optimizer, a graph or a running iterator may hold the tensor that is `present`."""
    if present is not None and _fits(present, values) and not is_shared:
        is_equal = checksum([present]) == checksum([values]) and present.is_cpu
        if role == "leaf" and present.is_leaf and present.requires_grad:
            return present if is_equal else _filled(present, values)
        if is_equal and present.requires_grad == (role != "plain"):
            return present
    if present is not None and hasattr(present, "device_mesh"):
        return _filled(present, values)
    if issubclass(kind, nn.Parameter) and present is not None and memory.is_strided(present):
        present.data = values
        return present.requires_grad_(role == "leaf")
    if issubclass(kind, nn.Parameter):
        return torch.Tensor._make_subclass(kind, values, role == "leaf")  # noqa: SLF001 - this is how Parameter makes one
    tensor = values if kind is torch.Tensor else values.as_subclass(kind)
    tensor.requires_grad_(role != "plain")
    with torch.enable_grad():
        return LostGraph.apply(tensor) if role == "result" else tensor  # type: ignore[no-untyped-call]


def fill_tensor(tensor: Any, values: torch.Tensor, role: str, *, has_moved: bool) -> None:
    """One that `has_moved` was given other memory, as by `tensor.data = other`."""
    if is_lazy(tensor):
        tensor.materialize(values.shape, dtype=values.dtype)
    if hasattr(tensor, "device_mesh") or not (has_moved or tensor.shape != values.shape):
        _filled(tensor, values)
    elif tensor.layout not in (torch.strided, torch.sparse_coo):  # `data` leaves these as they are.
        with torch.no_grad():
            tensor.resize_as_sparse_(values).copy_(values)
    else:
        tensor.data = values if has_moved else values.to(tensor.device, copy=True)
    if tensor.is_leaf and not tensor.is_inference():
        tensor.requires_grad_(role == "leaf")


def give_form(tensor: Any, form: tuple[Any, ...]) -> None:
    """Prepare a weight for its values, which the Checkpointer has."""
    dtype, shape, requires_grad, device = dtype_named(form[0]), *form[1:]
    if is_lazy(tensor):
        tensor.materialize(shape, dtype=dtype)
    if (tensor.dtype, tensor.device.type) != (dtype, device):
        tensor.grad = None
        tensor.data = tensor.data.to(own_device(device), dtype)
    if tensor.shape != shape:
        tensor.grad = None
        tensor.data = tensor.data.new_zeros(shape)
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad)


def fill_chunks(value: Any, chunks: dict[int, torch.Tensor]) -> None:
    live = memory.chunks_of(value)
    for index, chunk in chunks.items():
        live[index].copy_(chunk)


def made_array(contents: Any, stored: RestoredMemory) -> Any:
    if isinstance(contents, np.ndarray):  # Version 1 had no views.
        return contents.copy()
    _, number, dtype, shape, strides = contents
    return stored.array(number, constants.MAKERS["dtype"](dtype), shape, strides)


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise MisfitError(f"this torch has no {name}")
    return dtype


def _fits(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    if not (memory.is_strided(tensor) and memory.is_strided(values)):
        return False
    ours, theirs = ((t.dtype, t.shape, t.stride(), t.device) for t in (tensor, values))
    return ours == theirs or (ours[:2] == theirs[:2] and ours[3] == theirs[3] and 0 in ours[2])


def _filled(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        fill(local_part(tensor), local_part(values))
    return tensor


class LostGraph(torch.autograd.Function):
    """A restored result has no graph, so a gradient through it would go missing in silence."""

    # It says whether something else will show if that matters. SAC's temperature is such a result.
    is_checked: Callable[[], bool] = bool

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> None:
        if not LostGraph.is_checked():
            refuse(LOST_GRADIENT)
