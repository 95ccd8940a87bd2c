"""What a run changes in its modules that is in no state_dict."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

from torch import nn

from resil.checkpoint._state.buckets import Buckets, wrappers_around
from resil.checkpoint._state.entries import Entry, ModuleEntry
from resil.checkpoint._state.flaws import Flaws
from resil.checkpoint._state.tree import Where
from resil.core.hooks.steps import before_each_update

_DIGITS = bytes.maketrans(b"\0\1", b"01")
_HOOKS = "comm_hooks"


class _Flags:
    """One attribute of each of many objects. It comes back only where the run has changed it,
    so that the script's own settings, such as `eval()` before an evaluation, still hold."""

    def __init__(self, attribute: str, owners: Mapping[str, Any]) -> None:
        self._attribute, self._get = attribute, attrgetter(attribute)
        self._owners = [owners[name] for name in sorted(owners)]
        self._names = zlib.crc32(" ".join(sorted(owners)).encode())
        self._built = self.now()
        self.first: str | None = None  # These are from the run's first update.

    def now(self) -> str:
        return bytes(map(bool, map(self._get, self._owners))).translate(_DIGITS).decode()

    def read(self, now: str) -> dict[str, Any]:
        return {"names": self._names, "built": self._built, "first": self.first, "now": now}

    def write(self, state: dict[str, Any]) -> None:
        if state["names"] != self._names:
            return
        self._built, self.first = state["built"], state["first"]
        flags = zip(self._owners, self._built, self.first or self._built, state["now"], strict=True)
        for owner, built, first, now in flags:
            # A script calls `train()` before its loop, and one that evaluates must not get that.
            is_set_up = self._attribute == "training" and now == "1"
            if now != first or (now != built and not is_set_up):
                setattr(owner, self._attribute, now == "1")


class _Switches:
    def __init__(self, module: nn.Module) -> None:
        entry = ModuleEntry(module)
        # Wrappers come and go between runs, and the innermost module has the name last.
        named = {
            entry.bare(f"{name}.".lstrip(".")): submodule
            for name, submodule in module.named_modules()
        }
        self._modes = _Flags("training", named)
        self._gradients = _Flags("requires_grad", entry.parameters())
        self._modes_at_update = ""

    def note_update(self, follows_modes: bool) -> None:
        modes = self._modes.now()
        self._modes_at_update = modes if follows_modes else ""
        self._modes.first = self._modes.first or modes
        self._gradients.first = self._gradients.first or self._gradients.now()

    def read(self) -> dict[str, Any]:
        modes = self._modes.now()
        if "1" not in modes:
            # After a validation, the `train()` may come only after the save, and so never run.
            modes = self._modes_at_update or modes
        gradients = self._gradients.read(self._gradients.now())
        return {"modes": self._modes.read(modes), "requires_grad": gradients}

    def write(self, state: dict[str, Any]) -> None:
        self._modes.write(state["modes"])
        self._gradients.write(state["requires_grad"])
        self._modes_at_update = state["modes"]["now"]


class ModuleSettings(Entry):
    """Train and eval modes, `requires_grad`, the order of DDP's buckets, and its hooks' state."""

    is_optional = True

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._switches = {name: _Switches(module) for name, module in modules.items()}
        self._buckets: dict[str, Buckets] = {}

    def watch(self, *, follows_modes: bool = True) -> Callable[[], None]:
        """Call this before training. It returns a function that ends the watch.

        Following the modes costs each step a look at every module. There is no need for it if a
        resume runs all the code that follows the point of the save.
        """
        for name, wrapper in wrappers_around(self._modules).items():
            if name not in self._buckets:
                self._buckets[name] = Buckets(name, wrapper)
        undo = ExitStack()

        def note_update(optimizer: object) -> None:
            for switches in self._switches.values():
                switches.note_update(follows_modes)
            if not follows_modes:
                undo.close()

        def find_late_wrappers(optimizer: object) -> None:
            end_search.close()
            for name, wrapper in wrappers_around(self._modules).items():
                late = Buckets(name, wrapper) if name not in self._buckets else None
                if late and late.comm_hooks.have_state:
                    self._buckets[name] = late
                    late.comm_hooks.flaws.note(
                        "has a communication hook with state, and was made too late for that to "
                        "be restored. Make it before the Checkpointer"
                    )

        undo.callback(before_each_update(note_update))
        end_search = undo.enter_context(ExitStack())
        if not self._buckets:
            end_search.callback(before_each_update(find_late_wrappers))
        return undo.close

    def read(self) -> dict[str, Any]:
        return {
            "switches": {name: switches.read() for name, switches in self._switches.items()},
            "gradient_order": {name: buckets.order for name, buckets in self._buckets.items()},
            _HOOKS: {name: buckets.comm_hooks.read() for name, buckets in self._buckets.items()},
        }

    def is_per_rank(self, where: Where) -> bool:
        return self.per_rank or where[1] == _HOOKS

    def write(self, state: Any, same_world: bool) -> None:
        for name in state["switches"].keys() & self._switches.keys():
            self._switches[name].write(state["switches"][name])
        for name in state["gradient_order"].keys() & self._buckets.keys():
            self._buckets[name].restored = state["gradient_order"][name]
        hooks = state.get(_HOOKS, {})
        for name, buckets in self._buckets.items():
            if name in hooks or _HOOKS not in state:
                buckets.comm_hooks.write(hooks.get(name), same_world=same_world)
        for name in hooks.keys() - self._buckets.keys():
            Flaws(f"the DDP around {name.partition('.')[0]!r}").refuse_saved(hooks[name]["flaws"])

    def finish_restore(self) -> None:
        """All ranks call this together, once `write` has succeeded on each."""
        for buckets in self._buckets.values():
            buckets.finish_restore()
