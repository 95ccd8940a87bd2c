"""Keep what `torch.compile` has made in the run folder, for a requeue or a new node.

torch's own cache stays on the local disk, because its many small files and locks are not safe
to share over NFS. One file, which one rank replaces whole, is.
"""

import functools
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from resil.core.environment import RUN_DIR_VARIABLE
from resil.core.files import replacing
from resil.core.logs import unless_stalled

FILE = "compile-cache.bin"

_QUIET_S = 1.0  # A model is compiled in many pieces, and the file is written once they pause.


def install(dynamo: Any) -> None:
    cache = _Cache(Path(os.environ.get(RUN_DIR_VARIABLE, os.devnull), FILE))
    load_once = functools.cache(cache.load)
    dynamo.on_compile_start(lambda *_: load_once())
    dynamo.on_compile_end(lambda *_: cache.save_soon())


class _Cache:
    """It only saves time, so nothing that goes wrong here may reach the script."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._size = 0
        self._timer: threading.Timer | None = None

    def load(self) -> None:
        with suppress(Exception):
            if artifacts := unless_stalled(self._read, self._file):
                sys.modules["torch"].compiler.load_cache_artifacts(artifacts)

    def save_soon(self) -> None:
        if os.environ.get("RANK") != "0":
            return
        with suppress(Exception):
            artifacts, _ = sys.modules["torch"].compiler.save_cache_artifacts()
            if len(artifacts) > self._size:
                if self._timer:
                    self._timer.cancel()
                self._size = len(artifacts)
                self._timer = threading.Timer(_QUIET_S, self._write, [artifacts])
                self._timer.name, self._timer.daemon = "resil-compile-cache", True
                self._timer.start()

    def _read(self) -> bytes | None:
        with self._file.open("rb") as file:
            status = os.fstat(file.fileno())
            # It holds code, so nobody else may have been able to write it.
            is_ours = status.st_uid == os.getuid() and not status.st_mode & 0o022
            return file.read() if is_ours else None

    def _write(self, artifacts: bytes) -> None:
        with suppress(OSError), replacing(self._file) as draft:
            draft.touch(0o600)
            draft.write_bytes(artifacts)
