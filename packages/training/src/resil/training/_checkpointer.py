import logging
import operator
import os
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import torch

from resil.checkpoint._disk.committing import Terms, write_snapshot
from resil.checkpoint._disk.opening import directory_at, lock
from resil.checkpoint._disk.saver import OUTAGE_SHARE, Saver
from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._memory import assembly
from resil.checkpoint._memory.mirror import Mirror
from resil.checkpoint._memory.part import Header
from resil.checkpoint._memory.snapshot_memory import SAVE_LANE, SnapshotMemory
from resil.checkpoint._memory.snapshots import Snapshots
from resil.checkpoint._peers import Peers
from resil.checkpoint._restoring import Restored, Restorer
from resil.checkpoint._state.state import State
from resil.core import UsageError, parse_duration
from resil.core.hooks.finite import ACTIONS, Action, finite_watch
from resil.core.ipc.link import launcher_link, record_event, start_up_phase, wait_for_turn
from resil.core.storage.stores import Named, Url, for_saving, location
from resil.core.storage.stores.requests import waiting_out_outages
from resil.core.system.environment import STATE_DIR_VARIABLE
from resil.core.text import Duration
from resil.timers import section

_log = logging.getLogger("resil.checkpoint")

classes_in_use: set[type] = set()  # --auto-resume leaves a script with a Checkpointer alone.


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
        overhead: The share of training time that `snapshot` may take. 0 turns snapshots off.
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
        if not isinstance(keep, int) or keep < 1:
            raise UsageError(f"keep must be a whole number from 1 up, not {keep!r}")
        check_protection(overhead, nonfinite)
        self._timeout_s = parse_duration(timeout)
        if not self._timeout_s:
            raise UsageError("timeout must be above 0")
        self.directory = for_saving(location(directory))
        self._state = State(state, per_rank)
        classes_in_use.add(type(self))
        self._keep = keep
        self._overhead = overhead
        self._undo: ExitStack | None = None
        self._nonfinite = nonfinite
        self._end_watch: Callable[[], None] = lambda: None
        self._owns_folder = False
        self._chosen_step: int | None = None  # Later checkpoints go aside once training goes on.
        self._buffers_before_skip: dict[Any, torch.Tensor] = {}

    def __enter__(self) -> "Checkpointer":
        self._open()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if error and self._undo:
            self._snapshots.rescue()
        is_uploading = self._undo and isinstance(self.directory, Url) and launcher_link()
        if isinstance(error, Exception) and is_uploading and not self._saver.ends_soon():
            return  # The launcher has the copy, and should hear of the exception now.
        if isinstance(error, Exception) and self._undo and not self._saver.has_all_ranks():
            _log.warning("the other ranks have not joined the last save; not waiting for it")
            return  # The writer thread still needs the memory and the lock.
        try:
            self.close()
        except CheckpointError as failure:
            if error is None or isinstance(error, SystemExit):
                raise
            _log.warning("%s", failure)  # The script's own exception is the root cause.

    def restore(self, step: int | None = None) -> int:
        """Load the newest finite state that is whole on every rank, and return its step.

        A new run gets 0. With `step`, this loads that checkpoint, even if it is not finite.
        """
        self._open()
        notes = self._memory.notes
        if step is None:
            # An earlier attempt may have begun by going back, and failed before its first step.
            attempt, began_from = notes.get("began_from") or (None, None)
            ours = None if attempt == notes.get("attempt") else began_from
            step = self._peers.agree(
                lambda: ours, lambda all_: max(all_, key=lambda s: s is not None)
            )
        elif not notes.get("owns_folder") and self._memory.newest_step < 0:
            self._memory.note(began_from=[notes.get("attempt"), _checked(step)])
        if step is None:
            return self._restore_after(-1).step
        chosen = _checked(step)
        self._snapshots.rescue()
        self._restore_with(lambda restorer: restorer.restore_step(chosen))
        self._chosen_step = chosen
        return chosen

    def save(self, step: int) -> None:
        """Copy the state, and write it to disk in the background, as the checkpoint of `step`.

        This first waits for the previous save, and raises CheckpointError if that one failed. If an
        outage of an object store holds that one up, this one takes its place.
        """
        step, began = _checked(step), time.monotonic()
        self._open()
        with section("save", self._timeout_s):
            self._saver.make_way()
        with section("save", self._timeout_s):
            self._saver.start(self._reach(step), began)

    def snapshot(self, step: int) -> bool:
        """Keep the state in memory that outlives this process. Call it after every step.

        Returns whether the whole state was copied. A large one is copied only as often as
        `overhead` allows, and again at the moment of a fault. Without `resil launch`, which holds
        that memory, every snapshot is skipped.
        """
        self._open()
        header = self._reach(step := _checked(step))
        self._show_launcher(step)
        return self._snapshots.offer(header)

    def wait(self) -> None:
        """Wait until the last save is stored. Raises CheckpointError if it failed."""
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

    def _restore_after(self, step: int) -> Restored:
        """The framework callbacks have checkpoints of their own, and want only what is newer."""
        self._chosen_step = None
        self._open()
        self._memory.note(began_from=None)
        return self._restore_with(lambda restorer: restorer.restore_newest(step, self._distrust))

    def _restore_quietly(
        self, *, is_final: bool, rather: int | None, before_step: int | None
    ) -> Restored:
        """--auto-resume restores in stages, as the script builds its objects. It would `rather`
        have that step than the one after it."""

        def restore(restorer: Restorer) -> Restored:
            restorer.is_partial, restorer.before_step = not is_final, before_step
            return restorer.restore_newest(-1, self._distrust, rather)

        return self._restore_with(restore, is_final=is_final, is_quiet=True)

    def _save_snapshot_before(self, step: int) -> None:
        """Write the newest snapshot of an earlier step, unless the disk has one as new."""
        peers, parts, terms = self._peers, self._memory.parts, self._terms
        with section("save", self._timeout_s), self._patiently():
            self._saver.forget_failure()
            self._snapshots.before_restore()
            on_disk = peers.from_rank_0(lambda: terms.directory.newest_good_step(before=step))
            if snapshot := assembly.find(
                parts, peers, lambda header: header.kind != "save" and on_disk < header.step < step
            ):
                write_snapshot(snapshot, parts, peers, terms)
                self._memory.note(owns_folder=True)

    def _replace_state(self, state: Mapping[str, Any], per_rank: Collection[str]) -> None:
        """--auto-resume finds its state only as the script runs, and that may make a new model."""
        self.wait()
        self._end_watch()
        self._state = self._saver.state = State(state, per_rank)
        self._snapshots.replace_state(self._state)
        self._state.note_masks()
        self._end_watch = self._state.watch()

    def _note_saved_elsewhere(self, step: int | None) -> None:
        """With None, training has finished, and the framework has saved what it wants to."""
        self._memory.note(save_at_end=False, **({} if step is None else {"saved_step": step}))

    def _restore_with(
        self,
        restore: Callable[[Restorer], Restored],
        *,
        is_final: bool = True,
        is_quiet: bool = False,
    ) -> Restored:
        self.wait()
        began = time.monotonic()
        self._snapshots.before_restore()
        with section("restore", self._timeout_s), start_up_phase("restore"), self._patiently():
            restored = restore(Restorer(self._state, self._memory, self._peers, self._terms))
            self._state.settings.finish_restore()
        step, is_snapshot = restored.step, restored.source == "memory"
        # If the script finds no step left to make, it never comes to the save that it missed.
        self._memory.note(owns_folder=True, save_at_end=is_snapshot)
        for lane in ("light", "heavy"):
            self._snapshots.mirror(lane)
        if restored.may_hold_a_cause:
            self._show_launcher(step)
        finite_watch().has_found = False
        self._mark(step)
        if self._peers.rank == 0 and restored.source != "elsewhere" and is_final:
            seconds = time.monotonic() - began
            record_event("restore", step=step, source=restored.source, seconds=seconds)
            if restored.description and not is_quiet:
                _log.warning("resuming after step %d, from %s", step, restored.description)
        if restored.lacks_its_save and not is_quiet:
            self.save(step)
        return restored

    def _reach(self, step: int) -> Header:
        """The script has come to the end of a step. Return the header for what is stored of it."""
        if (chosen := self._chosen_step) is not None:
            self._chosen_step = None
            self._memory.note(began_from=None, saved_step=chosen)
            set_aside = self._terms.directory.set_aside_after
            with self._patiently():
                self._peers.agree(lambda: self._memory.keep_only(None), lambda _: set_aside(chosen))
        if not finite_watch().has_found:
            self._memory.note(save_at_end=False)
        for habits in self._state.habits:
            habits.check_end_of_step()
        self._mark(step)
        self._serial += 1
        return Header(self._session, self._serial, step, self._peers.rank, self._peers.size)

    def _patiently(self) -> AbstractContextManager[None]:
        return waiting_out_outages(self._timeout_s * OUTAGE_SHARE)

    def _mark(self, step: int) -> None:
        """Skipping an update does not undo what the bad batch did to buffers, as BatchNorm's."""
        watch, earlier = finite_watch(), self._buffers_before_skip
        watch.mark(step)
        if earlier or watch.will_skip_after(step):
            buffers = self._state.buffers()
            with torch.no_grad():
                for where in earlier.keys() & buffers.keys():
                    if not buffers[where].isfinite().all():
                        buffers[where].copy_(earlier[where])
            wanted = buffers if watch.will_skip_after(step) else {}
            self._buffers_before_skip = {where: each.clone() for where, each in wanted.items()}

    def _show_launcher(self, step: int) -> None:
        """The launcher distrusts the snapshots if one exception comes twice after the same step."""
        if link := launcher_link():
            link.counters.record_snapshot_step(step)

    def _release(self) -> None:
        undo, self._undo = self._undo, None
        if undo:
            self._owns_folder = bool(self._memory.notes.get("owns_folder"))
            undo.close()

    def _open(self) -> None:
        if self._undo:
            return
        wait_for_turn("restores its state")
        with start_up_phase("restore"), ExitStack() as undo:
            self._peers = peers = Peers(self._timeout_s)
            undo.callback(peers.close)
            folder = directory_at(self.directory)
            undo.callback(folder.unlock)
            (folder_id, fence), self._session = peers.from_rank_0(
                lambda: (lock(folder, self._timeout_s * OUTAGE_SHARE), os.urandom(4).hex())
            )
            self._terms = Terms(folder, self._keep)
            is_on_disk = not isinstance(self.directory, Url)
            if is_on_disk and "://" in os.environ.get(STATE_DIR_VARIABLE, "") and not peers.rank:
                problem = f"the script saves in {self.directory}, and not at --checkpoint-dir"
                _log.warning(
                    "%s; give the script a URL, or that state goes with this disk", problem
                )
            self._memory, orders = SnapshotMemory.from_launcher(str(self.directory), folder_id)
            memory = self._memory
            undo.callback(memory.close)
            memory.note(keep=self._keep, timeout_s=self._timeout_s, fence=fence)
            if self._owns_folder:
                memory.note(owns_folder=True)
            self._serial, is_held, self._distrust, skips = peers.agree(
                lambda: (memory.last_serial, orders), _merged_orders
            )
            overhead = self._overhead if is_held else 0
            mirror = Mirror(memory, peers, orders["address"] if overhead else None)
            self._snapshots = Snapshots(self._state, memory, peers, overhead, mirror)
            undo.callback(self._leave_snapshots)
            savers, make_room = Peers(self._timeout_s), self._snapshots.make_room_for_save
            undo.callback(savers.close)
            self._saver = Saver(self._state, memory, savers, self._terms, make_room)
            self._state.note_masks()
            self._end_watch = self._state.watch()
            undo.callback(lambda: self._end_watch())
            watch = finite_watch()
            watch.skip(skips)
            undo.callback(watch.act_by, watch.action)
            watch.act_by(self._nonfinite or watch.action)
            self._undo = undo.pop_all()

    def _leave_snapshots(self) -> None:
        """Free the snapshots, unless one is newer than the last save: the script may yet crash."""
        if is_newer := self._memory.newest_step > self._memory.notes.get("saved_step", -1):
            self._snapshots.rescue()
        self._snapshots.close()
        (copy,) = self._memory.lane(SAVE_LANE)
        if not copy.header:  # Otherwise the save was cut off, and may yet be finished.
            copy.free()
        if not is_newer:
            self._memory.free_snapshots()


def check_protection(overhead: object, nonfinite: object) -> None:
    if not isinstance(overhead, int | float) or not 0 <= overhead <= 1:
        raise UsageError(f"overhead is a share from 0 to 1, as in 0.05, not {overhead!r}")
    if nonfinite not in (None, *ACTIONS):
        raise UsageError(f"nonfinite must be 'warn', 'stop' or 'rollback', not {nonfinite!r}")


def _merged_orders(ranks: list[Any]) -> tuple[int, bool, bool, list[Any]]:
    """A node that has only just joined has not heard what the others have."""
    serials, orders = zip(*ranks, strict=True)
    heard = [each for each in orders if each]
    skips: list[Any] = max((each["skips"] for each in heard), key=len, default=[])
    return max(serials), len(heard) == len(orders), any(each["distrust"] for each in heard), skips


def _checked(step: Any) -> int:
    with suppress(TypeError):
        if 0 <= (number := operator.index(step)) < 10**18:  # A folder's name has 18 digits at most.
            return number
    raise UsageError(f"step must be a whole number from 0 up, not {step!r}")
