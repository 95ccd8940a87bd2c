"""Keep a job that has been replaced away from its successor's folder. A store has no locks.

Each job takes a number when it starts, and says so when it first writes. From then on, jobs with
lower numbers refuse to write or delete. A job that only reads therefore disturbs nobody.
"""

from __future__ import annotations

import os
import re
import threading
from contextlib import suppress
from typing import NamedTuple

from resil.core._errors import ResilError
from resil.core.storage.stores import Location, Url, names_in, write_whole
from resil.core.storage.stores.requests import StoreError, waiting_out_outages
from resil.core.system.environment import LAUNCH_VARIABLE, STATE_DIR_VARIABLE

JOBS = ".jobs"
_MARK = re.compile(r"(\d{6,18})\.([\w-]+)\.(started|writes)")
_NOTE_LIMIT_S = 5.0


class ReplacedError(ResilError):
    """A later job has taken the folder over."""


class _Mark(NamedTuple):
    number: int
    job: str
    state: str


class Fence(NamedTuple):
    folder: Location
    job: str

    @classmethod
    def around(cls, folder: Location, part: str = "") -> Fence:
        """A job is one launch, with all its attempts. Each `part` of it counts as a job."""
        launch = os.environ.get(LAUNCH_VARIABLE)
        run = Url(os.environ.get(STATE_DIR_VARIABLE, ""))
        if launch and isinstance(folder, Url) and folder.is_relative_to(run):
            return cls(run, launch)
        return cls(folder, f"{launch}{part}" if launch else os.urandom(8).hex())

    def join(self) -> None:
        """This shows that the folder can be listed and written, and its files deleted."""
        if not self._ours(marks := self._marks()):
            if isinstance(self.folder, Url):  # On a mount, a refused deletion raises anyway.
                (self.folder / JOBS / "probe").check_that_it_can_be_deleted()
            number = max((mark.number for mark in marks), default=0) + 1
            self._put(_Mark(number, self.job, "started"))
            marks = self._marks()
        self._refuse_if_replaced(marks)

    def check(self) -> None:
        """Call this before a write, and between listing what to delete and deleting it."""
        ours = self._refuse_if_replaced(self._marks())
        if ours.state != "writes":
            self._put(ours._replace(state="writes"))
            self._refuse_if_replaced(self._marks())

    def _refuse_if_replaced(self, marks: list[_Mark]) -> _Mark:
        if not (ours := self._ours(marks)):
            raise ReplacedError(f"{self.folder} was deleted while this job used it")
        if any(mark > ours for mark in marks if mark.state == "writes"):
            raise ReplacedError(
                f"a later job has taken over {self.folder}, so this one leaves it alone; if both "
                "should run, give each its own folder or URL"
            )
        return ours

    def _ours(self, marks: list[_Mark]) -> _Mark | None:
        return max((mark for mark in marks if mark.job == self.job), default=None)

    def _marks(self) -> list[_Mark]:
        matches = filter(None, map(_MARK.fullmatch, names_in(self.folder / JOBS)))
        return [_Mark(int(match[1]), match[2], match[3]) for match in matches]

    def _put(self, mark: _Mark) -> None:
        write_whole(self.folder / JOBS / f"{mark.number:06d}.{mark.job}.{mark.state}", b"\n")


def write_in_passing(file: Url, data: bytes, *, is_last: bool = False) -> None:
    """Upload what a run can do without. Only an exit waits, briefly, and a failure is let go."""

    def write() -> None:
        with suppress(StoreError, ReplacedError), waiting_out_outages(_NOTE_LIMIT_S):
            Fence.around(file.parent).check()
            write_whole(file, data)

    thread = threading.Thread(target=write, name="resil-store", daemon=True)
    thread.start()
    thread.join(_NOTE_LIMIT_S if is_last else 0)
