"""The adapter for a script that names its state and its steps itself."""

import logging
import operator
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from resil.checkpoint.internal import State
from resil.core import UsageError, parse_duration
from resil.core._errors import exit_details
from resil.core.hooks.finite import Action
from resil.core.ipc.remarks import log_once
from resil.core.storage.resumable import ResumePlan
from resil.core.storage.stores import Location, Named, Url, for_saving, location
from resil.core.system.environment import STATE_DIR_VARIABLE
from resil.core.text import Duration, is_url, short_path
from resil.training._notices import NoticeListener
from resil.training._protection import Protection
from resil.training._session import NOTHING, Session
from resil.training._turns import Turns

_log = logging.getLogger("resil.checkpoint")


_folders_in_use: set[Location] = set()


class Checkpointer:
    """Saves and restores a run exactly. All ranks must make the same calls, in the same order.

    Args:
        directory: The folder for this run's checkpoints, which all nodes must be able to see, or
            a URL in an object store, such as "s3://bucket/run-7".
        state: What to save, by name. A value can be anything with `state_dict` and
            `load_state_dict`, a tensor, a random generator, an `Epochs`, or a dict of plain values.
        keep: How many checkpoints stay on disk.
        per_rank: The names in `state` whose tensors differ between ranks. Random generators,
            loaders and buffers are always saved for each rank, and need not be named.
        overhead: The largest share of training time that snapshots may take. With 1, every call of
            `snapshot` takes one, and 0 turns them off.
        timeout: How long a rank waits for the others, and the hang limit of a save or restore.
        nonfinite: What to do when a parameter or an optimizer's tensor stops being finite: "warn",
            "stop" or "rollback". The default is that of `--nonfinite`, which is "warn".
    """

    def __init__(
        self,
        directory: Named,
        state: Mapping[str, Any],
        *,
        keep: int = 3,
        per_rank: Collection[str] = (),
        overhead: float = 0.05,
        timeout: Duration = "30m",
        nonfinite: Action | None = None,
    ) -> None:
        if directory == "":
            raise UsageError("directory must be a folder or a URL, not ''")
        timeout_s = parse_duration(timeout)
        self._protection = Protection(overhead, nonfinite, None, keep, timeout_s).checked()
        if (plan := ResumePlan.of_this_worker()) and plan.overhead is not None:
            self._protection = self._protection._replace(overhead=plan.overhead)
        self.directory = for_saving(location(directory))
        self._state, self._objects = State(state, per_rank), list(state.values())
        self._turns: Turns | None = None  # It has the session, while that is open.
        self._owns_folder = False
        self._notices = NoticeListener()
        _folders_in_use.add(self.directory)

    def __enter__(self) -> "Checkpointer":
        self._open()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        self._close(error)

    def restore(self, step: int | None = None) -> int:
        """Load the newest finite state that is whole on every rank, and return its step.

        A new run gets 0. With `step`, this loads that checkpoint, even if it is not finite.
        """
        turns = self._open()
        session = turns.session
        if step is None:
            step = session.step_to_go_back_to()
        restored = session.resume() if step is None else session.go_back_to(_checked(step))
        is_in_memory = restored.source and restored.source.kind == "memory"
        needs_a_name = is_in_memory and len(_folders_in_use) > 1
        session.announce(restored, f", for {turns.name}" if needs_a_name else "")
        turns.note_restore(restored, was_chosen=step is not None)
        plan = ResumePlan.of_this_worker()
        if plan and plan.began_anew and restored.source and restored.source.kind == "disk":
            folder = short_path(self.directory)
            log_once(
                f"--fresh does not reach the script's own Checkpointer; for that, move {folder}"
            )
        if restored.lacks_its_save:
            self.save(restored.step)
        return restored.step

    def save(self, step: int) -> None:
        """Copy the state, and write it to disk in the background, as the checkpoint of `step`.

        This first waits for the previous save, and raises CheckpointError if that one failed. If an
        outage of an object store holds that one up, this one takes its place.
        """
        turns, step = self._open(), _checked(step)
        turns.before_save(step)
        turns.session.save(step, was_asked_for=True)

    def snapshot(self, step: int) -> bool:
        """Offer to keep the state in memory that outlives this process. Call it after every step.

        Returns whether a snapshot was taken. They come at the pace that loses the least time, and
        after a notice. If the script has no handler for the notice, this then exits with status 75.
        Without `resil launch`, which holds that memory, every snapshot is skipped.
        """
        turns, step = self._turns or self._open(), _checked(step)
        session = turns.session
        if session.takes_snapshots:
            session.handler = self._notices.handler()
        # After a notice, the last step was whole if no other Checkpointer has been called since.
        if self._notices.last_step is not None and not turns.called_since:
            self._notices.exit_unless_the_script_will(session.handler)
        actions = turns.boundary(step)
        if actions is NOTHING:
            return False
        is_taken = session.keep(step, actions)
        if actions.snapshot:
            turns.has_failed = session.takes_snapshots and not is_taken
        if actions.stop:
            self._notices.exit_if_all_is_kept(session.handler, step)
        return is_taken

    def wait(self) -> None:
        """Wait until the last save is stored. Raises CheckpointError if it failed."""
        self._open().session.wait()

    def close(self) -> None:
        """Wait for the last save and release the directory, as leaving the `with` block does."""
        self._close(None)

    def _open(self) -> Turns:
        if self._turns:
            return self._turns
        way_to_start = f"move {short_path(self.directory)} away and run the command again"
        session = Session(self.directory, self._protection, way_to_start=way_to_start)
        try:
            session.bind(self._state)
        except BaseException as error:
            session.close(error)
            raise
        if self._owns_folder:
            session.take_ownership()
        is_on_disk = not isinstance(self.directory, Url)
        if is_on_disk and is_url(os.environ.get(STATE_DIR_VARIABLE, "")) and session.rank == 0:
            problem = f"the script saves in {self.directory}, and not at --checkpoint-dir"
            _log.warning("%s; give the script a URL, or that state goes with this disk", problem)
        if session.takes_snapshots:
            self._notices.open()
        self._turns = Turns(session, self._state, self._objects)
        return self._turns

    def _close(self, error: BaseException | None) -> None:
        if not (turns := self._turns):
            return
        session = turns.session
        session.handler = None
        turns.close(is_orderly=not isinstance(error, Exception))
        try:
            session.close(error)
        finally:
            if not session.engine:
                self._turns, self._owns_folder = None, session.owns_folder
            self._notices.undo.__exit__(*exit_details(error))


def is_any_in_use() -> bool:
    """--auto-resume leaves a script with a Checkpointer alone."""
    return bool(_folders_in_use)


def _checked(step: Any) -> int:
    with suppress(TypeError):
        if 0 <= (number := operator.index(step)) < 10**18:  # A folder's name has 18 digits at most.
            return number
    raise UsageError(f"step must be a whole number from 0 up, not {step!r}")
