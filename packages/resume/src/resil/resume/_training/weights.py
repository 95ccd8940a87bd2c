"""Choose the modules and optimizers that the Checkpointer holds. All else is saved as a change."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from resil.checkpoint.internal import (
    State,
    UnsavableError,
    checksum,
    fill,
    has_torchs_layout,
    local_part,
)
from resil.resume._report import MisfitError
from resil.resume._training.gradients import Gradients, parameters_of
from resil.resume._values import memory, paths
from resil.resume._values.baseline import Baseline, other_roots
from resil.resume._values.kinds import has_own_state_dict, is_trainable
from resil.resume._values.nodes import is_same
from resil.resume._values.plain import SCALARS
from resil.resume._values.records import Record
from resil.resume._values.scopes import UNBOUND, Scope
from resil.resume._values.walk import Elsewhere

_LOOSE = ".parameter "  # An optimizer's parameter that is in no module is named after its place.


class Weights:
    def __init__(self, objects: Mapping[str, Any], other_optimizers: Mapping[str, Any]) -> None:
        """The Checkpointer cannot store the `other_optimizers`, so they are saved as changes."""
        self.objects = dict(objects)
        self._held_optimizers = {n: v for n, v in objects.items() if isinstance(v, Optimizer)}
        self.optimizers = {**self._held_optimizers, **other_optimizers}
        self._modules = {n: value for n, value in objects.items() if isinstance(value, nn.Module)}
        self._in_modules = [p for module in self._modules.values() for p in module.parameters()]
        loose = [value for value in objects.values() if isinstance(value, torch.Tensor)]
        self.parameters = [*self._in_modules, *loose]
        self.module_ids = {id(m) for module in self._modules.values() for m in module.modules()}
        self.gradients = Gradients(self.parameters, self.optimizers)
        self.structure = self._structure_now()
        self._stored: list[torch.Tensor] = []
        self.note_contents()

    @classmethod
    def find(cls, scopes: list[Scope], baseline: Baseline) -> Weights:
        reached = paths.objects_from(_roots(scopes, baseline))
        found = {path: value for path, value in reached if is_trainable(value)}
        optimizers = {n: value for n, value in found.items() if isinstance(value, Optimizer)}
        trained = {id(p) for optimizer in optimizers.values() for p in parameters_of(optimizer)}

        def changes(parameter: torch.Tensor) -> bool:
            if id(parameter) in trained or not (node := baseline.node_of(parameter)):
                return id(parameter) in trained
            return node.has_changed or memory.sign_of(parameter) != node.sign

        modules = {n: value for n, value in found.items() if isinstance(value, nn.Module)}
        inner = {id(m) for module in modules.values() for m in module.modules() if m is not module}
        outer = {name: module for name, module in modules.items() if id(module) not in inner}
        objects, held = dict[str, Any](), set[int]()
        for name, module in outer.items():
            is_new = (id(p) not in held and changes(p) for p in module.parameters())
            if any(is_new) and _can_be_stored(module):
                objects[name] = module
                held.update(map(id, module.parameters()))
        for name, optimizer in optimizers.items():
            for index, parameter in enumerate(parameters_of(optimizer)):
                if id(parameter) not in held:
                    objects[f"{name}{_LOOSE}{index}"] = parameter
                    held.add(id(parameter))
        others = {name: one for name, one in optimizers.items() if not _can_be_stored(one)}
        return cls(objects | {n: one for n, one in optimizers.items() if n not in others}, others)

    @classmethod
    def named(
        cls, held: Iterable[str], optimizers: Iterable[str], scopes: list[Scope], baseline: Baseline
    ) -> Weights:
        roots = _roots(scopes, baseline)
        found = {name: _object_at(name, roots) for name in (*held, *optimizers)}
        if missing := [name for name, value in found.items() if value is UNBOUND]:
            raise MisfitError(f"it had {missing[0]}, which is gone")
        objects = {name: found.pop(name) for name in held}
        return cls(objects, found)

    def are_current(self, scopes: list[Scope], baseline: Baseline) -> bool:
        """A loop may replace its model or its optimizer, or give them other parts."""
        roots, objects = _roots(scopes, baseline), self.objects | self.optimizers
        if any(_object_at(name, roots) is not value for name, value in objects.items()):
            return False
        odd = (one for one in self._held_optimizers.values() if not _has_only_tensors(one))
        return self.structure == self._structure_now() and all(map(_can_be_stored, odd))

    def has(self, optimizer: object) -> bool:
        """One optimizer may step another, which shares its groups."""
        groups = getattr(optimizer, "param_groups", None)
        return any(ours.param_groups is groups for ours in self.optimizers.values())

    def is_same_as(self, other: Weights | None) -> bool:
        return other is not None and self.structure == other.structure

    def note_contents(self) -> None:
        """Call this when the modules may have other tensors. All ranks call it together."""
        states = (module.state_dict(keep_vars=True) for module in self._modules.values())
        found = (value for state in states for value in state.values())
        tensors = (*found, *self.objects.values())
        self._stored = [value for value in tensors if isinstance(value, torch.Tensor)]
        addresses = set(map(memory.address_of, self._stored)) - {0}
        self._held = Elsewhere(weights=set(map(id, self._stored)), addresses=addresses)

    def held(self) -> Elsewhere:
        """Return all that a restore of these objects fills."""
        states = (getattr(one, "state", None) for one in self._held_optimizers.values())
        groups = {id(group) for one in self._held_optimizers.values() for group in one.param_groups}
        return replace(self._held, states={id(s) for s in states if s is not None}, groups=groups)

    def sizes(self) -> dict[str, int]:
        return {name: sum(map(_size_of, _tensors_of(v))) for name, v in self.objects.items()}

    def digests(self) -> dict[str, int]:
        """They differ between ranks if each rank trains a model of its own."""

        def digest(value: Any) -> int:
            tensors = value.parameters() if isinstance(value, nn.Module) else _tensors_of(value)
            plain = (tensor for tensor in tensors if not hasattr(tensor, "device_mesh"))
            return checksum(plain)

        return {name: digest(value) for name, value in self.objects.items()}

    def trained(self) -> str:
        return "".join("1" if parameter.requires_grad else "0" for parameter in self._in_modules)

    def set_trained(self, flags: str) -> None:
        for parameter, flag in zip(self._in_modules, flags, strict=False):
            parameter.requires_grad_(flag == "1")

    def copy(self) -> Record:
        """Return the modules' tensors, but for the frozen parts of a model that is trained."""
        optimized = {id(p) for one in self.optimizers.values() for p in parameters_of(one)}
        copies = {}
        for name, module in self._modules.items():
            is_trained = any(id(parameter) in optimized for parameter in module.parameters())
            copies[name] = [
                None
                if id(tensor) not in self._held.weights
                or (is_trained and isinstance(tensor, nn.Parameter) and not tensor.requires_grad)
                else memory.local_values(tensor)
                for tensor in _tensors_of(module)
            ]
        return Record.of(copies).copied({})

    def load_copy(self, copy: Record) -> None:
        """What the code between the loops is about to give another shape is left alone."""
        for name, saved in copy.read().items():
            live = _tensors_of(self._modules[name]) if name in self._modules else []
            for tensor, values in zip(live, saved, strict=False):
                with torch.no_grad():
                    if values is not None and local_part(tensor).shape == values.shape:
                        fill(local_part(tensor), values)

    def _structure_now(self) -> list[object]:
        modules = self._modules.values()
        parameters = [(name, id(p)) for module in modules for name, p in module.named_parameters()]
        objects = self.objects.items(), self.optimizers.items()
        return [parameters, *({name: id(value) for name, value in found} for found in objects)]


def _size_of(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _tensors_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, nn.Module):
        return [*value.parameters(), *value.buffers()]
    if isinstance(value, Optimizer):
        states = (state for state in value.state.values() if isinstance(state, dict))
        return [item for state in states for item in state.values() if torch.is_tensor(item)]
    return [value]


def _has_only_tensors(optimizer: Optimizer) -> bool:
    states = (
        state.values() if isinstance(state, dict) else [state] for state in optimizer.state.values()
    )
    values = (value for state in states for value in state if type(value) not in SCALARS)
    return all(
        isinstance(value, torch.Tensor) and value.layout == torch.strided for value in values
    )


def _can_be_stored(value: Any) -> bool:
    is_an_optimizer = isinstance(value, Optimizer)
    if is_an_optimizer and (has_own_state_dict(value) or not has_torchs_layout(value)):
        return False
    try:
        State({"it": value}, ()).capture()
    except UnsavableError:
        return False
    return True


def _roots(scopes: list[Scope], baseline: Baseline) -> dict[str, Any]:
    """A variable counts if a resume will have it: it is saved, or it is from before the loop."""
    roots = {}
    for scope in scopes:
        live = scope.live_variables()
        for name, value in scope.variables().items():
            if name in live or is_same(value, baseline.variables.get(scope.path_of(name), UNBOUND)):
                roots[scope.path_of(name)] = value
    return roots | other_roots(scopes)


def _object_at(name: str, roots: Mapping[str, Any]) -> Any:
    path, is_loose, index = name.partition(_LOOSE)
    found = paths.find(path, roots, paths.children_of)
    if not is_trainable(found):
        return UNBOUND
    if not is_loose:
        return found
    return next(iter(parameters_of(found)[int(index) :]), UNBOUND)
