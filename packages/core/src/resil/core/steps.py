"""The one hook through which resil sees a worker's optimizer steps."""

import sys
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
        self._is_stepping = False

    def before(self, optimizer: object, args: object, kwargs: object) -> None:
        if not (sys.modules["torch"].compiler.is_compiling() or _is_filling_empty_state()):
            self._is_stepping = True
            for listener in self.listeners:
                listener.before_step(optimizer)

    def after(self, optimizer: object, args: object, kwargs: object) -> None:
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
    if not _HOOK.listeners:
        optimizers = sys.modules["torch.optim.optimizer"]
        optimizers.register_optimizer_step_pre_hook(_HOOK.before)
        optimizers.register_optimizer_step_post_hook(_HOOK.after)
    _HOOK.listeners.append(listener)


def report_compiled_step() -> None:
    if link := launcher_link():
        link.tell("steps_hidden")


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
