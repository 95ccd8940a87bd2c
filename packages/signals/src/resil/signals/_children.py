"""Keep a handler's signals right in child processes.

Slurm signals every process of a job. A DataLoader worker must outlast that, or the step that is
being finished fails. Any other child must not inherit our handler, or nothing could end it.
"""

import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection
from multiprocessing.process import BaseProcess
from typing import Any

_LOADER_PACKAGES = ("torch.utils.data.", "torchdata.")

# For each handler that is entered, oldest first: what its signals were handled by before.
_displaced: list[dict[signal.Signals, Any]] = []
_forking = threading.local()


def guard(displaced: dict[signal.Signals, Any]) -> Callable[[], None]:
    """Look after the children that start from now on. Returns the function that ends this."""
    _install_hooks()
    _displaced.append(displaced)

    def end() -> None:
        _displaced[:] = [each for each in _displaced if each is not displaced]

    return end


def _signals() -> set[signal.Signals]:
    return {signum for displaced in _displaced for signum in displaced}


@functools.cache
def _install_hooks() -> None:
    """They stay for good, and do nothing while no handler is entered."""
    os.register_at_fork(
        before=_block, after_in_parent=_unblock, after_in_child=_restore_handlers_in_child
    )
    start = BaseProcess.start

    # torch offers no hook for the workers of loaders that we never see.
    @functools.wraps(start)
    def start_and_shield(process: BaseProcess) -> None:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if not (_displaced and caller.startswith(_LOADER_PACKAGES)):
            return start(process)
        _start_helper_processes(process)
        process.run = functools.partial(_run_shielded, _signals(), os.getpid())  # type: ignore[method-assign]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _signals())  # the worker inherits this
        try:
            return start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    BaseProcess.start = start_and_shield  # type: ignore[method-assign,assignment]


def _start_helper_processes(process: BaseProcess) -> None:
    """Left to `start`, the tracker would undo our mask, and a fork server would keep it."""
    method = getattr(process, "_start_method", None) or multiprocessing.get_start_method()
    if method != "fork":
        from multiprocessing import forkserver, resource_tracker

        (forkserver if method == "forkserver" else resource_tracker).ensure_running()


def _run_shielded(signals: Collection[signal.Signals], parent: int) -> None:
    """Block the signals rather than ignore them: torch installs its own handler after this, and
    the parent's `terminate()` must still work, which takes knowing the sender."""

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
    """Such as a dataset's ffmpeg, which would inherit the mask and could not be terminated."""
    os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, signals))
    popen: Callable[..., None] = subprocess.Popen.__init__

    @functools.wraps(popen)
    def popen_with_fork_hooks(*args: Any, preexec_fn: Any = None, **kwargs: Any) -> None:
        popen(*args, preexec_fn=preexec_fn or int, **kwargs)  # they run only if there is one

    subprocess.Popen.__init__ = popen_with_fork_hooks  # type: ignore[method-assign]


def _block() -> None:
    """Or a signal that came just after the fork would go to our handler, and be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _signals())


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_handlers_in_child() -> None:
    while _displaced:
        for signum, earlier in _displaced.pop().items():
            signal.signal(signum, signal.SIG_DFL if earlier is None else earlier)
    _unblock()
