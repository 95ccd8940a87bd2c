"""Choose the modules and optimizers that the Checkpointer holds. All else is saved as a change."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import unserializable_hook

from resil.checkpoint.internal import as_bytes, as_tensor, checksum, fill, pack, unpack
from resil.resume._report import MisfitError
from resil.resume._torch import version_of
from resil.resume._values.baseline import Baseline, is_same, other_roots, walk
from resil.resume._values.kinds import is_trainable
from resil.resume._values.scopes import Scope

_MOST_BYTES_TWICE = 100_000_000
_LOOSE = ".parameter "  # An optimizer's parameter that is in no module is named after its place.


class Weights:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.objects = dict(objects)
        self.optimizers = {n: value for n, value in objects.items() if isinstance(value, Optimizer)}
        self.carry_gradients: set[str] = set()  # These optimizers' gradients outlast a step.
        self._modules = {n: value for n, value in objects.items() if isinstance(value, nn.Module)}
        self._parameters = [p for module in self._modules.values() for p in module.parameters()]
        self.module_ids = {id(m) for module in self._modules.values() for m in module.modules()}
        self._gradient_signs: dict[str, object] = {}
        self._probes = ExitStack()

    @classmethod
    def find(cls, scopes: list[Scope], baseline: Baseline) -> Weights:
        found = _trainables(scopes, baseline)
        unique = {id(value): name for name, value in reversed(found.items())}
        found = {name: value for name, value in found.items() if unique[id(value)] == name}
        optimizers = {n: value for n, value in found.items() if isinstance(value, Optimizer)}
        trained = {id(p) for optimizer in optimizers.values() for p in parameters_of(optimizer)}

        def changes(parameter: torch.Tensor) -> bool:
            if node := baseline.by_id.get(id(parameter)):
                node.review()
            return id(parameter) in trained or bool(node and node.has_changed)

        modules = {n: value for n, value in found.items() if isinstance(value, nn.Module)}
        inner = {id(m) for module in modules.values() for m in module.modules() if m is not module}
        outer = {name: module for name, module in modules.items() if id(module) not in inner}
        objects, held = dict[str, Any](), set[int]()
        for name, module in outer.items():
            if any(
                id(parameter) not in held and changes(parameter)
                for parameter in module.parameters()
            ):
                objects[name] = module
                held.update(map(id, module.parameters()))
        for name, optimizer in optimizers.items():
            for index, parameter in enumerate(parameters_of(optimizer)):
                if id(parameter) not in held:
                    objects[f"{name}{_LOOSE}{index}"] = parameter
                    held.add(id(parameter))
        return cls(objects | optimizers)

    @classmethod
    def named(cls, names: Iterable[str], scopes: list[Scope], baseline: Baseline) -> Weights:
        found = _trainables(scopes, baseline)
        for name, optimizer in list(found.items()):
            if isinstance(optimizer, Optimizer):
                found |= {f"{name}{_LOOSE}{i}": p for i, p in enumerate(parameters_of(optimizer))}
        if missing := [name for name in names if name not in found]:
            raise MisfitError(f"it had {missing[0]}, which is gone")
        return cls({name: found[name] for name in names})

    def has(self, optimizer: object) -> bool:
        """One optimizer may step another, which shares its groups."""
        groups = getattr(optimizer, "param_groups", None)
        return any(ours.param_groups is groups for ours in self.optimizers.values())

    def is_same_as(self, other: Weights | None) -> bool:
        ids = (
            {name: id(v) for name, v in weights.objects.items()}
            for weights in (self, other or self)
        )
        return other is not None and next(ids) == next(ids)

    def contents(self) -> list[object]:
        """Return all that a restore of these objects fills."""
        found: list[object] = list(self.objects.values())
        for held in self.objects.values():
            if isinstance(held, nn.Module):
                found += [*held.parameters(), *(vars(m).get("_parameters") for m in held.modules())]
                found += held.state_dict(keep_vars=True).values()
            elif isinstance(held, Optimizer):
                groups = held.param_groups
                found += [groups, *groups, *(value for g in groups for value in g.values())]
        return found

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
        return "".join("1" if parameter.requires_grad else "0" for parameter in self._parameters)

    def set_trained(self, flags: str) -> None:
        for parameter, flag in zip(self._parameters, flags, strict=False):
            parameter.requires_grad_(flag == "1")

    def copy(self) -> torch.Tensor | None:
        """Return the modules' tensors, or None if they are too large to add to each snapshot."""
        tensors = {name: _tensors_of(module) for name, module in self._modules.items()}
        every = [tensor for found in tensors.values() for tensor in found]
        is_sharded = any(hasattr(tensor, "device_mesh") for tensor in every)
        if is_sharded or sum(map(_size_of, every)) > _MOST_BYTES_TWICE:
            return None
        return as_tensor(pack(tensors))

    def load_copy(self, copy: torch.Tensor) -> None:
        for name, saved in unpack(as_bytes(copy)).items():
            for live, tensor in zip(_tensors_of(self._modules[name]), saved, strict=True):
                fill(live, tensor)

    def note_accumulation(self, stepped: list[Any]) -> None:
        """An optimizer that has got gradients and has not stepped may use them later."""
        if len(self.optimizers) < 2:
            return
        for name, optimizer in self.optimizers.items():
            gradients = (parameter.grad for parameter in reversed(parameters_of(optimizer)))
            last = next((grad for grad in gradients if type(grad) is torch.Tensor), None)
            sign = None if last is None else (last.data_ptr(), version_of(last))
            has_stepped = any(other.param_groups is optimizer.param_groups for other in stepped)
            if sign and sign != self._gradient_signs.get(name, sign) and not has_stepped:
                self.carry_gradients.add(name)
            self._gradient_signs[name] = sign

    def probe_gradients(self) -> None:
        """See whether the next backward pass adds to gradients that are there now."""
        self.end_probes()
        for name, optimizer in self.optimizers.items():
            with_gradient = [p for p in parameters_of(optimizer) if p.grad is not None]
            if with_gradient:
                self._probe(name, with_gradient[-1])

    def end_probes(self) -> None:
        self._probes.close()

    def gradients(self) -> dict[str, list[torch.Tensor | None]]:
        carried = ((name, self.optimizers[name]) for name in sorted(self.carry_gradients))
        return {name: [parameter.grad for parameter in parameters_of(o)] for name, o in carried}

    def set_gradients(self, saved: Mapping[str, list[torch.Tensor | None]]) -> None:
        self.carry_gradients |= saved.keys()
        for name, gradients in saved.items():
            parameters = parameters_of(self.optimizers[name])
            for parameter, grad in zip(parameters, gradients, strict=False):
                parameter.grad = None if grad is None else grad.to(parameter.device, copy=True)

    def _probe(self, name: str, parameter: Any) -> None:
        has_come = False

        def before_accumulation(_: object) -> None:
            nonlocal has_come
            if not has_come and parameter.grad is not None and parameter.grad.any():
                self.carry_gradients.add(name)
            has_come = True

        def before_step(*_: object) -> None:
            before_accumulation(None)

        if parameter.requires_grad and not hasattr(parameter, "device_mesh"):
            hook = unserializable_hook(before_accumulation)  # type: ignore[no-untyped-call]
            self._probes.callback(parameter.register_hook(hook).remove)
            self._probes.callback(self.optimizers[name].register_step_pre_hook(before_step).remove)


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _size_of(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _tensors_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, nn.Module):
        return [*value.parameters(), *value.buffers()]
    if isinstance(value, Optimizer):
        states = (state for state in value.state.values() if isinstance(state, dict))
        return [item for state in states for item in state.values() if torch.is_tensor(item)]
    return [value]


def _trainables(scopes: list[Scope], baseline: Baseline) -> dict[str, Any]:
    """A variable counts if a resume will have it: it is saved, or it is from before the loop."""
    roots = {}
    for scope in scopes:
        live = scope.live_variables()
        for name, value in scope.variables().items():
            if name in live or is_same(value, baseline.variables.get(scope.path_of(name))):
                roots[scope.path_of(name)] = value
    found = {path: value for path, value in roots.items() if is_trainable(value)}
    reached = walk([*roots.items(), *other_roots(scopes).items()], {})
    return found | {node.path: node.value for node in reached if is_trainable(node.value)}
