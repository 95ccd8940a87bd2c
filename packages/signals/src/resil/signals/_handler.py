import os
import signal
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from queue import SimpleQueue  # noqa: TID251 - it is never read with a timeout
from typing import Any, Literal

from resil.core import UsageError, all_gather_item, parse_duration
from resil.core.distributed import has_process_group
from resil.core.ipc.link import launcher_link, record_event
from resil.core.system.processes import catchable_signal
from resil.core.text import Duration
from resil.signals import _children
from resil.signals._agreement import Gate
from resil.signals._negotiator import Cue, Negotiator

Signals = int | str | Iterable[int | str]

entered_handlers: list["DistributedSignalHandler"] = []


class DistributedSignalHandler:
    """Notes a signal to any rank, so that all ranks can stop at one step.

    Every rank enters the handler in its main thread, and calls `should_stop()` at the same places.

    Args:
        sig: The signal to catch, or several, by number or by name.
        deadline: If given, the handler acts as if it were signalled this long after it is entered.
        timeout: How long `should_stop()` waits for the other ranks, once there is a notice.
    """

    def __init__(
        self,
        sig: Signals = signal.SIGTERM,
        *,
        deadline: Duration | None = None,
        timeout: Duration = 60,
    ) -> None:
        several = isinstance(sig, Iterable) and not isinstance(sig, str)
        given: Any = sig if several else [sig]
        self._signals = tuple(dict.fromkeys(map(catchable_signal, given)))
        if not self._signals:
            raise UsageError("sig names no signal; leave it out for SIGTERM")
        self._deadline_s = None if deadline is None else parse_duration(deadline)
        self._timeout_s = parse_duration(timeout)
        self.sig = self._signals if several else self._signals[0]
        self.original_handler: Any = None  # This is what handled the first signal before.
        self.released = False
        self._pid: int | None = None
        self._reset()

    def __enter__(self) -> "DistributedSignalHandler":
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError(
                "Python handles signals only in the main thread; enter DistributedSignalHandler "
                f"there, not in {threading.current_thread().name}"
            )
        if self._pid is not None:
            if not self.released:
                raise RuntimeError("this DistributedSignalHandler is already entered")
            self._reset()
        with ExitStack() as undo:
            displaced = {}
            for signum in self._signals:
                displaced[signum] = earlier = signal.signal(signum, self._on_signal)
                undo.callback(signal.signal, signum, signal.SIG_DFL if earlier is None else earlier)
            self.original_handler = displaced[self._signals[0]]
            undo.enter_context(_children.guard(displaced))
            if self._deadline_s is not None:
                timer = threading.Timer(self._deadline_s, self.request_stop)
                timer.daemon = True
                timer.start()
                undo.callback(timer.cancel)
            entered_handlers.append(self)
            undo.callback(_report_handlers)
            undo.callback(entered_handlers.remove, self)
            _report_handlers()
            self._find_peers()
            self._undo = undo.pop_all()
        self._pid, self.released = os.getpid(), False
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        self._release(failing=kind is not None and not issubclass(kind, SystemExit))

    def release(self) -> bool:
        """Put the earlier signal handlers back. Returns False if there was nothing to release."""
        return self._release(failing=False)

    def request_stop(self) -> None:
        """Act as if this rank had been signalled. Any thread or signal handler may call it."""
        self._noticed = self._gate.closed = True
        self._cues.put("notice")  # Unlike a lock, a SimpleQueue is safe in a signal handler.

    def should_stop(self) -> bool:
        """Return whether to stop. It turns True on every rank at the same call, and stays True.

        Call it once a step. Raises AgreementError if, after a notice, a rank fails to answer.
        """
        gate = self._gate
        if self._alone and has_process_group():
            self._find_peers()
        gate.calls += 1
        return gate.closed and self._decide()

    def signals_received(self) -> list[bool]:
        """Return for each rank whether it has had a notice. This is a collective."""
        received = [self._noticed]
        if has_process_group():
            import torch

            received = [bool(flag) for flag in all_gather_item(int(self._noticed), torch.int32)]
        if any(received):
            self._record_once("worker_agreed_stop")  # All ranks know now, and will act on it.
        return received

    def _reset(self) -> None:
        self._gate = Gate()
        self._cues: SimpleQueue[Cue] = SimpleQueue()
        self._negotiator: Negotiator | None = None
        self._alone = True
        self._noticed = self._stopped = False
        self._recorded: set[str] = set()

    def _on_signal(self, signum: int, frame: object) -> None:
        self.request_stop()

    def _find_peers(self) -> None:
        if self._stopped or self not in entered_handlers or not has_process_group():
            return
        import torch.distributed as dist

        self._alone = False
        if dist.get_world_size() > 1:
            self._negotiator = Negotiator(self._gate, self._cues, self._timeout_s)

    def _decide(self) -> bool:
        if self._stopped or self.released:
            return self._stopped
        if self._noticed:
            self._record_once("worker_notice")
        self._gate.waiting = True
        if self._negotiator is None or self._gate.calls >= self._negotiator.stop_call():
            self._stopped = True
            self._record_once("worker_agreed_stop")
        return self._stopped

    def _release(self, failing: bool) -> bool:
        if self.released or self._pid is None:
            return False
        self.released = True
        if self._pid != os.getpid():  # A forked child had its handlers put back at the fork.
            return True
        with self._undo:
            if self._noticed:
                self._record_once("worker_notice")
            if self._alone and not failing:
                self._find_peers()  # Otherwise the other ranks would wait for this one's count.
            if self._negotiator:
                self._negotiator.leave(linger=not failing)
        return True

    def _record_once(self, event: Literal["worker_notice", "worker_agreed_stop"]) -> None:
        if event not in self._recorded:
            self._recorded.add(event)
            record_event(event)


class ChainingHandler(DistributedSignalHandler):
    """It hears SIGTERM for a script that knows nothing of it, and calls that one's own handler."""

    @property
    def replaces_the_default(self) -> bool:
        return not callable(self.original_handler)

    @property
    def has_unanswered_notice(self) -> bool:
        return self._noticed and not self._stopped

    def _on_signal(self, signum: int, frame: object) -> None:
        # Slurm and the launcher may both send it, and many a script quits at once on a second one.
        is_first = not self._noticed
        super()._on_signal(signum, frame)
        if is_first and not self.replaces_the_default:
            self.original_handler(signum, frame)


def has_had_notice(handler: DistributedSignalHandler) -> bool:
    """Whether this rank has had one itself. Unlike `signals_received`, it is no collective."""
    return handler._noticed  # noqa: SLF001 - hidden from users


def _report_handlers() -> None:
    if link := launcher_link():
        signals = [signum for handler in entered_handlers for signum in handler._signals]  # noqa: SLF001 - hidden from users
        link.send("handler", signals=signals, pid=os.getpid())
