"""Note the files that a script reads, so that a finished run is not taken for one on new data."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from resil.core.hooks.audit import on_audit_events
from resil.core.text import is_library

_NOT_DATA = re.compile(
    r"^/(proc|sys|dev|etc|run)/|/(\.resil|\.git|__pycache__|fit-\d+)/|\.(pyc?|ckpt|partial)$"
)
_MOST_FILES = 200  # A data set of many small files is known by the first that were read.
_BYTES_AT_EACH_END = 16 << 20  # A larger file is known by its size and its two ends.


class DataFiles:
    def __init__(self, project: Path) -> None:
        self._project = project
        self._digests: dict[str, str | None] = {}
        self._written: set[str] = set()
        on_audit_events(("open", "os.rename"), self._audit)

    def record(self) -> dict[str, str]:
        """Return the digest of each file that has been read so far, as it was when first asked."""
        for path, digest in list(self._digests.items()):
            if digest is None:
                self._digests[path] = _digest_of(Path(path))
        return {
            path.removeprefix(f"{self._project}/"): digest
            for path, digest in list(self._digests.items())
            if digest and path not in self._written
        }

    def changed_since(self, record: Mapping[str, str]) -> list[str]:
        """A file that has gone, or that the script writes itself, does not count."""
        inputs = (name for name in record if str(self._project / name) not in self._written)
        return [
            name for name in inputs if _digest_of(self._project / name) not in ("", record[name])
        ]

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        given = args[1] if event == "os.rename" else args[0]
        if not isinstance(given, str | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(given))
        if _NOT_DATA.search(path) or is_library(path):
            return
        if event == "os.rename" or args[2] & (os.O_WRONLY | os.O_RDWR):
            if len(self._written) < _MOST_FILES or path in self._digests:
                self._written.add(path)
        elif len(self._digests) < _MOST_FILES:
            self._digests.setdefault(path, None)


def _digest_of(path: Path) -> str:
    """Return "" for what is no file, or cannot be read."""
    with suppress(OSError):
        if path.is_file():
            size = path.stat().st_size
            with path.open("rb") as file:
                digest = xxhash.xxh3_64(file.read(_BYTES_AT_EACH_END))
                file.seek(max(size - _BYTES_AT_EACH_END, file.tell()))
                digest.update(file.read())
            return f"{size}-{digest.hexdigest()}"
    return ""
