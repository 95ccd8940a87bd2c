import logging
import operator
import os
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from resil.checkpoint._disk.directory import Directory
from resil.checkpoint._disk.saver import Saver
from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._memory.snapshots import Snapshots
from resil.checkpoint._peers import Peers
from resil.checkpoint._restoring import restore_newest
from resil.checkpoint._state.state import State
from resil.core import UsageError, parse_duration
from resil.core.environment import redirected
from resil.core.ipc.link import record_event
from resil.core.text import Duration
from resil.timers import section

_log = logging.getLogger("resil.checkpoint")


class Checkpointer:
    """Saves and restores a run exactly. All ranks must make the same calls, in the same order.

    Args:
        directory: The folder for this run's checkpoints. All nodes must be able to see it.
        state: What to save, by name. A value can be anything with `state_dict` and
            `load_state_dict`, a tensor, a random generator, an `Epochs`, or a dict of plain values.
        keep: How many checkpoints stay on disk.
        per_rank: The names in `state` whose tensors differ between ranks. Random generators,
            loaders and buffers are always saved for each rank, and need not be named.
        overhead: The share of training time that `snapshot` may take. 0 turns snapshots off.
        timeout: How long a rank waits for the others, and the hang limit of a save or restore.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        keep: int = 3,
        per_rank: Collection[str] = (),
        overhead: float = 0.05,
        timeout: Duration = "30m",
    ) -> None:
        if "://" in str(directory) or not os.fspath(directory):
            raise UsageError(f"directory must be a folder on a file system, not {directory!r}")
        if not isinstance(keep, int) or keep < 1:
            raise UsageError(f"keep must be a whole number from 1 up, not {keep!r}")
        if not isinstance(overhead, int | float) or not 0 <= overhead <= 1:
            raise UsageError(f"overhead is a share from 0 to 1, as in 0.05, not {overhead!r}")
        self._timeout_s = parse_duration(timeout)
        if not self._timeout_s:
            raise UsageError("timeout must be above 0")
        self.directory = redirected(Path(directory).expanduser().resolve())
        self._state = State(state, per_rank)
        self._keep = keep
        self._overhead = overhead
        self._undo: ExitStack | None = None
        self._may_go_back = False

    def __enter__(self) -> "Checkpointer":
        self._open()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and self._undo and not self._saver.has_all_ranks():
            _log.warning("the other ranks have not joined the last save; not waiting for it")
            return  # The writer thread still needs the memory and the lock.
        try:
            self.close()
        except CheckpointError as failure:
            if error is None or isinstance(error, SystemExit):
                raise
            _log.warning("%s", failure)  # The script's own exception is the root cause.

    def restore(self) -> int:
        """Load the newest step that is whole on every rank, and return it. A new run gets 0."""
        self.wait()
        began = time.monotonic()
        with section("restore", self._timeout_s):
            restored = restore_newest(self._state, self._folder, self._snapshots, self._peers)
        self._saver.may_go_back = True
        if self._peers.rank == 0:
            seconds = time.monotonic() - began
            record_event("restore", step=restored.step, source=restored.source, seconds=seconds)
            if restored.description:
                _log.warning("resuming after step %d, from %s", restored.step, restored.description)
        return restored.step

    def save(self, step: int) -> None:
        """Copy the state, and write it to disk in the background, as the checkpoint of `step`.

        This first waits for the previous save, and raises CheckpointError if that one failed.
        """
        step, began = _checked(step), time.monotonic()
        self.wait()
        with section("save", self._timeout_s):
            self._snapshots.note_save()
            self._saver.start(step, began)

    def snapshot(self, step: int) -> bool:
        """Copy the state to memory that outlives this process. Call it after every step.

        Returns False if the snapshot was skipped, to keep within `overhead` or for want of memory.
        Without `resil launch`, which holds that memory, every snapshot is skipped.
        """
        self._open()
        return self._snapshots.offer(_checked(step))

    def wait(self) -> None:
        """Wait until the last save has reached the disk. Raises CheckpointError if it failed."""
        self._open()
        with section("save", self._timeout_s):
            self._saver.wait()

    def close(self) -> None:
        """Wait for the last save and release the directory, as leaving the `with` block does."""
        if self._undo:
            try:
                self.wait()
            except CheckpointError:
                self._release()
                raise
            # This is no `finally`: after a Ctrl-C, the writer still needs its memory and the lock.
            self._release()

    def _release(self) -> None:
        undo, self._undo = self._undo, None
        if undo:
            self._may_go_back = self._saver.may_go_back
            undo.close()

    def _open(self) -> None:
        if self._undo:
            return
        with ExitStack() as undo:
            self._peers = peers = Peers(self._timeout_s)
            undo.callback(peers.close)
            self._folder = Directory(self.directory)
            undo.callback(self._folder.unlock)
            ids = peers.from_rank_0(lambda: (self._folder.lock(), os.urandom(4).hex()))
            directory_id, session = ids
            self._saver = Saver(self._state, self._folder, Peers(self._timeout_s), self._keep)
            self._saver.may_go_back = self._may_go_back
            undo.callback(self._saver.close)
            owner = f"{directory_id}:{self.directory}"
            self._snapshots = Snapshots(self._state, peers, owner, session, self._overhead)
            undo.callback(lambda: self._snapshots.close(self._saver.saved_step))
            self._undo = undo.pop_all()


def _checked(step: Any) -> int:
    with suppress(TypeError):
        if 0 <= (number := operator.index(step)) < 10**18:  # A folder's name has 18 digits at most.
            return number
    raise UsageError(f"step must be a whole number from 0 up, not {step!r}")
