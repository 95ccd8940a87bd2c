"""Give a restarted DDP the buckets that it had. See docs/design/data.md.

DDP regroups its gradients after its first backward pass, by the order in which they came. On
three ranks or more, the grouping decides in which order they are added, and so how they round.
"""

from __future__ import annotations

import gc
from collections.abc import Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import unserializable_hook

from resil.checkpoint._state.data.sampler_state import warn_once
from resil.core.distributed import has_process_group


def wrappers_around(modules: Mapping[str, nn.Module]) -> dict[str, DistributedDataParallel]:
    """Scripts often save the bare model, so the wrappers are looked for among all objects."""
    if not (modules and has_process_group() and dist.get_world_size() > 2):
        return {}
    names = {id(p): f"{n}.{key}" for n, m in modules.items() for key, p in m.named_parameters()}
    wrappers = (
        value for value in gc.get_objects() if issubclass(type(value), DistributedDataParallel)
    )
    found = {names.get(id(next(wrapper.parameters(), None))): wrapper for wrapper in wrappers}
    return {name: found[name] for name in sorted(filter(None, found))}


class Buckets:
    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = wrapper
        self._parameters = [
            parameter for parameter in wrapper.parameters() if parameter.requires_grad
        ]
        self.order: list[int] = []
        self.restored: list[int] = []
        self._hooks = {
            index: parameter.register_post_accumulate_grad_hook(  # type: ignore[no-untyped-call]
                unserializable_hook(partial(self._note, index))  # type: ignore[no-untyped-call]
            )
            for index, parameter in enumerate(self._parameters)
        }

    def regroup(self) -> None:
        """Make one backward pass that has the saved order, and changes nothing."""
        order, self.restored, wrapper = self.restored, [], self._wrapper
        is_whole = sorted(order) == list(range(len(self._parameters)))
        # Such a hook would count the pass as a step. torch has no public list of them.
        states = (state for _, state in getattr(wrapper, "_comm_hooks", ()))
        has_hook = not all(
            state is None or isinstance(state, dist.ProcessGroup) for state in states
        )
        obstacle = "static_graph=True" if wrapper.static_graph else has_hook and "a stateful hook"
        if order and obstacle and dist.get_rank() == 0:
            warn_once(f"DDP with {obstacle} may round differently after this resume")
        if self.order or not is_whole or wrapper.find_unused_parameters or obstacle:
            return
        # autograd works backwards through what the forward pass did.
        parameters = [self._parameters[index] for index in reversed(order)]
        if not all(parameter.requires_grad for parameter in parameters):
            return
        module, shares_buffers = wrapper.module, wrapper.require_forward_param_sync
        wrapper.module, wrapper.require_forward_param_sync = _Touch(parameters), False
        try:
            with torch.enable_grad():
                wrapper.forward(None).backward()  # type: ignore[no-untyped-call]
        finally:
            wrapper.module, wrapper.require_forward_param_sync = module, shares_buffers
        for parameter in parameters:
            parameter.grad = None

    def _note(self, index: int, parameter: torch.Tensor) -> None:
        self.order.append(index)
        self._hooks.pop(index).remove()


class _Touch(nn.Module):
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self._touched = parameters

    def forward(self, nothing: None) -> torch.Tensor:
        return torch.stack([tensor.sum().real.float() for tensor in self._touched]).sum() * 0
