"""What keeps a resume from being exact, and when that is refused. See docs/design/data.md."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from functools import cache
from types import TracebackType
from weakref import WeakSet

from resil.checkpoint._errors import ResumeError
from resil.core import ExitStatus
from resil.core.ipc.link import launcher_link
from resil.core.ipc.remarks import log_once, report_unprotected
from resil.core.system.environment import RESUME_ANYWAY_VARIABLE

_with_news: WeakSet[Flaws] = WeakSet()  # These have a flaw that the user has not heard of.


class Flaws:
    """The flaws of one object, such as a loader.

    A problem is worded to follow the object's name. It says what is wrong, and then what to do.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_in_mid_pass: Callable[[], bool] = lambda: False
        self._lasting: list[str] = []
        self._of_this_pass: list[str] = []
        self._objections: list[str] = []
        self._reported: set[str] = set()
        self._refusal: str | None = None
        self._look: Callable[[], None] | None = None

    def note(self, problem: str) -> None:
        """No state from now on can be resumed exactly."""
        self._add(self._lasting, problem)

    def note_for_this_pass(self, problem: str) -> None:
        """A state from the middle of this pass cannot be resumed exactly. One from its end can."""
        self._add(self._of_this_pass, problem)

    def object_to(self, problem: str) -> None:
        """The script should be mended, though the present state can still be resumed."""
        self._add(self._objections, problem)

    def keep_looking(self, look: Callable[[], None]) -> None:
        """Have `look` called between steps, to note a flaw that shows in another process."""
        self._look = look
        _with_news.add(self)

    def begin_pass(self) -> None:
        self._of_this_pass = []

    def to_save(self, *, is_in_mid_pass: bool) -> list[str]:
        """Return the problems to store with a state, for `refuse_saved`."""
        self.repeat_refusal()
        if self._look:
            self._look()
        problems = self._in_force(is_in_mid_pass)
        for problem in problems:
            self._report(problem)
        return problems

    def refuse_saved(self, problems: Iterable[str]) -> None:
        """Call this first in a restore."""
        self._refusal, self._of_this_pass = None, []
        for problem in problems:
            self.refuse(problem)

    def refuse(self, problem: str) -> None:
        """Raise ResumeError, unless the user has said to go on regardless."""
        if _may_go_on():
            log_once(f"{self.name} {problem}. Going on, as {_override()} says")
        else:
            self._refusal = f"{self.name} {problem}. {_override()} goes on regardless"
            self.repeat_refusal()

    def repeat_refusal(self) -> None:
        """A loop may catch all that its loader raises. It must not train or save after that."""
        if self._refusal:
            if not launcher_link():
                _show_refusals_without_traceback()
            raise ResumeError(self._refusal)

    def act_on_news(self, *, may_refuse: bool) -> None:
        if self._look:
            self._look()
        problems = self._in_force(bool(self._of_this_pass) and self.is_in_mid_pass())
        if may_refuse and (problems or self._objections):
            _with_news.discard(self)
            for problem in (*problems, *self._objections):
                self.refuse(problem)
                self._reported.add(problem)
        for problem in problems:
            self._report(problem)
        for problem in set(self._objections) - self._reported:
            self._reported.add(problem)
            log_once(f"{self.name} {problem}")
        # A pass's flaw waits for a step in the middle of that pass.
        is_waiting = self._look and not (self._lasting or self._of_this_pass)
        if self._reported.issuperset(self._of_this_pass) and not is_waiting:
            _with_news.discard(self)

    def _in_force(self, is_in_mid_pass: bool) -> list[str]:
        return self._lasting + (self._of_this_pass if is_in_mid_pass else [])

    def _add(self, problems: list[str], problem: str) -> None:
        if problem not in problems:
            problems.append(problem)
            if problem not in self._reported:
                _with_news.add(self)

    def _report(self, problem: str) -> None:
        if problem not in self._reported:
            self._reported.add(problem)
            when = "" if problem in self._lasting else " in the middle of a pass"
            report_unprotected(
                f"a resume{when} will be refused, as {self.name} {problem}. "
                f"{_override()} goes on regardless",
                is_lasting=True,
            )


def act_on_new_flaws(*, may_refuse: bool) -> None:
    """Call this between two steps. A flaw that it does not refuse is reported, once."""
    if _with_news:
        for flaws in list(_with_news):
            flaws.act_on_news(may_refuse=may_refuse)


def _may_go_on() -> bool:
    return os.environ.get(RESUME_ANYWAY_VARIABLE, "") not in ("", "0")


def _override() -> str:
    return "--resume-anyway" if launcher_link() else f"{RESUME_ANYWAY_VARIABLE}=1"


@cache
def _show_refusals_without_traceback() -> None:
    """If the script does not catch a refusal, end as the launcher would."""
    earlier_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, tb: TracebackType | None) -> None:
        if isinstance(error, ResumeError):
            sys.stderr.write(f"resil will not resume: {error}\n")
            if not hasattr(sys, "ps1"):  # An interactive session stays open.
                raise SystemExit(ExitStatus.USAGE.value)
        else:
            earlier_hook(kind, error, tb)

    sys.excepthook = hook
