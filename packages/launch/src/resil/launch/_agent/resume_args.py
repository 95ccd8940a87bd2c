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
        self._suspect: _Match | None = None  # stays passed over until it is rewritten

    def choose(self) -> str | None:
        matches = self._matches()
        self._newest_then = matches[:1]
        self._chosen = next((m for m in matches if m != self._suspect), next(iter(matches), None))
        return self._chosen.path if self._chosen else None

    def has_moved_on(self) -> bool:
        """A match has been written since the last choice: progress, however it was made."""
        return self._matches()[:1] != self._newest_then

    def died_before_progress(self, will_restart: bool) -> None:
        """A crash during a save leaves a torn file as the newest. Two in a row are unlikely,
        so after going back once, going further would only lose work."""
        matches = self._matches()
        if len(matches) < 2 or self._chosen != matches[0]:
            return
        newest, before = matches[0].path, matches[1].path
        if will_restart:
            self._suspect = self._chosen
            _log.warning("no step was made from %s; going back to %s", newest, before)
        else:
            _log.warning(
                "no step was made from %s; if it is damaged, --max-restarts 1 goes back to %s",
                newest,
                before,
            )

    def _matches(self) -> list[_Match]:
        """The newest first. Coarse clocks make ties, in which step-10 is newer than step-9."""
        matches = []
        for path in glob.glob(self._pattern, recursive=True):
            with suppress(OSError):
                matches.append(_Match(os.stat(path).st_mtime_ns, path))
        return sorted(matches, key=lambda m: (m.modified_ns, _natural(m.path)), reverse=True)


def _natural(text: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)
