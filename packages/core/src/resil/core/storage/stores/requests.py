"""Wait for a store's answer in a way that outlasts an outage, and that can be given up.

The library retries by itself, which can take minutes and cannot be interrupted. So each call has a
thread of its own, and a small probe tells a store that is slow from one that is gone.
"""

from __future__ import annotations

import errno
import logging
import math
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Generic, NamedTuple, TypeVar

from resil.core._errors import ResilError
from resil.core.system.environment import STATE_DIR_VARIABLE
from resil.core.text import format_duration, is_url

_log = logging.getLogger("resil.core")

Result = TypeVar("Result")

ADVICE = "check the URL, the endpoint and the credentials, which must list, read, write and delete"

_POLL_S = 0.05
_PROBE_GAP_S = 2.0
_SILENCE_S = 10.0  # A probe that takes this long means an outage.
_FIRST_CONTACT_S = 30.0  # The library may first have to find its credentials.
_KNOWN_STORE_S = 1800.0
_REMIND_S = 60.0
ANSWERS = (FileNotFoundError, FileExistsError)


class StoreError(ResilError):
    """It is no OSError, so that nothing takes it for a missing or a damaged file."""

    def __init__(self, message: str, *, may_pass: bool = True) -> None:
        """Without `may_pass`, the store has answered, and has refused."""
        super().__init__(message)
        self.may_pass = may_pass


class _Patience(NamedTuple):
    until: float
    unless: threading.Event | None = None


_patience = ContextVar[_Patience | None]("patience", default=None)


@contextmanager
def waiting_out_outages(limit_s: float, unless: threading.Event | None = None) -> Iterator[None]:
    """Have this thread's requests try again for that long, or until `unless` is set.

    Without it the first error counts, since it is more likely to be a wrong URL or permission.
    """
    token = _patience.set(_Patience(time.monotonic() + limit_s, unless))
    try:
        yield
    finally:
        _patience.reset(token)


class Health:
    """What this process knows of one store. It has one probe under way at most."""

    def __init__(self) -> None:
        self.trouble: str | None = None
        self.troubled_at = self._probed_at = self._warned_at = -math.inf
        self._probe: Future[object] | None = None
        self._is_said_to_be_out = False
        self._lock = threading.Lock()

    def record_trouble(self, reason: str) -> None:
        self.trouble, self.troubled_at = reason, time.monotonic()

    def record_success(self) -> None:
        if self._is_said_to_be_out:
            self._is_said_to_be_out = False
            _log.warning("the store answers again")

    def warn(self, what: str) -> None:
        if time.monotonic() - self._warned_at >= _REMIND_S:
            self._warned_at, self._is_said_to_be_out = time.monotonic(), True
            _log.warning(
                "cannot %s (%s); it is delayed until the store answers", what, self.trouble
            )

    def look(self, probe: Callable[[], object]) -> None:
        with self._lock:
            now = time.monotonic()
            if not self._probe:
                if now - max(self._probed_at, self.troubled_at) >= _PROBE_GAP_S:
                    self._probe, self._probed_at = _in_thread(probe), now
            elif self._probe.done():
                error, self._probe = self._probe.exception(), None
                if error and not isinstance(error, FileNotFoundError | PermissionError):
                    self.record_trouble(reason_of(error))
                else:
                    self.trouble = None
            elif now - self._probed_at >= _SILENCE_S:
                self.record_trouble(self.trouble or "no answer")


class Request(Generic[Result]):
    """It begins at once, unless there is an outage. The call must do no harm if it is repeated."""

    def __init__(
        self, what: str, call: Callable[[], Result], probe: Callable[[], object], health: Health
    ) -> None:
        self._what = what
        self._call = call
        self._probe = probe
        self._health = health
        self._attempt = None if health.trouble else _in_thread(call)

    def result(self) -> Result:
        """Raises FileNotFoundError, FileExistsError or StoreError."""
        began, health, patience = time.monotonic(), self._health, _patience.get()
        if not patience and is_url(os.environ.get(STATE_DIR_VARIABLE, "")):
            patience = _Patience(began + _KNOWN_STORE_S)  # The launcher has seen it work.
        until = patience.until if patience else began + _FIRST_CONTACT_S
        unless = (patience and patience.unless) or threading.Event()
        while True:
            if not self._attempt and not health.trouble:
                self._attempt = _in_thread(self._call)
            if not self._attempt:
                unless.wait(_POLL_S)
            elif wait([self._attempt], _POLL_S).done:
                if not (error := self._attempt.exception()) or isinstance(error, ANSWERS):
                    health.record_success()
                    return self._attempt.result()
                if not patience:
                    problem = f"cannot {self._what} ({reason_of(error)})"
                    raise StoreError(problem, may_pass=_is_unreachable(error)) from None
                health.record_trouble(reason_of(error))
                self._attempt = None
            now = time.monotonic()
            if health.trouble or now - began >= _PROBE_GAP_S:
                health.look(self._probe)
            if not (trouble := health.trouble):
                continue
            if now >= until and health.troubled_at >= began:
                waited = format_duration(now - began)
                raise StoreError(f"waited {waited} to {self._what} ({trouble})")
            if patience:
                health.warn(self._what)
                if unless.is_set():
                    raise StoreError(f"cannot {self._what} ({trouble})")


def reason_of(error: BaseException) -> str:
    """The library's words, without the query of a URL, which may hold a signature."""
    words = re.sub(r"\?\S+", "", str(error).partition("\n")[0])[:200]
    return words.rstrip(".") or type(error).__name__


def _is_unreachable(error: BaseException | None) -> bool:
    """s3fs gives those two numbers for the statuses 503 and 500."""
    while error:
        is_busy = isinstance(error, OSError) and error.errno in (errno.EBUSY, errno.EREMOTEIO)
        if is_busy or isinstance(error, ConnectionError | TimeoutError | socket.gaierror):
            return True
        error = error.__cause__ or error.__context__
    return False


def _in_thread(call: Callable[[], Result]) -> Future[Result]:
    """An executor's threads would hold up the exit while the library goes on trying."""
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="resil-store", daemon=True).start()
    return future
