"""Bring TorchScript's functions to where they were, before the first step of a resume uses them.

TorchScript optimizes a function and its backward pass after their first calls, and then rounds
otherwise. A scripted module is left alone, since a call may change its buffers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from resil.checkpoint.internal import Generators
from resil.resume._torch import map_tensors

_REHEARSALS = 3  # One call profiles it, the next profiles its backward pass, and one is spare.


def rehearse_first_calls() -> Callable[[], None]:
    """Return a function that ends it."""
    kind: Any = getattr(torch.jit, "ScriptFunction", None)  # It is on its way out of torch.
    if kind is None:
        return lambda: None
    plain, rehearsed = vars(kind)["__call__"], set[str]()

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        run = plain.__get__(function)
        tensors = _tensors_in([args, kwargs])
        form = repr(
            [function.qualified_name, [(t.shape, t.dtype, t.requires_grad) for t in tensors]]
        )
        if form not in rehearsed:
            rehearsed.add(form)
            with Generators({}).preserved():
                for _ in range(_REHEARSALS):
                    _rehearse(run, args, kwargs)
        return run(*args, **kwargs)

    kind.__call__ = call
    return lambda: setattr(kind, "__call__", plain)


def _rehearse(run: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """It works on copies, so nothing of the script's is changed or gets a gradient."""
    leaves: list[torch.Tensor] = []

    def copy_of(tensor: torch.Tensor) -> torch.Tensor:
        leaves.append(tensor.detach().requires_grad_(tensor.requires_grad))
        return leaves[-1].clone()

    args, kwargs = map_tensors(copy_of, (args, kwargs))
    results = [result for result in _tensors_in(run(*args, **kwargs)) if result.requires_grad]
    inputs = [leaf for leaf in leaves if leaf.requires_grad]
    if results and inputs:
        torch.autograd.grad(results, inputs, list(map(torch.ones_like, results)), allow_unused=True)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, value)
    return found
