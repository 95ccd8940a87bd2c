"""A directory on a file system: a lock keeps other jobs out, and a rename commits."""

import io
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from resil.checkpoint._disk import stored
from resil.checkpoint._disk.directory import MEETING, Create, Directory
from resil.checkpoint._disk.stored import StoredCheckpoint
from resil.checkpoint._errors import CheckpointError
from resil.core.storage.claims import Claim, is_claimed_here
from resil.core.storage.stores import names_in
from resil.core.storage.stores.fence import ReplacedError
from resil.core.system.files import commit, make_private_folder, sync
from resil.core.text import short_path

_log = logging.getLogger("resil.checkpoint")

_DEBRIS = re.compile(r"\.step-[0-9.]+(upload-[0-9a-f]{8})?\.[0-9a-f]{8}\.partial")
_MOST_CACHED_BYTES = 1 << 25


class _PassingFile(io.FileIO):
    """A file that only passes through the page cache.

    Filling new pages takes longer than the rest of a save, and pushes the script's data out.
    """

    _cached = 0

    def write(self, data: Any) -> int:
        written = super().write(memoryview(data)[:_MOST_CACHED_BYTES])
        self._cached += written
        if self._cached >= _MOST_CACHED_BYTES:
            self._cached = 0
            # Linux starts to write the new pages, and frees those that are on the disk already.
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return written


@contextmanager
def files_in(draft: Path) -> Iterator[Create]:
    @contextmanager
    def create(name: str) -> Iterator[BinaryIO]:
        with io.BufferedWriter(_PassingFile(draft / name, "w")) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    # Listing the parent makes an NFS client look again.
    if not (draft.is_dir() or draft.name in names_in(draft.parent)):
        raise CheckpointError(
            f"cannot see the folder that rank 0 made in {short_path(draft.parent)}; "
            "all nodes must share that directory"
        )
    yield create


class DiskDirectory(Directory):
    path: Path

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._claim: Claim | None = None

    def lock(self) -> str:
        if is_claimed_here(self.path / ".lock"):
            raise CheckpointError(
                f"{short_path(self.path)} is open in another Checkpointer; close that one first"
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._claim = claim = Claim(self.path / ".lock")
        except OSError as error:
            if self.path.is_dir() and stored.list_checkpoints(self.path):
                return "read-only"  # A restore still works, and a save will say what is wrong.
            raise CheckpointError(
                f"cannot write {short_path(self.path)} ({error.strerror}); name another directory"
            ) from None
        self._take(claim)
        with suppress(OSError):  # A full disk must not prevent a restore.
            if not os.pread(claim.fd, 1, 0):
                os.write(claim.fd, os.urandom(8).hex().encode())
            for path in self.path.iterdir():
                if _DEBRIS.fullmatch(path.name) and not path.is_symlink():
                    self.discard(path.name)
                elif path.name.startswith(MEETING) and time.time() - path.stat().st_mtime > 3600:
                    shutil.rmtree(path)
        return os.pread(claim.fd, 16, 0).hex()

    def unlock(self) -> None:
        if self._claim:
            self._claim.close()

    def checkpoints(self) -> list[StoredCheckpoint]:
        return stored.open_checkpoints(self.path, names_in(self.path))

    def new_draft(self, step: int) -> str:
        self._refuse_if_replaced()
        self.path.mkdir(parents=True, exist_ok=True)
        draft = _debris_name(stored.next_name(os.listdir(self.path), step))
        make_private_folder(self.path / draft)  # The state may hold a token.
        return draft

    def writing_into(self, draft: str) -> AbstractContextManager[Create]:
        return files_in(self.path / draft)

    def commit(self, draft: str, step: int, manifest: str) -> Path:
        with self.writing_into(draft) as create, create(stored.MANIFEST) as file:
            file.write(manifest.encode())
        self._refuse_if_replaced()
        target = self.path / stored.next_name(os.listdir(self.path), step)
        commit(self.path / draft, target)
        sync(self.path.parent)  # The directory itself may be new.
        self.damaged.discard(target.name)
        return target

    def discard(self, draft: str) -> None:
        with suppress(OSError):
            for name in filter(stored.OUR_FILE.fullmatch, os.listdir(self.path / draft)):
                (self.path / draft / name).unlink()
            (self.path / draft).rmdir()

    def prune(self, newest: StoredCheckpoint, keep: int) -> None:
        for outdated in self._outdated(self.checkpoints(), newest, keep):
            name = outdated.name
            self.discard((self.path / name).rename(self.path / _debris_name(name)).name)

    def _set_aside(self, checkpoint: StoredCheckpoint) -> str:
        name = f"set-aside-{checkpoint.path.name}-{os.urandom(2).hex()}"
        (self.path / checkpoint.path.name).rename(self.path / name)
        sync(self.path)
        return name

    def _refuse_if_replaced(self) -> None:
        if self._claim and self._claim.is_lost:
            raise ReplacedError(
                f"a later job has taken over {short_path(self.path)} while this one showed no sign "
                "of life; if both should run, give each its own directory"
            )

    def _take(self, claim: Claim) -> None:
        try:
            is_ours = claim.take()
        except OSError as error:
            problem = f"cannot lock {short_path(self.path)} ({error.strerror})"
            _log.warning("%s: make sure that no other job writes it", problem)
            return
        if not is_ours:
            raise CheckpointError(
                f"another job is writing {short_path(self.path)}; give each job its own directory"
            )


def _debris_name(name: str) -> str:
    return f".{name}.{os.urandom(4).hex()}.partial"
