"""Hear of backward passes, optimizers and loaders. This imports nothing before the script does."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from resil.core.hooks.after_import import after_import
from resil.core.hooks.graphs import current_capture
from resil.core.hooks.steps import after_each_step
from resil.resume._source.loops import RUNNING
from resil.resume._torch import hear_gradients, is_under_compile, never_compile

_LOADERS = {
    "torch.utils.data.dataloader": ["DataLoader"],
    "accelerate.data_loader": ["DataLoaderShard", "DataLoaderDispatcher"],
    "lightning.fabric.wrappers": ["_FabricDataLoader"],
    "lightning_fabric.wrappers": ["_FabricDataLoader"],
}
_OF_SCHEDULES = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")
_OF_THE_DEVICE = ("params", "foreach", "fused", "capturable")  # A script chooses these to suit it.


class Listener(Protocol):
    def on_optimizer(self) -> None: ...
    def on_backward(self, loss: Any) -> None: ...
    def on_gradient(self) -> bool: ...
    def after_step(self, optimizer: Any) -> None: ...


# These are the numbers that each optimizer's groups were made with.
first_settings: weakref.WeakKeyDictionary[Any, list[dict[str, Any]]] = weakref.WeakKeyDictionary()
_before_backward: list[Callable[[Any], None]] = []


def before_each_backward(callback: Callable[[Any], None]) -> Callable[[], None]:
    """It gets the loss. Return a function that ends it."""
    _before_backward.append(callback)
    return lambda: _before_backward.remove(callback)


def listen(listener: Listener) -> None:
    after_import("torch", lambda torch: _hear_backward(torch, listener))
    after_import("torch.optim.optimizer", lambda module: _hear_optimizers(module, listener))
    for name, classes in _LOADERS.items():
        after_import(name, functools.partial(_follow_loaders, classes=classes))


def _tell_of_backward(loss: Any) -> None:
    if capture := current_capture():
        capture.after_replay.append(functools.partial(_tell_of_backward, loss))
        return
    for callback in _before_backward:
        callback(loss)


def _hear_backward(torch: Any, listener: Listener) -> None:
    before_each_backward(listener.on_backward)
    callbacks: list[Callable[[Any], None]] = [_tell_of_backward]
    after_import("torch._dynamo", lambda _: callbacks.append(torch.compiler.disable(callbacks[0])))

    def heard(plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not is_under_compile():  # Turning the compiler off and on again takes long.
                _tell_of_backward(args[0] if args else None)
            elif not torch.compiler.is_compiling():
                callbacks[-1](args[0] if args else None)
            return plain(*args, **kwargs)

        never_compile(call)
        return call

    torch.autograd.backward = heard(torch.autograd.backward)
    hear_gradients(listener.on_gradient)


def _hear_optimizers(module: Any, listener: Listener) -> None:
    after_each_step(listener.after_step)
    make = module.Optimizer.__init__

    @functools.wraps(make)
    def noting(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        first_settings[optimizer] = list(map(_numbers_in, optimizer.param_groups))
        listener.on_optimizer()

    module.Optimizer.__init__ = noting


def note_schedules() -> None:
    """A scheduler puts its own settings into the groups, some time after they were made."""
    for optimizer, settings in first_settings.items():
        for first, group in zip(settings, optimizer.param_groups, strict=False):
            added = {key: group[key] for key in _OF_SCHEDULES if key in group and key not in first}
            first.update(_numbers_in(added))


def _numbers_in(group: dict[str, Any]) -> dict[str, str]:
    found = {}
    for key, value in group.items():
        if key in ("lr", *_OF_SCHEDULES) and getattr(value, "is_cpu", False):
            value = value.item()
        parts = value if type(value) is tuple else [value]
        if key not in _OF_THE_DEVICE and all(isinstance(part, int | float) for part in parts):
            found[key] = repr(value)
    return found


def _follow_loaders(module: Any, classes: list[str]) -> None:
    for kind in filter(None, (getattr(module, name, None) for name in classes)):
        kind.__iter__ = _followed(kind.__iter__)


def _followed(plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(plain)
    def begin_pass(loader: Any) -> Any:
        is_taken = any(name.startswith("_resil_") for name in vars(loader))
        is_plain = type(loader).__iter__ is begin_pass
        if is_taken or not (is_plain and RUNNING.is_here()):
            return plain(loader)
        from resil.resume._values.feeds import TrackedLoader

        return TrackedLoader(loader).begin_pass(loader)

    return begin_pass
