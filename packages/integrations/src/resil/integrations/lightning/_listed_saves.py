"""Lightning's checkpoints of one fit: list each in the index, and write the callback's own."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from resil.checkpoint.internal import CheckpointError, Source
from resil.core.ipc.link import record_event
from resil.core.ipc.remarks import report_unprotected
from resil.core.text import short_path
from resil.integrations.lightning._internals.loops import Loops
from resil.integrations.lightning._internals.patches import Patches
from resil.integrations.lightning._run_index import RunIndex
from resil.timers import section


class _SaveError(CheckpointError):
    """A save of the callback's own has failed. Every rank raises this at the same call."""


class ListedSaves:
    """Only rank 0 has the index, and only for a run on a disk."""

    def __init__(self, trainer: Any, loops: Loops) -> None:
        self._trainer, self._loops = trainer, loops
        self._index: RunIndex | None = None
        self._saving_to: str | None = None
        self._error: Exception | None = None
        self.last_own_path = Path()

    def open(self, home: Path) -> tuple[str | None, list[Source]]:
        """Return the path of the newest whole checkpoint, and all that the index offers."""
        self._index = RunIndex(home)
        self._index.lock()
        if entry := self._index.newest_whole():
            return entry.path, [Source("native", entry.step, short_path(entry.path))]
        return None, [Source("native", one.step, one.path, flaw) for one, flaw in self._index.lost]

    def close(self) -> None:
        if self._index:
            self._index.close()

    @property
    def last_own_step(self) -> int | None:
        return self._index.last_own_step if self._index else None

    def around_each_save(self, save: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """This wraps `Trainer.save_checkpoint`."""
        self._saving_to, began = os.fspath(filepath), time.monotonic()
        try:
            with section("save", "30m"):
                save(filepath, *args, **kwargs)
        finally:
            self._saving_to = None
        if self._index and not self._error:
            try:
                self._index.link_last(os.fspath(filepath))
            except OSError as error:
                report_unprotected(f"cannot keep a link to {filepath}: {error}", error)
        if self._trainer.is_global_zero and not self._error:
            blocked_s, step = time.monotonic() - began, self._loops.step
            record_event("save", step=step, blocked_s=blocked_s, write_s=0, path=str(filepath))

    def list_this_save(self, token: str, *, is_for_a_stop: bool) -> None:
        """A resume may go on from the checkpoint that is being saved."""
        if not (self._index and self._saving_to):
            return
        try:
            self._index.add(self._saving_to, token, self._loops.step)
        except OSError as error:
            if is_for_a_stop:
                raise
            report_unprotected(f"cannot list {self._saving_to} for resuming: {error}", error)

    def save_as_last(self) -> None:
        """Write the `ModelCheckpoint`'s `last.ckpt`."""
        saver = self._trainer.checkpoint_callback
        name = saver.CHECKPOINT_NAME_LAST + saver.FILE_EXTENSION
        saver.last_model_path = os.path.join(saver.dirpath, name)
        self._trainer.save_checkpoint(saver.last_model_path, weights_only=False)

    def save_own(self) -> None:
        """Write a checkpoint into the run's folder, and read it back. All ranks call this."""
        trainer, strategy = self._trainer, self._trainer.strategy
        path = strategy.broadcast(self._index and self._index.own_path(self._loops.step))
        self.last_own_path, patches = path, Patches()

        def confirm(index: RunIndex) -> None:
            if not index.confirm(path):
                raise OSError("it was not whole when it was read back")

        patches.wrap(strategy.checkpoint_io, "save_checkpoint", self._hold_error)
        try:
            trainer.save_checkpoint(path, weights_only=False)
        finally:
            patches.restore()
        self._hold_error(strategy.checkpoint_io.teardown)  # This waits for asynchronous saves.
        strategy.barrier()
        if self._index and not self._error:
            self._hold_error(confirm, self._index)
        error, self._error = self._error, None
        if problem := strategy.broadcast(error and f"cannot save {short_path(path)}: {error}"):
            raise _SaveError(problem) from error

    def _hold_error(self, action: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """One rank writes, and the others would wait for ever at the barrier after that."""
        try:
            action(*args, **kwargs)
        except (OSError, RuntimeError) as error:  # torch.save raises either on a full disk.
            self._error = self._error or error
