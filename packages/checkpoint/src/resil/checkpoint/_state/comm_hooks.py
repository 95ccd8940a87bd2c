"""The state of DDP's communication hooks, such as PowerSGD's error feedback. Each rank has its own.

torch gives a hook's state no protocol, so it is saved by its attributes, and filled in place.
"""

from __future__ import annotations

import logging
from concurrent.futures import Future
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from resil.checkpoint._state import generators
from resil.checkpoint._state.data.reachable import slots_of
from resil.checkpoint._state.flaws import Flaws
from resil.checkpoint._state.packing import pack
from resil.core import UsageError

# The script makes these anew, or they are restored with the model.
_LINKS = (dist.ProcessGroup, logging.Logger, ModuleType, torch.Stream, torch.nn.Parameter)
_UNDER_WAY = (Future, torch.Future, torch.Event)


class CommHooks:
    def __init__(self, name: str, wrapper: DistributedDataParallel) -> None:
        self._wrapper = wrapper
        self._rank = dist.get_rank()  # A script may save after it has destroyed its group.
        self.flaws = Flaws(f"the DDP around {name!r}")
        self._restored: list[Any] = []

    @property
    def have_state(self) -> bool:
        return any(state is not None and not _is_a_link(state) for state in self._states())

    @property
    def is_restored(self) -> bool:
        """Whether `finish_restore` will undo what a backward pass does to the hooks."""
        return bool(self._restored)

    def read(self) -> dict[str, Any]:
        states = [self._saved(state, "its state", ()) for state in self._states()]
        flaws = self.flaws.to_save(is_in_mid_pass=False)
        return {
            "rank": self._rank,
            "states": states if self.have_state else [],
            "flaws": flaws,
        }

    def write(self, saved: dict[str, Any] | None, *, same_world: bool) -> None:
        self.flaws.refuse_saved(saved["flaws"] if saved else ())
        self._restored = saved["states"] if saved and self.have_state else []
        if self.have_state and saved is None:
            self.flaws.refuse(
                "has a communication hook whose state an earlier release of resil did not save. "
                "Start anew for an exact run"
            )
        elif saved and same_world and saved["rank"] != self._rank and self.has_tensors:
            self.flaws.refuse(
                "has a communication hook with tensors for each rank, and the framework's "
                "checkpoint has only those of rank 0. Use a hook that keeps no tensors"
            )

    @property
    def has_tensors(self) -> bool:
        """Restored tensors are laid out as the buckets were."""
        return _has_tensors(self._restored)

    def finish_restore(self) -> None:
        restored, self._restored = self._restored, []
        for state, saved in zip(self._states(), restored, strict=False):
            self._filled(state, saved)

    def _states(self) -> list[Any]:
        # torch has no public list of the hooks.
        return [state for _, state in getattr(self._wrapper, "_comm_hooks", ())]

    def _saved(self, value: Any, path: str, above: tuple[int, ...]) -> list[Any]:
        """Return a kind and its contents."""
        if _is_a_link(value) or id(value) in above:
            return ["link", None]
        if isinstance(value, torch.Tensor):
            return ["tensor" if value.is_cpu else "on device", value]
        if generators.is_generator(value):
            return ["generator", generators.state_of(value)]
        above = (*above, id(value))
        if type(value) is list:
            return ["list", [self._saved(item, path, above) for item in value]]
        if isinstance(value, dict):
            return ["dict", {k: self._saved(v, f"{path}[{k!r}]", above) for k, v in value.items()}]
        if attributes := _attributes_of(value):
            pairs = attributes.items()
            return ["object", {k: self._saved(v, f"{path}.{k}", above) for k, v in pairs}]
        try:
            pack(value)
        except UsageError:
            self.flaws.note(
                f"has a communication hook with a {type(value).__name__} in {path}, which cannot "
                "be saved. Keep only tensors, numbers, lists and dicts there"
            )
            return ["link", None]
        return ["value", value]

    def _filled(self, live: Any, saved: list[Any]) -> Any:
        kind, contents = saved
        if kind in ("value", "tensor"):
            return contents
        if kind == "on device":
            return contents.to(self._wrapper.device)
        if kind == "list":
            items = live if isinstance(live, list) else []
            olds = items + [None] * len(contents)
            items[:] = [self._filled(old, new) for old, new in zip(olds, contents, strict=False)]
            return items
        if kind == "dict":
            entries = live if isinstance(live, dict) else {}
            filled = {key: self._filled(entries.get(key), new) for key, new in contents.items()}
            entries.clear()
            entries.update(filled)
            return entries
        if live is None and kind != "link":
            self.flaws.refuse(
                "has a communication hook that makes an object only as it runs, which cannot be "
                "restored. Make it in the state's __init__"
            )
        elif kind == "generator":
            generators.set_state(live, contents)
        elif kind == "object":
            for name, new in contents.items():
                object.__setattr__(live, name, self._filled(getattr(live, name, None), new))
        return live


def _is_a_link(value: object) -> bool:
    is_code = callable(value) and (
        isinstance(value, type | torch.nn.Module) or not _attributes_of(value)
    )
    return is_code or isinstance(value, _LINKS + _UNDER_WAY)


def _attributes_of(value: object) -> dict[str, Any]:
    return {**getattr(value, "__dict__", {}), **dict(slots_of(value))}


def _has_tensors(saved: Any) -> bool:
    if isinstance(saved, list) and saved[:1] != ["generator"]:
        return any(map(_has_tensors, saved))
    if isinstance(saved, dict):
        return any(map(_has_tensors, saved.values()))
    return isinstance(saved, torch.Tensor)
