"""The one hook through which resil sees a worker's optimizer steps."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from resil.core.ipc.link import launcher_link


class StepListener(Protocol):
    """Hears of real steps only. If one optimizer wraps another, `before_step` is called for both,
    outermost first, and `after_step` only for the inner one."""

    def before_step(self, optimizer: Any) -> None: ...
    def after_step(self, optimizer: Any) -> None: ...


class _StepHook:
    def __init__(self) -> None:
        self.listeners: list[StepListener] = []
        self.before_update: list[Callable[[Any], None]] = []
        self._is_installed = self._is_stepping = self.has_hidden_steps = False

    def install(self) -> None:
        if not self._is_installed:
            self._is_installed = True
            optimizers = sys.modules["torch.optim.optimizer"]
            optimizers.register_optimizer_step_pre_hook(self._before)
            optimizers.register_optimizer_step_post_hook(self._after)

    def _before(self, optimizer: object, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if sys.modules["torch"].compiler.is_compiling() or _is_filling_empty_state():
            return None
        self._is_stepping = True
        for listener in self.listeners:
            listener.before_step(optimizer)
        return self._announce_update(optimizer, args, kwargs) if self.before_update else None

    def _announce_update(self, optimizer: object, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Lightning runs its forward and backward passes inside the step, as a closure."""
        closure: Any = kwargs.get("closure", args[1] if len(args) > 1 else None)

        def announce() -> Any:
            loss = closure() if callable(closure) else None
            for callback in self.before_update:
                callback(optimizer)
            return loss

        if not callable(closure):
            announce()
            return None
        if "closure" in kwargs:
            return args, {**kwargs, "closure": announce}
        return (args[0], announce, *args[2:]), kwargs

    def _after(self, optimizer: object, args: object, kwargs: object) -> None:
        # The listeners must not be traced into a compiled graph, as they would break it.
        if sys.modules["torch"].compiler.is_compiling():
            report_compiled_step()
        elif self._is_stepping:
            self._is_stepping = False
            for listener in self.listeners:
                listener.after_step(optimizer)


_HOOK = _StepHook()


def listen_to_steps(listener: StepListener) -> None:
    """Call this only after `torch.optim.optimizer` has been imported."""
    _HOOK.install()
    _HOOK.listeners.append(listener)


def before_each_update(callback: Callable[[Any], None]) -> Callable[[], None]:
    """Call back with an optimizer that has its gradients, and has changed nothing yet.

    Returns a function that ends this.
    """
    _HOOK.install()
    _HOOK.before_update.append(callback)
    return lambda: _HOOK.before_update.remove(callback)


def has_hidden_steps() -> bool:
    """Whether an optimizer's step has been compiled, so that the listeners do not hear of it."""
    return _HOOK.has_hidden_steps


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


def _is_filling_empty_state() -> bool:
    """torch's state-dict helpers step an optimizer that has no state yet. That is not training."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict":
            return True
        frame = frame.f_back
    return False
