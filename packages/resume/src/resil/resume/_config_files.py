"""Note the config files that a script reads, so that a resume can tell that one was edited."""

import os
import re
import zlib
from contextlib import suppress
from typing import Any

from resil.core.hooks.audit import audited_frame, on_audit_events
from resil.core.text import is_library

_CONFIG = re.compile(r"\.(ya?ml|jsonc?|json5|jsonnet|toml|ini|cfg|conf|gin|py)$", re.IGNORECASE)
# These differ between machines. A project may well lie in /usr/src/app, and its config in /etc.
_NOT_THE_USERS = re.compile(
    r"^/(proc|sys|usr/(local/)?(lib\w*|share|cuda[^/]*))/|/\.(cache|resil)/"
    r"|/(checkpoint|fit|step)-\d+/"  # A callback may keep its state outside the run's folder.
    r"|^/etc/([^/]*\.conf$|.*\.d/|(fonts|slurm|ssl|python[^/]*)/)"
)
_LARGEST = 1 << 20  # A larger file is data.


class ConfigFiles:
    def __init__(self, state_folder: str) -> None:
        self._state_folder = os.path.join(os.path.abspath(state_folder), "")
        self.digests: dict[str, int] = {}
        self._written: set[str] = set()
        self._is_reading = False
        self._start_folder = os.getcwd()
        on_audit_events(("open", "os.rename"), self._audit)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if self._is_reading:
            return
        given = args[event == "os.rename"]
        if not isinstance(given, str | os.PathLike) or not _CONFIG.search(path := str(given)):
            return
        path = os.path.abspath(path)
        if path.startswith(self._state_folder):
            return
        name = path.removeprefix(self._start_folder + os.sep)
        if event == "os.rename" or args[2] & (os.O_WRONLY | os.O_RDWR):
            self._written.add(path)
            self.digests.pop(name, None)
        elif not (path in self._written or name in self.digests or _is_no_setting(path)):
            self._is_reading = True
            with suppress(OSError):
                if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST:
                    self.digests[name] = _digest_of(path)
            self._is_reading = False


def _is_no_setting(path: str) -> bool:
    """Python code counts only if the script opens it itself, as for `exec`."""
    is_code = path.endswith(".py") and is_library(audited_frame().f_code.co_filename)
    return is_code or is_library(path) or bool(_NOT_THE_USERS.search(path))


def _digest_of(path: str) -> int:
    """Comments, blank lines and the way that an editor saves make no difference."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = (line.rstrip() for line in file if line.strip()[:1] not in ("", "#"))
        return zlib.crc32("\n".join(lines).encode())
