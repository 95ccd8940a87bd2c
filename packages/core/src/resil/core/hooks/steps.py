"""The one hook through which resil sees a worker's optimizer steps.

It runs in every step, on cold caches, where each call costs a microsecond or two. So a callback is
added only for as long as it is needed. Add one only after `torch.optim.optimizer` is imported.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakSet, ref

from resil.core.hooks.graphs import current_capture, follow_graphs
from resil.core.ipc.link import launcher_link

Callback = Callable[[Any], None]  # It gets the optimizer.


class _StepHook:
    def __init__(self) -> None:
        self.before_first_step: list[Callback] = []
        self.before_step: list[Callback] = []
        self.before_update: list[Callback] = []
        self.after_step: list[Callback] = []
        self._seen = WeakSet[Any]()
        self._latest: Callable[[], object] = lambda: None  # This one was seen last.
        self._is_installed = self._is_stepping = self.has_hidden_steps = False
        self.has_stepped_unseen = False

    def add(self, callbacks: list[Callback], callback: Callback) -> Callable[[], None]:
        if not self._is_installed:
            self._is_installed = True
            self._torch = sys.modules["torch"]
            optimizers = sys.modules["torch.optim.optimizer"]
            optimizers.register_optimizer_step_pre_hook(self._before)
            optimizers.register_optimizer_step_post_hook(self._after)
            follow_graphs()
        callbacks.append(callback)
        return lambda: callbacks.remove(callback)

    def meet_all_again(self) -> None:
        self._seen.clear()
        self._latest = lambda: None

    def _meet(self, optimizer: Any) -> None:
        self._latest = ref(optimizer)
        if optimizer not in self._seen:
            self._seen.add(optimizer)
            for callback in self.before_first_step:
                callback(optimizer)

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if self._torch.compiler.is_dynamo_compiling():
            return None
        if not optimizer.state and _is_filling_empty_state(optimizer):
            return None
        self._is_stepping = True
        if capture := current_capture():
            capture.before_replay.append(partial(self._announce_step, optimizer, (), {}))
            return None
        return self._announce_step(optimizer, args, kwargs)

    def _announce_step(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if optimizer is not self._latest():
            self._meet(optimizer)
        for callback in self.before_step:
            callback(optimizer)
        return self._announce_update(optimizer, args, kwargs) if self.before_update else None

    def _announce_update(self, optimizer: object, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Lightning runs its forward and backward passes inside the step, as a closure."""
        closure: Any = kwargs.get("closure", args[1] if len(args) > 1 else None)

        def announce() -> Any:
            loss = closure() if callable(closure) else None
            for callback in tuple(self.before_update):  # One may remove itself.
                callback(optimizer)
            return loss

        if not callable(closure):
            announce()
            return None
        if "closure" in kwargs:
            return args, {**kwargs, "closure": announce}
        return (args[0], announce, *args[2:]), kwargs

    def _after(self, optimizer: object, args: object, kwargs: object) -> None:
        # The callbacks must not be traced into a compiled graph, as they would break it.
        if self._torch.compiler.is_dynamo_compiling():
            report_compiled_step()
            self.has_stepped_unseen = True  # The compiled code repeats this at each call.
        elif self._is_stepping:
            self._is_stepping = False
            if capture := current_capture():
                capture.after_replay.append(partial(self._announce_end, optimizer))
            else:
                self._announce_end(optimizer)

    def _announce_end(self, optimizer: object) -> None:
        for callback in tuple(self.after_step):  # One may remove itself.
            callback(optimizer)


_HOOK = _StepHook()


def before_first_step(callback: Callback) -> Callable[[], None]:
    """Call back once for each optimizer. This and the next three return a function that ends it."""
    return _HOOK.add(_HOOK.before_first_step, callback)


def before_each_step(callback: Callback) -> Callable[[], None]:
    """If one optimizer wraps another, this calls back for both, outermost first."""
    return _HOOK.add(_HOOK.before_step, callback)


def before_each_update(callback: Callback) -> Callable[[], None]:
    """Call back with an optimizer that has its gradients, and has changed nothing yet."""
    return _HOOK.add(_HOOK.before_update, callback)


def after_each_step(callback: Callback) -> Callable[[], None]:
    """If one optimizer wraps another, this calls back only for the inner one."""
    return _HOOK.add(_HOOK.after_step, callback)


def treat_all_optimizers_as_new() -> None:
    _HOOK.meet_all_again()


def has_hidden_steps() -> bool:
    """Whether an optimizer's step has been compiled, so that the callbacks do not hear of it."""
    return _HOOK.has_hidden_steps


def take_hidden_step() -> bool:
    """Whether some optimizer has made a compiled step since the last call."""
    has_stepped, _HOOK.has_stepped_unseen = _HOOK.has_stepped_unseen, False
    return has_stepped


def report_compiled_step() -> None:
    _HOOK.has_hidden_steps = True
    if link := launcher_link():
        link.send("steps_hidden")


def resumed_from(restored: int | None, counted: int | None) -> int | None:
    """The step at which a run resumed. A checkpoint's number may count epochs, and the
    optimizer's own count lags by the steps that a scaler skipped, so both are consulted."""
    if restored is None or (counted and abs(restored - counted) > counted / 100):
        return counted
    return restored


def _is_filling_empty_state(optimizer: Any) -> bool:
    """torch's state-dict helpers step an optimizer that has no state yet. That is not training."""
    rate = optimizer.param_groups[0].get("lr")
    if type(rate) is float and rate:  # They make that step at a rate of 0.
        return False
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict":
            return True
        frame = frame.f_back
    return False
