"""Keep what has been worked out from a source file, so that the next start need not parse it.

Entries go by the file's contents, so that copies of a project share them. They have bytecode in
them, and so are read only from a folder that nobody else can write.
"""

from __future__ import annotations

import marshal
import os
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib.util import source_hash
from pathlib import Path
from typing import TypeVar, cast

from resil.core.ipc.remarks import log_once

Value = TypeVar("Value")

_CHECKSUM_BYTES = 4
_LIFETIME_S = 30 * 24 * 3600.0


class SourceCache:
    def __init__(self, owner: str) -> None:
        """`owner` is the file whose code, with that of the files beside it, works things out."""
        self._owner = Path(owner)
        self._is_opened = self._can_read = self._can_write = self._is_pruned = False
        self._folder = self._version = ""

    def get(self, kind: str, source: bytes, work_out: Callable[[], Value]) -> Value:
        """`work_out` may depend on the source alone, and must return what `marshal` can store."""
        if not self._is_opened:
            self._open()
        file = f"{self._folder}/{source_hash(source).hex()}-{self._version}.{kind}"
        if self._can_read and (stored := _read(file)):
            return cast("Value", marshal.loads(stored))
        value = work_out()
        if self._can_write:
            try:
                self._prune_once()
                _write_atomic(file, marshal.dumps(value))  # type: ignore[arg-type]
            except OSError as error:
                self._can_write = False
                self._say_it_is_of_no_use(error.strerror)
        return value

    def _open(self) -> None:
        self._is_opened = True
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        # What watches the files that a script reads passes over any folder with this last name.
        self._folder = os.path.abspath(os.path.join(home, "resil", "__pycache__"))
        try:
            self._version = _version_of(self._owner)
            if not os.path.isdir(self._folder):
                os.makedirs(self._folder, 0o700, exist_ok=True)
            status = os.stat(self._folder)
        except OSError as error:
            self._say_it_is_of_no_use(error.strerror)
            return
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            self._say_it_is_of_no_use("another user can write there")
        else:
            self._can_read = self._can_write = True

    def _say_it_is_of_no_use(self, reason: str | None) -> None:
        log_once(
            f"cannot keep a cache in {self._folder} ({reason}), so a large project is slow to "
            "start; set XDG_CACHE_HOME to a folder of your own",
            topic="source-cache",
        )

    def _prune_once(self) -> None:
        """Each edit of a file leaves an entry behind. One that is still in use is made again."""
        if self._is_pruned:
            return
        self._is_pruned = True
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # Another rank has come first.
                    if time.time() - entry.stat().st_mtime > _LIFETIME_S:
                        os.unlink(entry.path)


def _version_of(owner: Path) -> str:
    """Any edit of that code, and any other Python, has entries of its own."""
    files = sorted(owner.parent.glob(f"*{owner.suffix}"))
    python = f"{sys.version} {sys.flags.optimize}".encode()
    return source_hash(python + b"".join(file.read_bytes() for file in files)).hex()


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "big")


def _read(file: str) -> bytes | None:
    """An entry that is missing, unreadable or damaged is simply worked out again."""
    try:
        with open(file, "rb", buffering=0) as stream:
            entry = stream.readall()
    except OSError:
        return None
    checksum, data = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return data if checksum == _checksum(data) else None


def _write_atomic(file: str, data: bytes) -> None:
    """There is no fsync, which would take longer than the parsing. The checksum stands in for it.

    A standby worker knows by this function's name, which is Python's own, that it does no harm.
    """
    draft = f"{file}.{os.urandom(4).hex()}.partial"
    try:
        with open(draft, "wb") as stream:
            stream.write(_checksum(data) + data)
        os.replace(draft, file)
    except OSError:
        Path(draft).unlink(missing_ok=True)
        raise
