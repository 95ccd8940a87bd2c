"""With manual optimization, gradients may outlast a step, as when one optimizer steps seldom."""

from __future__ import annotations

from typing import Any

import torch

from resil.checkpoint.internal import checksum

Gradients = dict[str, torch.Tensor]


def gradients_of(module: torch.nn.Module) -> Gradients:
    found = ((name, weight.grad) for name, weight in module.named_parameters())
    return {name: gradient for name, gradient in found if gradient is not None}


def are_the_first_ranks(gradients: Gradients, trainer: Any) -> bool:
    """They mostly are, and a checkpoint then needs them only once. It is collective."""
    ours = checksum(gradients.values(), list(gradients))
    return bool(trainer.strategy.broadcast(ours) == ours)


def set_gradients(module: torch.nn.Module, saved: Gradients) -> None:
    for name, weight in module.named_parameters():
        gradient = saved.get(name)
        weight.grad = None if gradient is None else gradient.to(weight.device, copy=True)
