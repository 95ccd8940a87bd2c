"""Make child processes react rightly to the signals that a handler catches.

Slurm signals every process of a job. A DataLoader process must survive that, or the step that is
being finished fails. Any other child must not inherit our handler, or the signal could not end it.
"""

import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

_LOADER_PACKAGES = ("torch.utils.data.", "torchdata.")

# Each entered handler, oldest first, lists here the Python handlers that it replaced.
_displaced: list[dict[signal.Signals, Any]] = []
_blocked_in_fork_server: set[signal.Signals] = set()
_forking = threading.local()


@contextmanager
def guard(displaced: dict[signal.Signals, Any]) -> Iterator[None]:
    """Protect the child processes that start inside the block."""
    _install_hooks()
    _displaced.append(displaced)
    try:
        yield
    finally:
        _displaced[:] = [other for other in _displaced if other is not displaced]


def _signals() -> set[signal.Signals]:
    return {signum for displaced in _displaced for signum in displaced}


@functools.cache
def _install_hooks() -> None:
    """Hook into forks and process starts for good. The hooks idle while no handler is entered."""
    os.register_at_fork(
        before=_block, after_in_parent=_unblock, after_in_child=_restore_handlers_in_child
    )
    start = BaseProcess.start

    # torch has no hook for the start of a DataLoader process, and we never see the loader.
    @functools.wraps(start)
    def start_and_shield(process: BaseProcess) -> None:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if not (_displaced and caller.startswith(_LOADER_PACKAGES)):
            if _blocked_in_fork_server and _start_method(process) == "forkserver":
                process.run = functools.partial(_run_unblocked, _blocked_in_fork_server)  # type: ignore[method-assign]
            return start(process)
        if (method := _start_method(process)) != "fork":
            resource_tracker.ensure_running()  # It would undo the mask below.
        if method == "forkserver":  # The server inherits the mask too, and passes it on to all.
            _blocked_in_fork_server.update(_signals())
        process.run = functools.partial(_run_shielded, _signals(), os.getpid())  # type: ignore[method-assign]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _signals())  # The child inherits this.
        try:
            return start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    BaseProcess.start = start_and_shield  # type: ignore[method-assign,assignment]


def _start_method(process: BaseProcess) -> str | None:
    return getattr(process, "_start_method", None) or multiprocessing.get_start_method()


def _run_unblocked(signals: Collection[signal.Signals]) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    process = multiprocessing.current_process()
    type(process).run(process)


def _run_shielded(signals: Collection[signal.Signals], parent: int) -> None:
    """Run a DataLoader process with the signals blocked. Ignoring them would not do, as torch sets
    its own handler later, and the parent's `terminate()` can be told apart only by its sender."""

    def end_when_the_parent_asks() -> None:
        while True:
            received = signal.sigwaitinfo(signals)
            if received.si_signo == signal.SIGTERM and received.si_pid == parent:
                os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    threading.Thread(target=end_when_the_parent_asks, name="resil-shield", daemon=True).start()
    _unblock_in_own_children(signals)
    process = multiprocessing.current_process()
    type(process).run(process)


def _unblock_in_own_children(signals: Collection[signal.Signals]) -> None:
    """Keep the mask from children such as a dataset's ffmpeg, which could not be terminated."""
    os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, signals))
    popen: Callable[..., None] = subprocess.Popen.__init__

    @functools.wraps(popen)
    def popen_with_fork_hooks(*args: Any, preexec_fn: Any = None, **kwargs: Any) -> None:
        popen(*args, preexec_fn=preexec_fn or int, **kwargs)  # Fork hooks need some preexec_fn.

    subprocess.Popen.__init__ = popen_with_fork_hooks  # type: ignore[method-assign]


def _block() -> None:
    """Block the signals over a fork, or our handler in the new child could swallow one."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _signals())


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_handlers_in_child() -> None:
    while _displaced:
        for signum, earlier in _displaced.pop().items():
            signal.signal(signum, signal.SIG_DFL if earlier is None else earlier)
    _unblock()
