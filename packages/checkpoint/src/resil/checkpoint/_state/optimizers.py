"""Read and restore an optimizer, with the parameter groups that it has gained during the run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import torch

from resil.checkpoint._state.entries import Entry, MisfitError, ModuleEntry, require_same_names
from resil.checkpoint._state.tree import Where, fill
from resil.core.hooks.graphs import follow_graphs, has_graphs

_KEPT = "resil.kept"  # These settings were changed in place, and are restored so.

follow_graphs()  # A script may capture one before it makes its Checkpointer.


class OptimizerEntry(Entry):
    """If its module is in the state, parameters go by name and may change order.

    torch's own helpers do the same, but they step an optimizer that has no state yet.
    """

    def __init__(self, optimizer: Any, modules: Mapping[str, ModuleEntry]) -> None:
        while type(optimizer).__name__ in ("AcceleratedOptimizer", "LightningOptimizer"):
            optimizer = optimizer.optimizer  # These only pass the calls on.
        self._optimizer = optimizer
        self._modules = modules
        self._names: dict[int, tuple[str, str]] = {}
        self._look_up_names()
        self._restoring: dict[str, torch.Tensor] = {}
        self._restored = WeakValueDictionary[int, torch.Tensor]()
        self._first_settings = self._tensor_settings()

    def parameters(self) -> list[torch.Tensor]:
        return [tensor for group in self._optimizer.param_groups for tensor in group["params"]]

    def read(self) -> dict[str, Any]:
        state, labels = self._optimizer.state_dict(), list(self._labelled())
        groups = [
            {**group, "params": [labels[index] for index in group["params"]]}
            for group in state["param_groups"]
        ]
        now = self._tensor_settings()
        kept = [place for place, first in self._first_settings.items() if now.get(place) is first]
        return {
            **state,
            "state": {labels[index]: value for index, value in state["state"].items()},
            "param_groups": groups,
            **({_KEPT: kept} if kept else {}),
        }

    def can_fill(self, where: Where, live: torch.Tensor) -> bool:
        """A graph holds the state's addresses, and a second load should need no more room. Other
        state may still be a tensor of the script's, which the optimizer has since replaced."""
        is_capturable = any(group.get("capturable") for group in self._optimizer.param_groups)
        return where[1] == "state" and (is_capturable or has_graphs() or id(live) in self._restored)

    def is_weight(self, where: Where, tensor: torch.Tensor) -> bool:
        return where[1] == "state"

    def trained(self) -> list[torch.Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    def model_for(self, where: Where) -> torch.Tensor | None:
        self._restoring = self._restoring or self._by_any_label()
        return self._restoring.get(str(where[2])) if len(where) > 3 else None

    def check(self, state: Any) -> None:
        self._restoring, known = {}, self._by_any_label()
        stored, current = state["param_groups"], self._optimizer.param_groups
        if len(stored) < len(current):
            raise MisfitError(f"it had {len(stored)} parameter groups, and has {len(current)} now")
        ours = {id(parameter): label for label, parameter in self._labelled().items()}
        for there, here in zip(stored, current, strict=False):
            if any((key in here) != (key in there) for key in ("betas", "momentum")):
                raise MisfitError("what was saved is another kind of optimizer")
            saved = (ours.get(id(known.get(label)), label) for label in there["params"])
            require_same_names((ours[id(parameter)] for parameter in here["params"]), saved)
        for there in stored[len(current) :]:
            if any(label not in known or id(known[label]) in ours for label in there["params"]):
                raise MisfitError(
                    f"it had {len(stored)} parameter groups, and has {len(current)} now; an added "
                    "group comes back only if its parameters belong to a module in state"
                )

    def write(self, state: Any, same_world: bool) -> None:
        known, groups = self._by_any_label(), state["param_groups"]
        for group in groups[len(self._optimizer.param_groups) :]:
            add_restored_group(self._optimizer, [known[label] for label in group["params"]])
        labelled = self._labelled()
        ours = {id(parameter): label for label, parameter in labelled.items()}
        values = {ours[id(known[label])]: saved for label, saved in state["state"].items()}
        pairs = zip(groups, self._optimizer.param_groups, strict=True)
        groups = [
            {**there, "params": [ours[id(p)] for p in here["params"]]} for there, here in pairs
        ]
        kept = state.pop(_KEPT, ())
        load_exactly(self._optimizer, {**state, "state": values, "param_groups": groups})
        for index, key in self._first_settings.keys() & kept:
            group = self._optimizer.param_groups[index]
            group[key] = fill(self._first_settings[index, key], group[key])
        loaded = (one for one in values.values() if isinstance(one, dict))
        tensors = (value for one in loaded for value in one.values() if torch.is_tensor(value))
        self._restored.update((id(tensor), tensor) for tensor in tensors)

    def _tensor_settings(self) -> dict[tuple[int, str], torch.Tensor]:
        """A rate may be a tensor, which the script or a graph holds, and which groups may share."""
        groups = enumerate(self._optimizer.param_groups)
        return {(i, k): v for i, group in groups for k, v in group.items() if torch.is_tensor(v)}

    def _look_up_names(self) -> None:
        self._parameters = {
            (owner, name): parameter
            for owner, module in self._modules.items()
            for name, parameter in module.parameters().items()
        }
        self._names = {
            id(parameter): names for names, parameter in reversed(self._parameters.items())
        }

    def _labelled(self) -> dict[str, torch.Tensor]:
        parameters = self.trained()
        names = [
            self._names.get(id(parameter), ("", str(i))) for i, parameter in enumerate(parameters)
        ]
        labelled = {name: parameter for (_, name), parameter in zip(names, parameters, strict=True)}
        if len(labelled) < len(parameters):  # Two modules use the same name.
            return {
                ":".join(name): parameter for name, parameter in zip(names, parameters, strict=True)
            }
        return labelled

    def _by_any_label(self) -> dict[str, torch.Tensor]:
        """Where a name is in several modules, as in an average's, ours are meant before others."""
        self._look_up_names()
        trained = self.trained()
        owners = {
            self._names[id(parameter)][0] for parameter in trained if id(parameter) in self._names
        }
        known: dict[str, torch.Tensor] = {}
        for owner, name in sorted(self._parameters, key=lambda names: names[0] in owners):
            known[name] = known[f"{owner}:{name}"] = self._parameters[owner, name]
        # Version 1 went by index if names were not unique.
        for index, parameter in enumerate(trained):
            known.setdefault(str(index), parameter)
            _, name = self._names.get(id(parameter), ("", str(index)))
            known[f":{index}"] = known[name] = parameter
        return known


def has_torchs_layout(optimizer: Any) -> bool:
    """A wrapper may lay its `state_dict` out in its own way. That of a sharded one may raise."""
    is_torchs = type(optimizer).state_dict is torch.optim.Optimizer.state_dict
    if is_torchs or hasattr(optimizer, "consolidate_state_dict"):
        return True
    return bool(optimizer.state_dict().keys() >= {"state", "param_groups"})


def load_exactly(optimizer: Any, saved: dict[str, Any]) -> None:
    live = optimizer.param_groups
    optimizer.load_state_dict(saved)
    # torch makes new groups, and the script or an optimizer around this one may hold the old.
    for old, new in zip(live, optimizer.param_groups, strict=True):
        if old is not new:
            old.clear()
            old.update(new)
    optimizer.param_groups[:] = live
    if "param_groups" in vars(optimizer):  # On a wrapper, it would hide the real ones.
        optimizer.param_groups = live
    # torch casts all state to its parameter's type, which would round float32 master weights.
    for there, here in zip(saved["param_groups"], live, strict=True):
        for label, parameter in zip(there["params"], here["params"], strict=True):
            for key, stored in saved["state"].get(label, {}).items():
                loaded = optimizer.state.get(parameter, {}).get(key)
                is_cast = isinstance(loaded, torch.Tensor) and loaded.dtype != stored.dtype
                if is_cast and key != "step":
                    optimizer.state[parameter][key] = stored.to(loaded.device)


def add_restored_group(optimizer: Any, parameters: list[torch.Tensor]) -> None:
    """The code that added it runs again if it is at the top of the epoch that is resumed."""
    add, restored = optimizer.add_param_group, set(map(id, parameters))
    add({"params": parameters})

    def add_unless_restored(group: dict[str, Any]) -> None:
        given = group["params"]
        given = [given] if isinstance(given, torch.Tensor) else list(given)
        if {id(item[1] if isinstance(item, tuple) else item) for item in given} != restored:
            group["params"] = given
            add(group)

    optimizer.add_param_group = add_unless_restored
