"""The faults that a drill injects. Each one is caused from inside a worker."""

import functools
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from resil.core.hooks.audit import on_audit_events
from resil.drill._trace import FIRED, LAUNCHER

_NOTICE_WAIT_S = 10.0
_SMALLEST_SAVE = 512
_NOT_SAVES = ("__pycache__", "torchinductor", "triton", "wandb")


class DrillError(RuntimeError):
    """The exception that the fault `exception` raises in the script."""


def claim(folder: Path, mark: str = FIRED) -> bool:
    """Return True for the first caller only, so that a trial has exactly one fault."""
    try:
        (folder / mark).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def inject(fault: str, folder: Path) -> None:
    match fault:
        case "kill" | "notice-during-restart":
            os.kill(os.getpid(), signal.SIGKILL)
        case "exception":
            raise DrillError("raised by resil drill")
        case "hang":
            hang()
        case "preempt":
            _preempt(int((folder / LAUNCHER).read_text()))
        case "node-lost":
            os.kill(int((folder / LAUNCHER).read_text()), signal.SIGKILL)
            hang()


def poison_gradients(weights: list[torch.Tensor]) -> None:
    for gradient in (weight.grad for weight in weights if weight.grad is not None):
        gradient.mul_(float("nan"))


def hang() -> None:
    """Sleep until the launcher or the drill ends this worker."""
    while True:
        time.sleep(3600)


def _preempt(launcher: int) -> None:
    """Signal the launcher and wait for its notice, or a quick script would finish before that."""
    if threading.current_thread() is not threading.main_thread():
        os.kill(launcher, signal.SIGTERM)
        return
    woken, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    earlier = signal.set_wakeup_fd(wakeup)
    try:
        os.kill(launcher, signal.SIGTERM)
        select.select([woken], [], [], _NOTICE_WAIT_S)
    finally:
        signal.set_wakeup_fd(earlier)
        os.close(woken)
        os.close(wakeup)


def watch_saves(on_save: Callable[[], bool]) -> None:
    """Call `on_save` at each `torch.save` to a file and each rename. If it returns True, die."""
    save = torch.save

    @functools.wraps(save)
    def saving(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        save(obj, f, *args, **kwargs)
        with suppress(OSError, AttributeError):  # A buffer in memory has no file, and is no save.
            target = f if isinstance(f, str | os.PathLike) else f.flush() or f.fileno()
            if on_save():
                os.truncate(target, os.stat(target).st_size // 2)  # Leave the save half-written.
                os.kill(os.getpid(), signal.SIGKILL)

    def before_rename(event: str, details: tuple[Any, ...]) -> None:
        if _may_be_a_save(os.fsdecode(details[0])) and on_save():
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = saving
    on_audit_events(["os.rename"], before_rename)


def _may_be_a_save(path: str) -> bool:
    with suppress(OSError):
        is_large = os.path.isdir(path) or os.path.getsize(path) >= _SMALLEST_SAVE
        return is_large and not any(word in path for word in _NOT_SAVES)
    return False
