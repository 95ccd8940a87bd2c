"""What the rewritten loops call. It keeps the stack of those that are running."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from types import FrameType, SimpleNamespace, TracebackType
from typing import Any, Protocol

from resil.core.hooks.graphs import current_capture
from resil.core.text import without_our_frames
from resil.resume._source.rewriting import Marked
from resil.resume._torch import is_under_compile, never_compile

# A loop that has made so many passes, each this quick, is no training loop, and is let go.
_HOT_PASSES, _HOT_PASS_S = 1000, 200e-6


class SkipLoop(BaseException):
    """Leave the loop as `break` would. No code of the script's sees this."""


class LoopTracker(Protocol):
    def entered(self, loop: Loop) -> None:
        """This comes before a `for` loop's iterable is evaluated."""

    def at_top(self, loop: Loop) -> bool:
        """This comes before each item or test. Return False to end the loop."""

    def fetch(self, loop: Loop) -> Any: ...

    def ended(self, loop: Loop, broke: bool) -> None:
        """This does not come if the loop is left by `return` or an exception."""

    def left(self, loop: Loop, error: BaseException | None) -> None: ...


@dataclass(eq=False)
class Site:
    """One loop in the source."""

    name: str
    file: str
    line: int
    may_be_let_go: bool
    has_inner_training: bool = False
    passes: int = 0
    seconds: float = 0.0


class RunningLoops:
    def __init__(self) -> None:
        self.top: Loop | None = None
        self.get_tracker: Callable[[], LoopTracker | None] = lambda: None
        self.is_muted = False
        self.roots: Counter[Site] = Counter()
        self.thread: int | None = threading.main_thread().ident  # It is None in a forked child.
        os.register_at_fork(after_in_child=lambda: setattr(self, "thread", None))

    def is_here(self) -> bool:
        """Other threads and child processes run the plain loops."""
        return threading.get_ident() == self.thread and not self.is_muted


RUNNING = RunningLoops()


class Loop:
    """One run of a loop, from its entry to its end."""

    def __init__(self, sites: Sites, number: int, frame: FrameType) -> None:
        tracker = RUNNING.get_tracker()
        assert tracker
        self._sites, self._number, self._tracker = sites, number, tracker
        self.site = sites.by_number[number]
        self.frame = frame
        self.parent = RUNNING.top
        siblings = self.parent.children if self.parent else RUNNING.roots
        self.occurrence = siblings[self.site]  # It counts from the top of the parent's pass.
        siblings[self.site] += 1
        self.children: Counter[Site] = Counter()
        self.index = 0  # So many passes have begun.
        self.iterable: Any = None
        self.iterator: Any = None
        self.caught: BaseException | None = None  # This pass has swallowed it.
        self._began = time.monotonic()
        self._is_let_go = False

    def __enter__(self) -> None:
        RUNNING.top = self
        try:
            self._tracker.entered(self)
        except BaseException as error:
            self.leave(error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, tb: TracebackType | None) -> bool:
        is_skipped = isinstance(error, SkipLoop)
        self.leave(None if is_skipped else error)
        if tb:
            tb.tb_next = without_our_frames(tb.tb_next)
        return is_skipped

    def __iter__(self) -> Loop:
        return self

    def __next__(self) -> Any:
        if self._is_let_go or not self.tick():
            raise StopIteration
        return self._tracker.fetch(self)

    def items(self) -> Iterator[Iterator[Any]]:
        """A loop that is let go goes on at the speed of its own iterator."""
        yield self
        if self._is_let_go:
            yield self.iterator

    def tick(self) -> bool:
        if self.children:
            self.children.clear()
        self.caught = None
        goes_on = self._tracker.at_top(self)
        self.index += 1
        if self.site.may_be_let_go:
            self._count_pass()
        return goes_on

    def end(self, broke: bool) -> None:
        if not self.caught:
            self._tracker.ended(self, broke)
        self.leave(None)

    def leave(self, error: BaseException | None) -> None:
        if RUNNING.top is self:
            RUNNING.top = self.parent
            if self.caught and self.parent and not self.site.may_be_let_go:
                self.parent.caught = self.caught  # The loop around it may now break too.
            try:
                self._tracker.left(self, error or self.caught)
            finally:
                self.caught = None
                del self.frame, self.iterable, self.iterator  # A loader's workers end with these.

    def _count_pass(self) -> None:
        site, now = self.site, time.monotonic()
        site.passes, site.seconds = site.passes + 1, site.seconds + now - self._began
        self._began = now
        is_hot = site.passes >= _HOT_PASSES and site.seconds < site.passes * _HOT_PASS_S
        if is_hot and not site.has_inner_training:
            setattr(self._sites, f"loop_{self._number}", False)
            # `chain` calls `iter` once more, which may start a script's own iterator again.
            self._is_let_go = type(self.iterator).__module__ in ("builtins", "itertools")


class Sites:
    """A module's `__resil__`."""

    def __init__(self, module: str, file: str, marked: Iterable[Marked]) -> None:
        self.module = module
        self.by_number = [
            Site(f"{module}:{loop.name}", file, loop.line, not loop.looks_like_training)
            for loop in marked
        ]
        for number in range(len(self.by_number)):
            setattr(self, f"loop_{number}", True)

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle sends a function with its globals, perhaps to where resil is not."""
        return SimpleNamespace, (), {f"loop_{n}": False for n in range(len(self.by_number))}

    def is_heard(self) -> bool:
        if is_under_compile() or current_capture():
            return False
        return RUNNING.is_here() and RUNNING.get_tracker() is not None

    def enter(self, number: int) -> Loop:
        return Loop(self, number, sys._getframe(1))

    def iterate(self, iterable: Iterable[Any]) -> Iterator[Any]:
        loop = RUNNING.top
        assert loop
        loop.iterable, loop.iterator = iterable, iter(iterable)
        return chain.from_iterable(loop.items())

    def tick(self) -> bool:
        assert RUNNING.top
        return RUNNING.top.tick()

    def note_caught(self) -> None:
        """If this pass turns out to be the loop's last, the error is taken for the cause."""
        error = sys.exc_info()[1]
        if RUNNING.top and RUNNING.is_here() and not isinstance(error, StopIteration):
            RUNNING.top.caught = error

    def end(self, number: int, broke: bool) -> None:
        loop = RUNNING.top
        if loop and loop.site is self.by_number[number] and loop.frame is sys._getframe(1):
            loop.end(broke)


never_compile(is_under_compile)
never_compile(Sites.is_heard)
