"""Have a script that only calls `snapshot` keep its last step after a notice."""

from __future__ import annotations

import os
import signal
import sys
import threading
from contextlib import ExitStack

from resil.core import ExitStatus
from resil.signals import DistributedSignalHandler
from resil.signals.internal import ChainingHandler, entered_handlers, guard_children

_MOST_STEPS_TO_WAIT = 2  # Ones that are not at the same step by then number their steps apart.

_listeners: list[NoticeListener] = []  # These belong to open Checkpointers that take snapshots.


class NoticeListener:
    """The ranks agree on one last snapshot, whichever handler the script has, if any."""

    def __init__(self) -> None:
        self.undo = ExitStack()
        self.last_step: int | None = None  # After a notice, this step has been kept last.
        self._steps_since_notice = 0

    def open(self) -> None:
        """A loader starts its processes before the first `snapshot`, and they must be shielded."""
        self.last_step, self._steps_since_notice = None, 0
        _listeners.append(self)
        self.undo.callback(_listeners.remove, self)
        if _is_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self.undo.enter_context(guard_children({signal.SIGTERM: signal.SIG_DFL}))

    def handler(self) -> DistributedSignalHandler | None:
        """Return the script's own if it has one of resil's, and otherwise enter one."""
        if entered_handlers:
            return entered_handlers[-1]
        if not _is_main_thread() or signal.getsignal(signal.SIGTERM) in (signal.SIG_IGN, None):
            return None
        handler = ChainingHandler()
        self.undo.callback(_raise_unanswered_notice, handler)
        return self.undo.enter_context(handler)

    def exit_if_all_is_kept(self, handler: DistributedSignalHandler | None, step: int) -> None:
        """Until all have this step the loop goes on, as another one's call may be yet to come."""
        self.last_step = step
        self._steps_since_notice += 1
        are_in_step = all(listener.last_step == step for listener in _listeners)
        if are_in_step or self._steps_since_notice > _MOST_STEPS_TO_WAIT:
            self.exit_unless_the_script_will(handler)

    def exit_unless_the_script_will(self, handler: DistributedSignalHandler | None) -> None:
        """A script with a handler stops by itself. The launcher then writes the snapshots."""
        if isinstance(handler, ChainingHandler) and handler.replaces_the_default:
            raise SystemExit(ExitStatus.STOPPED.value)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _raise_unanswered_notice(handler: ChainingHandler) -> None:
    """No `snapshot` has come after it, and without our handler it would have ended the script."""
    if handler.replaces_the_default and handler.has_unanswered_notice and not sys.exc_info()[1]:
        os.kill(os.getpid(), signal.SIGTERM)
