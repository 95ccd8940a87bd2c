"""Give a restarted DDP the buckets that it had. See docs/design/data.md.

DDP regroups its gradients after its first backward pass, by the order in which they came. On
three ranks or more, the grouping decides in which order they are added, and so how they round.
A communication hook also keeps its state by bucket.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import unserializable_hook

from resil.checkpoint._state.comm_hooks import CommHooks
from resil.checkpoint._state.data.instances import instances_of
from resil.core.distributed import has_process_group
from resil.core.ipc.remarks import log_once


def wrappers_around(modules: Mapping[str, nn.Module]) -> dict[str, DistributedDataParallel]:
    """Scripts often save the bare model, so the wrappers are looked for among all objects."""
    if not (modules and has_process_group()):
        return {}
    names = {id(p): f"{n}.{key}" for n, m in modules.items() for key, p in m.named_parameters()}
    wrappers = instances_of(DistributedDataParallel)
    found = {names.get(id(next(wrapper.parameters(), None))): wrapper for wrapper in wrappers}
    return {name: found[name] for name in sorted(filter(None, found))}


class Buckets:
    def __init__(self, name: str, wrapper: DistributedDataParallel) -> None:
        self._wrapper = wrapper
        self.comm_hooks = CommHooks(name.partition(".")[0], wrapper)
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

    def finish_restore(self) -> None:
        self._regroup()
        self.comm_hooks.finish_restore()  # The hooks have counted that backward pass as a step.

    def _regroup(self) -> None:
        """Make one backward pass that has the saved order, and changes nothing."""
        order, self.restored, wrapper = self.restored, [], self._wrapper
        is_whole = sorted(order) == list(range(len(self._parameters)))
        hooks = self.comm_hooks
        if order and wrapper.static_graph and hooks.has_tensors:
            hooks.flaws.refuse(
                "has static_graph=True, so its buckets cannot be laid out as the tensors of its "
                "communication hook are. Leave static_graph out"
            )
        if (not has_process_group() or dist.get_world_size() <= 2) and not hooks.have_state:
            return
        if order and wrapper.static_graph and dist.get_rank() == 0:
            log_once("DDP with static_graph=True may round differently after this resume")
        if self.order or not is_whole or wrapper.find_unused_parameters or wrapper.static_graph:
            return
        if hooks.have_state and not hooks.is_restored:  # The user has added this hook.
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
