"""A Trainer loads only the `state_dict` of its optimizers and schedulers. They may keep more.

An optimizer may count its steps in an attribute, or hold another one. A scheduler has functions.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch.optim import Optimizer

from resil.checkpoint.internal import has_torchs_layout, load_exactly
from resil.integrations.script_state import Parts
from resil.resume._values.kinds import has_own_state_dict, is_scheduler
from resil.resume._values.links import is_link_class
from resil.resume._values.walk import Elsewhere


class TrainerOptimizers:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._optimizers, self._schedulers = optimizers_of(parts), schedulers_of(parts)
        self._walked = list(filter(_is_distrusted, self._optimizers)) if parts.is_whole else []
        self._loaded = [one for one in self._optimizers if one not in self._walked]
        self._held_back: list[tuple[Any, Any]] = []

    def roots(self) -> dict[str, Any]:
        optimizers = {f"the optimizer {i}": one for i, one in enumerate(self._optimizers)}
        return optimizers | {f"the schedule {i}": one for i, one in enumerate(self._schedulers)}

    def mark_what_is_loaded(self, elsewhere: Elsewhere) -> None:
        """One that a hook has made in training is made again by that hook, and loaded whole."""
        elsewhere.states |= set(map(id, self._parts.saved_by_the_trainer()))
        elsewhere.states -= set(map(id, self.roots().values()))
        for optimizer in self._loaded:
            elsewhere.states |= {id(optimizer.param_groups), id(getattr(optimizer, "state", ()))}
            elsewhere.groups |= set(map(id, optimizer.param_groups))
        for scheduler in _with_inner_ones(self._schedulers):
            names = scheduler.state_dict().keys() - {"lr_lambdas", "_scale_fn_custom"}
            elsewhere.attributes[id(scheduler)] = names

    def watch_loads(self) -> None:
        """The script's state has all of a distrusted optimizer, and its own load may even fail."""
        for optimizer in self._walked:
            vars(optimizer)["load_state_dict"] = partial(self._hold_back, optimizer)
        for optimizer in self._loaded if self._parts.is_whole else ():
            vars(optimizer)["load_state_dict"] = partial(_load_in_place, optimizer)

    def release_loads(self, *, are_needed: bool) -> None:
        """They are if the save is of another run, or of a release that walked no optimizer."""
        for optimizer in self._optimizers:
            vars(optimizer).pop("load_state_dict", None)
        loads, self._held_back = self._held_back, []
        for optimizer, saved in loads if are_needed else ():
            optimizer.load_state_dict(saved)

    def _hold_back(self, optimizer: Any, saved: Any) -> None:
        self._held_back.append((optimizer, saved))

    def unsaved(self) -> Iterator[str]:
        kinds = set(map(type, self._optimizers))
        for one in optimizers_of(self._parts):
            if type(one) not in kinds:
                name = type(one).__name__
                yield f"the optimizer ({name}, which has replaced one of another class)"
            elif one not in self._optimizers:
                for name in sorted(vars(one).keys() - {"defaults", "state", "param_groups"}):
                    if not (name.startswith("_") or callable(vars(one)[name])):
                        yield f"the optimizer's {name} (as a new optimizer is made in training)"


def optimizers_of(parts: Parts) -> list[Any]:
    """That of accelerate only wraps one."""
    found = (part for part in parts.saved_by_the_trainer() if hasattr(part, "param_groups"))
    return [one for one in found if not is_link_class(type(one))]


def schedulers_of(parts: Parts) -> list[Any]:
    saved: Iterable[Any] = parts.saved_by_the_trainer()
    found = (part for part in saved if is_scheduler(part.__class__))
    return list({id(one): one for one in found if not is_link_class(type(one))}.values())


def make_room_for_lambdas(parts: Parts) -> None:
    """A `LambdaLR` fails to load unless it has one for each group. The right ones come later."""
    for scheduler in _with_inner_ones(schedulers_of(parts)):
        if isinstance(lambdas := getattr(scheduler, "lr_lambdas", None), list):
            missing = len(scheduler.optimizer.param_groups) - len(lambdas)
            lambdas += [lambda _: 1.0] * missing


def _load_in_place(optimizer: Any, saved: dict[str, Any]) -> None:
    """The script may hold its groups or its state, and a load makes new ones."""
    del optimizer.load_state_dict
    state = optimizer.state
    load_exactly(optimizer, saved)
    if state is not optimizer.state:
        state.clear()
        state.update(optimizer.state)
        optimizer.state = state


def _is_distrusted(optimizer: Any) -> bool:
    """A wrapper's `state_dict` often has only its own part of the state, or only the other."""
    values = vars(optimizer).values()
    held = [*values, *(item for value in values if type(value) in (list, tuple) for item in value)]
    is_a_wrapper = any(isinstance(value, Optimizer) for value in held)
    return is_a_wrapper or has_own_state_dict(optimizer) or not has_torchs_layout(optimizer)


def _with_inner_ones(schedulers: Iterable[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from _with_inner_ones(getattr(scheduler, "_schedulers", ()))
