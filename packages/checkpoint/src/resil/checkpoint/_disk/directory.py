"""The folder of a run's checkpoints. Only rank 0 locks it, adds to it and deletes from it."""

import logging
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from resil.checkpoint._disk import stored
from resil.checkpoint._errors import CheckpointError
from resil.core.claims import Claim, is_claimed_here
from resil.core.files import commit, sync
from resil.core.text import short_path

_log = logging.getLogger("resil.checkpoint")

_DEBRIS = re.compile(r"\.step-[0-9.]+\.[0-9a-f]{8}\.partial")
MEETING = ".meeting-"  # The nodes of a job that ends meet in a folder whose name begins so.


class Directory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged: set[str] = set()
        self.verified: set[str] = set()  # A restore in stages checks the bytes only once.
        self._claim: Claim | None = None

    def lock(self) -> str:
        """Lock the directory, and return an id that changes if it is deleted and made again."""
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
                    self.discard(path)
                elif path.name.startswith(MEETING) and time.time() - path.stat().st_mtime > 3600:
                    shutil.rmtree(path)
        return os.pread(claim.fd, 16, 0).hex()

    def unlock(self) -> None:
        if self._claim:
            self._claim.close()

    def new_draft(self, step: int) -> Path:
        self.path.mkdir(parents=True, exist_ok=True)
        draft = self._debris_name(stored.next_name(self.path, step))
        draft.mkdir()
        return draft

    def commit(self, draft: Path, step: int, manifest: str) -> Path:
        """Turn a draft, whose files are already synced, into a checkpoint."""
        (draft / stored.MANIFEST).write_text(manifest)
        sync(draft / stored.MANIFEST)
        target = self.path / stored.next_name(self.path, step)
        commit(draft, target)
        sync(self.path.parent)  # The directory itself may be new.
        self.damaged.discard(target.name)
        return target

    def prune(self, newest: stored.StoredCheckpoint, keep: int) -> None:
        """Delete old checkpoints. Later steps stay: they are damaged, but may be mended.

        One that is not finite or is suspect pushes out only its like, and never counts as kept.
        """
        kept_steps, doubt = {newest.step}, _doubt(newest)
        for old in reversed(stored.list_checkpoints(self.path)):
            if old.path == newest.path or old.step > newest.step or doubt not in ("", _doubt(old)):
                continue
            if not _doubt(old) and len(kept_steps) < keep and old.step not in kept_steps:
                if old.path.name not in self.damaged and not old.damage():
                    kept_steps.add(old.step)
            elif _is_all_ours(old.path):
                # The folder is renamed first, so that a crash leaves no half-deleted checkpoint.
                self.discard(old.path.rename(self._debris_name(old.path.name)))

    def set_aside_after(self, step: int) -> None:
        """The run goes on from an older step, and a later restore must not undo that."""
        for later in (each.path for each in stored.list_checkpoints(self.path) if each.step > step):
            aside = later.rename(later.with_name(f"set-aside-{later.name}-{os.urandom(2).hex()}"))
            _log.warning(
                "training goes on from step %d, so %s is now %s", step, later.name, aside.name
            )
        sync(self.path)

    def discard(self, debris: Path) -> None:
        with suppress(OSError):
            for name in filter(stored.OUR_FILE.fullmatch, os.listdir(debris)):
                (debris / name).unlink()
            debris.rmdir()

    def _debris_name(self, name: str) -> Path:
        return self.path / f".{name}.{os.urandom(4).hex()}.partial"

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


def _doubt(checkpoint: stored.StoredCheckpoint) -> str:
    return "not finite" if checkpoint.nonfinite else "suspect" if checkpoint.is_suspect else ""


def _is_all_ours(folder: Path) -> bool:
    if folder.is_symlink() or not (folder / stored.MANIFEST).is_file():
        return False
    return all(stored.OUR_FILE.fullmatch(name) for name in os.listdir(folder))
