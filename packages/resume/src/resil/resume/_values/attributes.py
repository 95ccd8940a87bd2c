"""Read and write what an object holds, past any `__getattr__` or `__setattr__` of its own."""

from __future__ import annotations

import functools
import gc
import types
import warnings
import weakref
from collections import OrderedDict
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from resil.checkpoint.internal import base_of, is_loader
from resil.resume._hints import HINTS
from resil.resume._values import links
from resil.resume._values.definitions import module_of
from resil.resume._values.kinds import CACHE, SEQUENCES, class_of, kind_of, slots_of
from resil.resume._values.libraries import LIBRARIES, Libraries
from resil.resume._values.plain import SCALARS
from resil.resume._values.scopes import UNBOUND

# A module has a dozen dicts of hooks, and nearly all are empty. Those count as absent.
_HOOKS = {name for name in vars(nn.Module()) if "hook" in name and not name.startswith("_is_")}
_HOOKS |= {"_non_persistent_buffers_set"}
_OF_A_FUNCTION = ("__defaults__", "__kwdefaults__")
# These cannot be assigned, and are given when the object is made.
PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinFunctionType: ("__self__", "__name__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}


def attributes_of(value: Any) -> dict[str, Any]:
    """Return all but a library's machinery."""
    kind: Any = type(value)
    if kind in (dict, list, tuple):
        return {}
    if id(value) in HINTS.ignored:
        return {}
    if issubclass(kind, torch.Tensor):
        return _tensor_attributes(value)
    if kind is types.FunctionType:
        return _function_attributes(value)
    if kind is weakref.ref:
        return {"target": value()}
    if kind is ContextVar:
        return {} if (held := value.get(UNBOUND)) is UNBOUND else {"value": held}
    if kind is Libraries:
        return LIBRARIES.read()
    if is_loader(value):
        names = (n for n in links.loader_attributes(value) if not n.startswith("_resil"))
        return {name: getattr(base_of(value), name) for name in sorted(names)}
    if kind_of(value) == "outside":
        names = (name for name in links.state_of_link(value) if hasattr(value, name))
        return {name: getattr(value, name) for name in names}
    if kind.__name__ == "Fabric":
        return {"scaler": getattr(value.strategy.precision, "scaler", None)}
    found = {name: getattr(value, name) for name in PARTS.get(kind, ())} | _stored_in(value)
    if "_concrete_type" in _dict_of(value):
        return found | _scripted_numbers(value)
    if kind is CACHE:
        return found | _cache_of(value)
    if issubclass(kind, np.random.Generator):  # It counts the generators that it has spawned.
        return found | {"seed_seq": value.bit_generator.seed_seq}
    if "<locals>" in kind.__qualname__:  # No module leads to such a class.
        found["__class__"] = kind
    return found


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """The value has been through the owner's `__setattr__` before it was saved."""
    kind = class_of(owner)
    if kind is types.FunctionType and name in (names := owner.__code__.co_freevars):
        owner.__closure__[names.index(name)].cell_contents = value
    elif kind is ContextVar:
        owner.set(value)
    elif owner is LIBRARIES:
        LIBRARIES.write(name, value)
    elif _needs_setattr(owner, name):
        setattr(owner, name, value)
    elif name in slots_of(kind) or (name == "grad" and issubclass(kind, torch.Tensor)):
        object.__setattr__(owner, name, value)
    elif kind is CACHE and name == "cache":
        _cache_of(owner)["cache"].update(value)
    elif is_loader(owner):
        vars(base_of(owner))[name] = value
    elif name not in ("__class__", "seed_seq", *PARTS.get(kind, ())):
        _dict_of(owner)[name] = value


def remove_attribute(owner: Any, name: str) -> None:
    kind = class_of(owner)
    if name not in attributes_of(owner):
        return
    if _is_a_dict_of_hooks(kind, name):
        vars(owner)[name].clear()
    elif name in _OF_A_FUNCTION or (name == "grad" and issubclass(kind, torch.Tensor)):
        setattr(owner, name, None)
    elif owner is LIBRARIES:
        LIBRARIES.write(name, UNBOUND)
    elif isinstance(owner, type):
        delattr(owner, name)
    elif name in slots_of(kind):
        object.__delattr__(owner, name)
    else:
        _dict_of(owner).pop(name, None)


def has_items(value: object) -> bool:
    return issubclass(type(value), (dict, tuple, frozenset, *SEQUENCES)) or is_object_array(value)


def is_object_array(value: Any) -> bool:
    return issubclass(type(value), np.ndarray) and value.dtype.kind == "O"


def items_of(container: Any) -> list[Any]:
    """Of a dict, it returns the values."""
    kind = type(container)
    if issubclass(kind, dict):
        return list(dict_class(container).values(container))
    if issubclass(kind, np.ndarray):
        return list(container.flat)
    base: Any = next(base for base in (tuple, frozenset, *SEQUENCES) if issubclass(kind, base))
    return list(base.__iter__(container))


def keys_of(container: Any) -> list[Any]:
    is_dict = issubclass(type(container), dict)
    return list(dict_class(container).keys(container)) if is_dict else []


def dict_class(mapping: Any) -> Any:
    """An OrderedDict keeps its order apart from that of the dict beneath it."""
    return OrderedDict if issubclass(type(mapping), OrderedDict) else dict


def reduced(value: Any) -> tuple[Any, ...] | None:
    """Return how pickle would make an object, or None if it cannot."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python 3.12 deprecates it for itertools.
            recipe = value.__reduce_ex__(4)
    except Exception:  # Each library has its own way to say no. The caller names the object.
        return None
    return (*recipe, None)[:3] if isinstance(recipe, tuple) else None


def _needs_setattr(owner: Any, name: str) -> bool:
    """Whether the attribute is kept somewhere else than in the owner's `__dict__`."""
    is_scripted = "_concrete_type" in _dict_of(owner) and name in _scripted_numbers(owner)
    is_of_python = isinstance(owner, type) or name in _OF_A_FUNCTION
    return is_scripted or is_of_python or kind_of(owner) == "outside"


def _stored_in(value: Any) -> dict[str, Any]:
    kind = class_of(value)
    found = dict(_dict_of(value))
    for name in slots_of(kind):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    return {
        name: held
        for name, held in found.items()
        if type(name) is str
        and not links.is_machinery(kind, name)
        and not (_is_a_dict_of_hooks(kind, name) and not _has_the_scripts_hooks(held))
    }


def _dict_of(value: Any) -> Any:
    if isinstance(value, type) or module_of(type(value)) == "_thread":
        return vars(value)
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


@functools.lru_cache(maxsize=1 << 16)
def _is_a_dict_of_hooks(kind: Any, name: str) -> bool:
    if issubclass(kind, Optimizer):
        return name.startswith("_optimizer_") and name.endswith("_hooks")
    return name in _HOOKS and issubclass(kind, nn.Module)


def _has_the_scripts_hooks(hooks: Any) -> bool:
    return bool(hooks) and not (isinstance(hooks, dict) and all(map(_is_machinery, hooks.values())))


def _is_machinery(hook: object) -> bool:
    """resil has hooks of its own, and so has FSDP."""
    return links.is_machinery_module(str(getattr(getattr(hook, "func", hook), "__module__", "")))


def _tensor_attributes(tensor: Any) -> dict[str, Any]:
    """torch has no public list of a tensor's hooks."""
    found = dict(vars(tensor))
    if tensor.requires_grad and tensor.is_leaf:
        if tensor.grad is not None:
            found["grad"] = tensor.grad
        for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
            for hook in (hooks or {}).values():
                if not _is_machinery(hook):
                    found[f"{TENSOR_HOOK}{sum(n.startswith(TENSOR_HOOK) for n in found)}"] = hook
    return found


TENSOR_HOOK = "hook "


def _function_attributes(function: Any) -> dict[str, Any]:
    found = {name: value for name in _OF_A_FUNCTION if (value := getattr(function, name))}
    if not links.is_machinery_module(str(function.__globals__.get("__name__"))):
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # The variable has no value yet.
                found[name] = cell.cell_contents
    return {**found, **vars(function)}


def _scripted_numbers(module: Any) -> dict[str, Any]:
    """A TorchScript module keeps its attributes in C."""
    found = {name: getattr(module, name) for name in module._concrete_type.get_attributes()}
    return {name: value for name, value in found.items() if type(value) in SCALARS}


def _cache_of(wrapper: Any) -> dict[str, Any]:
    """Python shows the results of `functools.cache` only to its garbage collector."""
    if wrapper.cache_info().maxsize is not None:
        return {}
    dicts = (held for held in gc.get_referents(wrapper) if type(held) is dict)
    return {"cache": next(held for held in dicts if held is not vars(wrapper))}
