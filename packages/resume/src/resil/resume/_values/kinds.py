"""Say what kind of thing a value is, and which other values it holds."""

from __future__ import annotations

import argparse
import array
import datetime
import decimal
import enum
import fractions
import functools
import io
import itertools
import pathlib
import struct
import sys
import types
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from resil.checkpoint.internal import base_of, is_generator, is_loader
from resil.resume._hints import HINTS
from resil.resume._source.modules import own_modules
from resil.resume._values.tables import is_table

Kind = Literal[
    "scalar",
    "constant",  # It cannot change, and is saved by its name or by how to make it.
    "outside",  # It is a link to the outside world, which a resume does not take back.
    "tuple",
    "tensor",
    "array",
    "random",
    "loader",
    "iterator",
    "stateful",  # It has state_dict and load_state_dict.
    "table",
    "object",  # All of it is in its attributes and its items.
    "opaque",
]

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
PLAIN = (np.generic, torch.dtype, torch.device, pathlib.PurePath)
REDUCIBLE = (range, slice, complex, decimal.Decimal, fractions.Fraction, datetime.date)
REDUCIBLE += (datetime.time, datetime.timedelta, datetime.timezone)  # type: ignore[assignment]
SEQUENCES = (list, set, deque, bytearray, array.array)

_CONSTANTS = (*PLAIN, *REDUCIBLE, enum.Enum, types.BuiltinFunctionType, np.ufunc)
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)
_OUTSIDE_TEXT = """
    abc accelerate aim argparse asyncio boto3 botocore clearml comet_ml concurrent configparser
    contextlib contextvars csv dataclasses datasets deepspeed fsspec functools future gzip h5py
    huggingface_hub hydra imageio importlib inspect jinja2 json lightning lightning_fabric lmdb
    logging loguru matplotlib mlflow multiprocessing neptune numpy omegaconf operator os PIL psutil
    pyarrow pytorch_lightning queue re regex requests resil rich select sentencepiece signal socket
    spacy sqlite3 sre string subprocess tempfile tensorboard tensorboardX thread threading tiktoken
    tokenizers torch tqdm transformers types typing urllib3 visdom wandb warnings weakref yaml
"""
_OUTSIDE = frozenset(_OUTSIDE_TEXT.split())
_PLAIN_ITERATORS = ("builtins", "itertools", "resil", "torch", "torchdata")
# These wrap a model, and keep nothing but caches and connections beside it.
_WRAPPERS = ("torch.nn.parallel", "torch._dynamo", "torch.jit", "torch.fx", "torch.distributed")
_WRAPPERS += ("lightning.fabric", "lightning_fabric")  # type: ignore[assignment]
_MODULE_CONTENTS = ("_modules", "_parameters", "_buffers")
_MODULE_MACHINERY = frozenset(vars(nn.Module())) - {"training", *_MODULE_CONTENTS}
_MODULE_MACHINERY |= {"_compiled_call_impl", "_trainer", "_fabric", "_fabric_optimizers"}


def kind_of(value: object) -> Kind:
    if type(value) in SCALARS:
        return "scalar"
    if id(value) in HINTS.ignored:
        return "outside"
    if (kind := _kinds.get(type(value))) is None:
        kind = _kinds[type(value)] = _kind_of_class(value)
    if kind == "tensor":
        return kind if _is_dense(value) else "opaque"
    if kind == "array":
        return kind if value.dtype.kind in "biufc" else "opaque"  # type: ignore[attr-defined]
    if kind == "constant":
        return "object" if _is_own_definition(value) else kind
    if isinstance(value, io.IOBase):
        return "opaque" if not value.closed and not value.writable() else "outside"
    is_tracked = HINTS.tracked and any(value is tracked for tracked in HINTS.tracked.values())
    return "stateful" if is_tracked and _has_state(value) and not is_trainable(value) else kind


def is_trainable(value: object) -> bool:
    """Whether it is a module or an optimizer. Those of accelerate and Fabric only wrap one."""
    if issubclass(type(value), Optimizer):
        return "param_groups" in vars(value)
    return issubclass(type(value), nn.Module)


def is_config(value: object) -> bool:
    """Hydra's configs are trees of these."""
    return any(kind.__module__ == "omegaconf.base" for kind in type(value).__mro__)


def hooks_of(value: Any) -> list[Any]:
    """Return the script's hooks on a module or a tensor. torch has no public list of them."""
    names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
    found = (
        vars(value).get if isinstance(value, nn.Module) else {names[2]: value._backward_hooks}.get
    )
    hooks = (hook for name in names for hook in (found(name) or {}).values())
    return [hook for hook in hooks if not str(getattr(hook, "__module__", "")).startswith("resil.")]


def is_own_class(kind: type) -> bool:
    return kind.__module__ in own_modules


def attributes_of(value: Any) -> dict[str, Any]:
    """Return those that may be state, or may lead to some."""
    kind: Any = type(value)
    if issubclass(kind, nn.Module):
        return _module_attributes(value)
    if issubclass(kind, Optimizer):
        hidden = ("state", "step", "add_param_group")
        return {k: v for k, v in vars(value).items() if k not in hidden and "_optimizer_" not in k}
    if kind is types.FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        filled = {name: cell.cell_contents for name, cell in cells if _is_filled(cell)}
        return {**filled, **vars(value)}
    if kind is types.MethodType:
        return {"__self__": value.__self__}
    if kind is functools.partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if kind is types.ModuleType or issubclass(kind, type):
        return {k: v for k, v in vars(value).items() if not k.startswith(("__", "_abc"))}
    if kind.__module__.startswith("omegaconf."):
        return {
            name: attribute
            for name, attribute in vars(value).items()
            if name in ("_content", "_val")
        }
    if is_loader(value):
        names = ("dataset", "sampler", "batch_sampler", "generator", "collate_fn")
        return {name: getattr(base_of(value), name) for name in names}
    if kind.__name__ == "Accelerator":
        return {"scaler": value.scaler}
    if kind.__name__ == "Fabric":
        return {"scaler": getattr(value.strategy.precision, "scaler", None)}
    slots = {name: getattr(value, name) for name in _slots_of(kind) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **slots}


def set_attribute(owner: Any, name: str, value: object) -> None:
    """It goes past `__setattr__`, as the value has been through that before it was saved."""
    if type(owner) is types.FunctionType and name in (names := owner.__code__.co_freevars):
        owner.__closure__[names.index(name)].cell_contents = value  # type: ignore[index]
    elif isinstance(owner, type):
        setattr(owner, name, value)
    elif name in _slots_of(owner.__class__):
        object.__setattr__(owner, name, value)
    elif not isinstance(owner, types.MethodType | functools.partial):
        vars(owner)[name] = value


def qualified(definition: Any) -> list[str]:
    if isinstance(definition, types.ModuleType):
        return [definition.__name__, ""]
    name = getattr(definition, "__qualname__", None) or getattr(definition, "__name__", "?")
    return [str(getattr(definition, "__module__", None) or "builtins"), name]


def definition_named(module: str, name: str) -> Any:
    """Return None if there is none. Nothing is imported, so saved state cannot make code run."""
    found = sys.modules.get(module)
    for part in filter(None, name.split(".")):
        found = getattr(found, part, None)
    return found


_kinds: dict[type, Kind] = {}


def _kind_of_class(value: Any) -> Kind:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return "tensor"
    if issubclass(kind, np.ndarray):
        return "array"
    if issubclass(kind, (*_CONSTANTS, type, types.ModuleType, types.FunctionType)):
        return "constant"
    if issubclass(kind, tuple | frozenset):
        return "tuple"
    if is_table(value):
        return "table"
    if is_config(value):
        return "object"
    if is_generator(value):
        return "random"
    if is_loader(value):
        return "loader"
    is_scheduler = any("Scheduler" in base.__name__ for base in kind.__mro__)
    containers = (dict, *SEQUENCES, types.SimpleNamespace, argparse.Namespace, *_CALLABLES)
    data = (torch.utils.data.Dataset, torch.utils.data.Sampler)
    if issubclass(kind, (nn.Module, Optimizer, *containers, *data)) or is_scheduler:
        return "object"
    if kind.__name__ in ("Accelerator", "Fabric") or kind.__module__ == "torch.optim.swa_utils":
        return "object"
    package = str(kind.__module__).partition(".")[0].strip("_")
    if _has_state(value) and not is_own_class(kind) and package not in ("resil", "datasets"):
        return "stateful"
    if issubclass(kind, Iterator) and package in _PLAIN_ITERATORS:
        return "iterator"
    if (package in _OUTSIDE and not is_own_class(kind)) or kind in (object, property, type(...)):
        return "outside"
    if kind in (staticmethod, classmethod, types.MappingProxyType) or kind.__name__.endswith(
        ("_descriptor", "_keys")
    ):
        return "outside"
    # A class that was written in Python has room only for its slots and for these two pointers.
    pointers = (
        len(_slots_of(value.__class__)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    )
    has_more = kind.__basicsize__ > object.__basicsize__ + pointers * struct.calcsize("P")
    return "opaque" if has_more else "object"


def _has_state(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _is_dense(tensor: Any) -> bool:
    return bool(tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta))


def _is_own_definition(value: Any) -> bool:
    """The script's modules, classes and closures can hold state."""
    if isinstance(value, types.FunctionType):
        return value.__module__ in own_modules and bool(value.__closure__ or vars(value))
    if isinstance(value, types.ModuleType):
        return value.__name__ in own_modules
    return isinstance(value, type) and is_own_class(value) and not issubclass(value, enum.Enum)


def _module_attributes(module: Any) -> dict[str, Any]:
    kind, found = type(module), vars(module)
    contents = {name: found[name] for name in _MODULE_CONTENTS if name in found}
    if kind.__module__.startswith(_WRAPPERS):
        names = ("training", "require_forward_param_sync")
        return contents | {name: found[name] for name in names if name in found}
    is_torchs = kind.__module__.startswith("torch.")
    hidden = ("_" if is_torchs else "_flat_weight", "_fsdp", "_composable", "__composable")
    names_ = (name for name in found if isinstance(name, str) and name not in _MODULE_MACHINERY)
    return contents | {name: found[name] for name in names_ if not name.startswith(hidden)}


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: Any) -> tuple[str, ...]:
    classes = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    members = itertools.chain.from_iterable(namespace.items() for namespace in classes)
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


def _is_filled(cell: types.CellType) -> bool:
    with suppress(ValueError):
        return cell.cell_contents is cell.cell_contents
    return False
