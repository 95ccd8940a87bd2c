"""The list of what is not the script's state: links to the outside, and libraries' machinery.

A resume leaves these as the script has made them. All that is not listed here is saved or named.
"""

from __future__ import annotations

import dis
import functools
import inspect
import io
import logging
import os
import queue
import sys
import threading
import traceback
import types
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from resil.checkpoint.internal import base_of
from resil.resume._hints import HINTS
from resil.resume._source.modules import own_modules
from resil.resume._values.definitions import module_of

# The classes of these modules are links, and so are the script's subclasses of them.
_SERVICES = """
    logging loguru rich tqdm progressbar fastprogress termcolor colorama
    aim clearml comet_ml mlflow neptune swanlab tensorboard tensorboardX visdom wandb
    torch.utils.tensorboard matplotlib seaborn plotly imageio PIL pygame _csv.writer csv.DictWriter
    _thread.lock _thread.RLock threading asyncio _asyncio concurrent subprocess signal psutil
    multiprocessing.context multiprocessing.managers multiprocessing.pool multiprocessing.process
    multiprocessing.queues multiprocessing.synchronize multiprocessing.heap _multiprocessing
    joblib filelock
    socket _socket ssl select requests urllib3 httpx boto3 botocore fsspec huggingface_hub
    pyarrow.ipc.RecordBatchFileReader pyarrow.parquet pyarrow._parquet pyarrow._dataset pyarrow._fs
    sqlite3 h5py lmdb Environment zipfile tarfile tempfile mmap optuna
    ctypes.CDLL ctypes.LibraryLoader _ctypes.CFuncPtr _ctypes._Pointer _cffi_backend numba triton
    tokenizers sentencepiece tiktoken spacy transformers.tokenization_utils_base
    transformers.processing_utils argparse.ArgumentParser argparse.Action argparse._ActionsContainer
    builtins.BaseException
"""
# Of these, only the library's own classes are.
_MACHINERY = """
    resil abc _abc typing typing_extensions dataclasses importlib _frozen_importlib inspect
    contextlib _contextvars warnings __future__ os posix operator jinja2 click typer absl hydra
    weakref.finalize json _json yaml builtins.object builtins.PyCapsule builtins.mappingproxy
    builtins.frame builtins.code builtins.traceback types.GenericAlias types.UnionType
    torch._C torch._ops torch._dynamo torch._inductor torch._functorch torch.fx torch.jit
    torch.cuda.streams torch.cuda.graphs torch.profiler torch.autograd.profiler
    torch.Stream torch.Event torch.ScriptModule torch.ScriptFunction torch.ScriptMethod
    torch.distributed.distributed_c10d torch.distributed.device_mesh torch.distributed.fsdp
    torch.distributed.tensor torch.distributed._composable torch.distributed.checkpoint
    torch.distributed.algorithms.join accelerate deepspeed lightning lightning_fabric
    pytorch_lightning transformers.trainer transformers.trainer_callback transformers.training_args
    transformers.integrations transformers.utils
"""
_MEMORY_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
_SERVICE_NAMES, _MACHINERY_NAMES = (
    tuple(f"{name}." for name in text.split()) for text in (_SERVICES, _MACHINERY)
)
# These modules wrap a model, and keep nothing but caches and connections beside it.
_WRAPPERS = ("torch.nn.parallel", "torch._dynamo", "torch.jit", "torch.fx", "torch.distributed")
_WRAPPERS += ("lightning.fabric", "lightning_fabric")  # type: ignore[assignment]
_OF_A_WRAPPER = {"_modules", "_parameters", "_buffers", "training", "require_forward_param_sync"}
_OF_A_TRAINER = {"_trainer", "_fabric", "_fabric_optimizers", "_current_fx_name"}
_OF_A_TRAINER |= {"_metric_attributes", "_compiled_call_impl"}
_OF_A_LOADER = {"dataset", "sampler", "batch_sampler", "generator", "collate_fn"}
# A script may change these attributes of a link, or go by them. They are saved like any other.
_STATE_OF_LINKS = {
    "tqdm.std.tqdm": "n last_print_n",
    "threading.Event": "_flag",
    "accelerate.accelerator.Accelerator": "scaler gradient_accumulation_steps",
    "pytorch.trainer.trainer.Trainer": """
        accumulate_grad_batches gradient_clip_val check_val_every_n_epoch log_every_n_steps
        limit_train_batches limit_val_batches val_check_interval
    """,
    "transformers.training_args.TrainingArguments": """
        max_grad_norm learning_rate weight_decay gradient_accumulation_steps label_smoothing_factor
    """,
}
_OF_FSDP = ("_fsdp", "_composable", "__composable")


def is_own_class(kind: type) -> bool:
    return module_of(kind) in own_modules


def is_link_class(kind: type) -> bool:
    if kind is logging.LogRecord:  # It is only data, which a script's own handler may collect.
        return False
    if any(_name_of(base).startswith(_SERVICE_NAMES) for base in kind.__mro__):
        return not all(map(is_own_class, kind.__mro__[:-1]))  # A script may have a `logging.py`.
    return not is_own_class(kind) and is_machinery_module(_name_of(kind))


def is_service_module(name: str) -> bool:
    return f"{name}.".startswith(_SERVICE_NAMES)


def is_machinery_module(name: str) -> bool:
    return f"{name}.".startswith(_MACHINERY_NAMES) and name not in own_modules


def is_link(value: Any) -> bool:
    """Whether this one object is a link, although others of its class are not."""
    if id(value) in HINTS.ignored:
        return True
    kind = type(value)
    if kind in (list, tuple) or (kind is np.ndarray and value.dtype == object):
        return _has_only_parts_of_plots(value.flat if kind is np.ndarray else value)
    if issubclass(kind, np.memmap):  # One that is larger than the memory is a file like any other.
        return bool(value.mode == "r" or value.nbytes > _MEMORY_BYTES)
    if issubclass(kind, io.IOBase) and not issubclass(kind, io.StringIO | io.BytesIO):
        return bool(value.closed or value.writable() or value is sys.stdin)
    return module_of(kind) == "queue" and _is_used_by_a_thread(value)


def has_own_threads() -> bool:
    """Whether another thread runs the script's code, and so may change its objects at any time."""
    return bool(_frames_of_other_threads())


def state_of_link(link: Any) -> tuple[str, ...]:
    """Return the names of the attributes that are state all the same."""
    kind: Any = type(link)
    if id(link) in HINTS.ignored:
        return ()
    if issubclass(kind, threading.Thread):
        return tuple(name for name, held in list(vars(link).items()) if type(held) is queue.Queue)
    return _state_of_link_class(kind)


@functools.lru_cache(maxsize=4096)
def _state_of_link_class(kind: Any) -> tuple[str, ...]:
    names = [_name_of(base).replace("pytorch_lightning", "pytorch") for base in kind.__mro__]
    lists = (
        text for end, text in _STATE_OF_LINKS.items() if any(n.endswith(f"{end}.") for n in names)
    )
    own = filter(is_own_class, kind.__mro__ if issubclass(kind, logging.Filterer) else ())
    return (*" ".join(lists).split(), *sorted(name for base in own for name in _stored_by(base)))


def _has_only_parts_of_plots(items: Any) -> bool:
    """`subplots` and `plot` return their axes and lines in these."""
    if not (items and (artists := sys.modules.get("matplotlib.artist"))):
        return False
    return all(issubclass(type(item), artists.Artist) for item in items)


def _frames_of_other_threads() -> list[types.FrameType]:
    """Return those that run the script's code."""
    innermost = sys._current_frames()
    del innermost[threading.get_ident()]  # This frame would hold itself, and its callers' values.
    frames = (frame for top in innermost.values() for frame, _ in traceback.walk_stack(top))
    return [frame for frame in frames if frame.f_globals.get("__name__") in own_modules]


def _is_used_by_a_thread(items: Any) -> bool:
    for frame in _frames_of_other_threads():
        named = [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
        owners = (
            vars(value)
            for value in named
            if is_own_class(type(value)) and hasattr(value, "__dict__")
        )
        if any(
            value is items for value in (*named, *(v for o in owners for v in list(o.values())))
        ):
            return True
    return bool(items.not_empty._waiters) if hasattr(items, "not_empty") else False  # noqa: SLF001 - a library's thread may wait for items


@functools.lru_cache(maxsize=1 << 16)
def is_machinery(kind: Any, attribute: str) -> bool:
    """Whether a library keeps this attribute for itself, in the objects of this class."""
    if attribute.startswith("_resil"):
        return True
    if issubclass(kind, nn.Module):
        if module_of(kind).startswith("torch.nn.parallel") and not attribute.startswith("_"):
            is_torchs = any(attribute in _stored_by(base) for base in kind.__mro__)
            return is_torchs and attribute not in _OF_A_WRAPPER
        if module_of(kind).startswith(_WRAPPERS):
            return attribute not in _OF_A_WRAPPER
        if attribute == "_output_capturing_hooks_installed":  # transformers then adds them again.
            return True
        return attribute in _OF_A_TRAINER or attribute.startswith(_OF_FSDP)
    if attribute == "get" and module_of(kind) == "queue":  # `hidden` counts its calls.
        return True
    if attribute == "cache_parameters":  # `functools.cache` has it.
        return True
    if issubclass(kind, Optimizer):
        return attribute in ("step", "add_param_group")  # A scheduler and a restore wrap these.
    if issubclass(kind, type | types.ModuleType):
        return attribute.startswith(("__", "_abc"))
    if module_of(kind).startswith("omegaconf."):
        return attribute == "__flags_cache__" or attribute == "_flags_cache"
    is_kept = any(attribute in _kept_by(base) for base in kind.__mro__)
    return is_kept and attribute not in _state_of_link_class(kind)


def has_machinery(kind: type) -> bool:
    """Whether its objects need parts that are never saved, so that only the script can make one."""
    is_a_wrapper = issubclass(kind, nn.Module) and module_of(kind).startswith(_WRAPPERS)
    return is_a_wrapper or (not issubclass(kind, nn.Module) and is_link_class(kind))


def loader_attributes(loader: Any) -> set[str]:
    """Return those of its DataLoader that are not the state of a pass."""
    is_whole = base_of(loader) is loader and not hasattr(loader, "state_dict")
    return vars(loader).keys() - {"_iterator"} if is_whole else _OF_A_LOADER


def is_plain_loader(loader: Any) -> bool:
    """Whether its attributes are all there is to it."""
    kind = vars(type(loader)).get("_resil_class", type(loader))
    return kind.__iter__ is DataLoader.__iter__ and not hasattr(loader, "state_dict")


@functools.cache
def _kept_by(kind: type) -> frozenset[str]:
    """A script's subclass of a framework's class has state only in the attributes that it adds."""
    is_a_frameworks = module_of(kind).startswith(
        ("lightning.", "pytorch_lightning.", "transformers.")
    )
    if not (is_a_frameworks and is_link_class(kind)):
        return frozenset()
    return _stored_by(kind) | {"trainer"}


@functools.cache
def _stored_by(kind: type) -> frozenset[str]:
    """Return the attributes that the class's own methods assign."""
    methods = (inspect.unwrap(m) for m in vars(kind).values() if type(m) is types.FunctionType)
    codes = (method.__code__ for method in methods if isinstance(method, types.FunctionType))
    instructions = (step for code in codes for step in dis.get_instructions(code))
    return frozenset(step.argval for step in instructions if step.opname == "STORE_ATTR")


def _name_of(kind: type) -> str:
    return f"{module_of(kind)}.{kind.__qualname__}."
