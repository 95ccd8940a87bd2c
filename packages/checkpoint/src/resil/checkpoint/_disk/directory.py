"""The folder of a run's checkpoints, wherever it is. Only rank 0 locks, commits and deletes."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from resil.checkpoint._disk import stored
from resil.checkpoint._disk.stored import StoredCheckpoint
from resil.core.storage.stores import Location, names_in

_log = logging.getLogger("resil.checkpoint")

MEETING = ".meeting-"  # The nodes of a job that ends meet in a folder whose name begins so.

Create = Callable[[str], AbstractContextManager[BinaryIO]]


class Directory(ABC):
    """A save makes a draft, has every rank write into it, and commits it with its manifest."""

    path: Location
    file_bytes = math.inf  # A rank's share is divided into files of about this size at most.

    def __init__(self) -> None:
        self.damaged: set[str] = set()
        self.verified: set[str] = set()  # A restore in stages checks the bytes only once.

    @abstractmethod
    def lock(self) -> str:
        """Lock the directory, and return an id that changes if it is deleted and made again."""

    @abstractmethod
    def unlock(self) -> None: ...

    @abstractmethod
    def checkpoints(self) -> list[StoredCheckpoint]: ...

    @abstractmethod
    def new_draft(self, step: int) -> str:
        """Return the name of a folder in this one."""

    @abstractmethod
    def writing_into(self, draft: str) -> AbstractContextManager[Create]:
        """Any rank may call this. Once the block is left, the files that it made are durable."""

    @abstractmethod
    def commit(self, draft: str, step: int, manifest: str) -> Location:
        """Turn a draft into a checkpoint, in one move."""

    @abstractmethod
    def discard(self, draft: str) -> None:
        """Delete a draft, now or later. This never raises."""

    @abstractmethod
    def prune(self, newest: StoredCheckpoint, keep: int) -> None:
        """Delete what `_outdated` names, so that a crash leaves no half-deleted checkpoint."""

    @abstractmethod
    def _set_aside(self, checkpoint: StoredCheckpoint) -> str:
        """Hide it from restores without deleting it, and say what it is now."""

    def newest_good_step(self, before: float = math.inf) -> int:
        """Return -1 if no checkpoint is finite and looks whole."""
        for checkpoint in reversed(self.checkpoints()):
            if checkpoint.step < before and not (checkpoint.nonfinite or checkpoint.damage()):
                return checkpoint.step
        return -1

    def would_prune(self, newest: StoredCheckpoint, keep: int) -> bool:
        return any(self._outdated(self.checkpoints(), newest, keep))

    def set_aside_after(self, step: int) -> None:
        """The run goes on from an older step, and a later restore must not undo that."""
        for later in (checkpoint for checkpoint in self.checkpoints() if checkpoint.step > step):
            name, now = later.path.name, self._set_aside(later)
            _log.warning("training goes on from step %d, so %s is now %s", step, name, now)

    def _outdated(
        self, checkpoints: list[StoredCheckpoint], newest: StoredCheckpoint, keep: int
    ) -> Iterator[Location]:
        """Later steps stay: they are damaged, but may be mended.

        One that is not finite or is suspect pushes out only its like, and never counts as kept.
        """
        kept_steps, doubt = {newest.step}, _doubt(newest)
        for old in reversed(checkpoints):
            if old.path == newest.path or old.step > newest.step or doubt not in ("", _doubt(old)):
                continue
            if not _doubt(old) and len(kept_steps) < keep and old.step not in kept_steps:
                if old.path.name not in self.damaged and not old.damage():
                    kept_steps.add(old.step)
            elif isinstance(old.path, Path) and old.path.is_symlink():
                continue  # The user has put it there.
            elif stored.MANIFEST in (names := names_in(old.path)) and stored.are_all_ours(names):
                yield old.path


def _doubt(checkpoint: StoredCheckpoint) -> str:
    return "not finite" if checkpoint.nonfinite else "suspect" if checkpoint.is_suspect else ""
