"""The walk does not enter libraries, so it goes straight to what the script keeps in them."""

from __future__ import annotations

import logging
import sys
from contextlib import suppress
from typing import Any

from resil.resume._source.modules import own_modules, patched_names
from resil.resume._source.patches import added_builtins
from resil.resume._torch import global_hook_names
from resil.resume._values import links
from resil.resume._values.definitions import module_of
from resil.resume._values.scopes import UNBOUND

_OF_THE_PROCESS = {f"sys.{name}" for name in vars(sys)}  # `sys.stdout` and `sys.path` are no state.


class Libraries:
    """It stands for all of them. Its attributes have full names, as in `torch.nn.Linear.calls`."""

    def read(self) -> dict[str, Any]:
        names = {*filter(_is_state, patched_names()), *global_hook_names(), *added_builtins()}
        found = {name: _value_at(name) for name in sorted(names)} | _own_parts_of_loggers()
        return {name: value for name, value in found.items() if value is not UNBOUND}

    def write(self, full_name: str, value: Any) -> None:
        """UNBOUND deletes it. Code that has yet to import the library will assign it itself."""
        path, _, name = full_name.rpartition(".")
        if (owner := _value_at(path)) is UNBOUND:
            return
        if value is UNBOUND:
            delattr(owner, name)
        else:
            setattr(owner, name, value)


LIBRARIES = Libraries()


def _own_parts_of_loggers() -> dict[str, Any]:
    """A handler or a filter of the script's own may keep count, with no variable that has it."""
    loggers = (logging.root, *logging.root.manager.loggerDict.values())
    found = {}
    for logger in (one for one in loggers if isinstance(one, logging.Logger)):
        parts = (*logger.handlers, *logger.filters)
        for index, part in enumerate(one for one in parts if links.is_own_class(type(one))):
            found[f"the logger {logger.name}.{type(part).__name__} {index}"] = part
    return found


def _is_state(name: str) -> bool:
    parts = name.split(".")
    is_own = any(".".join(parts[:end]) in own_modules for end in range(1, len(parts)))
    return not (is_own or links.is_service_module(name) or name in _OF_THE_PROCESS)


def _value_at(full_name: str) -> Any:
    """It avoids `getattr`, by which many a package imports its parts."""
    if full_name in sys.modules:
        return sys.modules[full_name]
    path, _, name = full_name.rpartition(".")
    if not path or (owner := _value_at(path)) is UNBOUND:
        return UNBOUND
    found = getattr(owner, "__dict__", {}).get(name, UNBOUND)
    if found is UNBOUND and module_of(type(owner)).startswith("torch."):
        # torch keeps its flags in C, and refuses to tell one that was set in two ways.
        with suppress(AttributeError, RuntimeError):
            return getattr(owner, name)
    return found
