"""Choose the checkpoint that `--resume-args` points a script at."""

import glob
import logging
import os
import re
from contextlib import suppress
from typing import NamedTuple

_log = logging.getLogger("resil.launch")


class _Match(NamedTuple):
    modified_ns: int
    path: str


class ResumePoint:
    def __init__(self, pattern: str) -> None:
        self._pattern = os.path.expanduser(pattern)
        self._chosen: _Match | None = None
        self._newest_then: list[_Match] = []
        self._suspect: _Match | None = None  # It is passed over until it is rewritten.

    def choose(self) -> str | None:
        matches = self._matches()
        self._newest_then = matches[:1]
        self._chosen = next((m for m in matches if m != self._suspect), next(iter(matches), None))
        return self._chosen.path if self._chosen else None

    def has_moved_on(self) -> bool:
        """Whether a match was written since the last choice, which counts as progress."""
        return self._matches()[:1] != self._newest_then

    def roll_back(self) -> None:
        """Pass over the newest match, which a crash during a save may have torn."""
        if steps := self._step_back():
            self._suspect = self._chosen
            _log.warning("no step was made from %s; going back to %s", *steps)

    def suggest_rolling_back(self) -> None:
        if steps := self._step_back():
            hint = "if it is damaged, --max-restarts 1 goes back to"
            _log.warning("no step was made from %s; %s %s", steps[0], hint, steps[1])

    def _step_back(self) -> tuple[str, str] | None:
        """Two torn files in a row are unlikely, so going back further would only lose work."""
        matches = self._matches()
        can_go_back = len(matches) >= 2 and self._chosen == matches[0]
        return (matches[0].path, matches[1].path) if can_go_back else None

    def _matches(self) -> list[_Match]:
        """List the matches, newest first. If their times are equal, step-10 beats step-9."""
        matches = []
        for path in glob.glob(self._pattern, recursive=True):
            with suppress(OSError):
                matches.append(_Match(os.stat(path).st_mtime_ns, path))
        return sorted(matches, key=lambda m: (m.modified_ns, _natural(m.path)), reverse=True)


def _natural(text: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)
