"""Keep what `torch.compile` has made in the run folder, for a requeue or a new node.

torch's own cache stays on the local disk, because its many small files and locks are not safe
to share over NFS. A single file, which one rank replaces whole, is.
"""

import functools
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from resil.core.ipc.remarks import optional_work
from resil.core.system.environment import RUN_DIR_VARIABLE
from resil.core.system.files import replacing
from resil.core.system.gpu import own_gpu
from resil.core.system.logs import unless_stalled

_FILES = "compile-cache*.bin"
_QUIET_S = 1.0  # A model is compiled in many pieces, and the file is written once they pause.


def install(dynamo: ModuleType) -> None:
    cache = _Cache()
    load_once = functools.cache(cache.load)
    dynamo.on_compile_start(lambda *_: load_once())
    dynamo.on_compile_end(lambda *_: cache.save_soon())


def delete_from(run_folder: Path) -> None:
    for file in run_folder.glob(_FILES):
        file.unlink(missing_ok=True)


class _Cache:
    """It only saves time, so nothing that goes wrong here may reach the script."""

    def __init__(self) -> None:
        self._count = 0
        self._timer: threading.Timer | None = None

    @functools.cached_property
    def _file(self) -> Path:
        """The compiler's keys have the GPU's index in them, so each index has a file."""
        name = _FILES.replace("*", f"-{index}" if (index := own_gpu()) else "")
        return Path(os.environ.get(RUN_DIR_VARIABLE, os.devnull), name)

    def load(self) -> None:
        with optional_work("cannot load the compiler's cache, so the model is compiled anew"):
            if data := unless_stalled(functools.partial(read_if_ours, self._file), self._file):
                sys.modules["torch"].compiler.load_cache_artifacts(data)

    def save_soon(self) -> None:
        with optional_work("cannot save the compiler's cache, so another node will compile anew"):
            if os.environ.get("GROUP_RANK" if own_gpu() else "RANK") != "0":
                return
            # What `save_cache_artifacts` returns at a second call loads only that call's graphs,
            # and the script may want to call it itself. So this uses the private class behind it.
            manager = sys.modules["torch.compiler._cache"].CacheArtifactManager
            artifacts = list(manager._seen_artifacts)  # noqa: SLF001
            if len(artifacts) == self._count:
                return
            with manager.with_fresh_cache():
                for artifact in artifacts:
                    manager._new_cache_artifacts[artifact.type()].append(artifact)  # noqa: SLF001
                data, _ = manager.serialize()
            if self._timer:
                self._timer.cancel()
            self._count = len(artifacts)
            self._timer = threading.Timer(_QUIET_S, self._write, [data])
            self._timer.name, self._timer.daemon = "resil-compile-cache", True
            self._timer.start()

    def _write(self, data: bytes) -> None:
        with suppress(OSError), replacing(self._file) as draft:
            draft.touch(0o600)
            draft.write_bytes(data)


def read_if_ours(file: Path) -> bytes | None:
    """It holds code, so nobody else may have been able to write it."""
    with file.open("rb") as stream:
        status = os.fstat(stream.fileno())
        is_ours = status.st_uid == os.getuid() and not status.st_mode & 0o022
        return stream.read() if is_ours else None
