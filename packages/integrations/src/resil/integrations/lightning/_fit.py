"""One `Trainer.fit` under the preemption callback: where it stops, saves and resumes."""

import atexit
import logging
import math
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from resil.checkpoint.internal import (
    ModuleSettings,
    Source,
    set_global_states,
)
from resil.core import ExitStatus, all_gather_item
from resil.core._errors import exit_details
from resil.core.metrics import log_what_is_numeric
from resil.core.storage.stores import Url, names_in
from resil.core.text import short_path
from resil.integrations._trainer_session import TrainerSession, has_nan_weights
from resil.integrations.lightning._internals.connector import Checkpoint, Connector
from resil.integrations.lightning._internals.loops import callbacks_of
from resil.integrations.lightning._parts import FitParts
from resil.integrations.lightning._record import FitRecord
from resil.integrations.lightning._resume import FitResume
from resil.integrations.lightning._saves import plain_writer, save_atomically
from resil.integrations.lightning._state import FitState
from resil.integrations.script_state import has_own_hook
from resil.signals import DistributedSignalHandler
from resil.timers import heartbeat
from resil.training.internal import NOTHING, Actions, Protection, way_to_start

_log = logging.getLogger("resil.signals")

_CHILD_EXIT_S = 30.0


class Fit:
    """Stops a fit only where Lightning can resume it: after an optimizer step, at the start of an
    epoch, or in a validation, which is then redone. All ranks make the same calls."""

    def __init__(
        self, parts: FitParts, handler: DistributedSignalHandler, protection: Protection
    ) -> None:
        self._parts, self._trainer, self._loops = parts, parts.trainer, parts.loops
        self._handler, self._protection = handler, protection
        self._record, self._resume = FitRecord(parts), FitResume(parts)
        self._tuners = Connector(parts.trainer)
        # Lightning would upload its checkpoint from one rank while training waits.
        self._is_in_store = isinstance(parts.run_home, Url)
        self._session: TrainerSession | None = None
        self._optimizers: list[Any] = []  # The snapshots have these.
        self._validation_polls = 0.0
        self._end_watch: Callable[[], None] = lambda: None
        self.has_advanced = self.saves_last = self._is_tuning = False

    @property
    def interrupted(self) -> bool:
        return self._record.interrupted

    def begin(self, ordinal: int) -> None:
        trainer, newest, native = self._trainer, None, list[Source]()
        home = self._parts.run_home / f"fit-{ordinal}"
        if trainer.is_global_zero and names_in(home):
            for callback in callbacks_of(trainer, "SaveConfigCallback"):
                callback.overwrite = True  # LightningCLI would refuse this run's own config.yaml.
        if trainer.is_global_zero and isinstance(home, Path):
            newest, native = self._parts.saves.open(home)
        # Rank 0 decides, because the other ranks' arguments and view of the disk can differ.
        self._home, newest, native = trainer.strategy.broadcast((home, newest, native))
        self._session = TrainerSession(
            self._home / "snapshots",
            self._protection,
            way_to_start=way_to_start(self._parts.run_home),
            is_primary_storage=self._is_in_store,
            native_save=None if self._is_in_store else self._save_natively,
        )
        self._resume.begin(newest, native)
        self._tuners.around_each_tuner(self._stand_aside_for)
        self._patch_the_loops()

    def _stand_aside_for(self, tuner: Callable[[], None]) -> None:
        """A tuner runs the loops on trial and takes that back. A resume has it do so again."""
        self._unpatch()
        self._loops.keep_lightnings_handlers_out()
        self._loops.track_loaders_on_trial()
        self._is_tuning = True
        tuner()  # If the fit is only for its sake, it ends that with an exception.
        self._is_tuning = False
        self._unpatch()
        self._patch_the_loops()

    def _patch_the_loops(self) -> None:
        trainer = self._trainer
        self._loops.keep_lightnings_handlers_out()
        self._loops.track_loaders()
        self._loops.watch_optimizers()
        self._parts.connector.once_all_is_built(self._once_all_is_built)
        self._loops.around_the_first_hooks(self._resume.around_the_first_hooks)
        self._parts.connector.after_each_dump(self._record.add_weights)
        self._loops.after_each_iteration(self._at_iteration_end)
        self._loops.before_each_epoch(self._at_epoch_start)
        self._loops.wrap(trainer, "save_checkpoint", self._parts.saves.around_each_save)
        self._loops.before_each_validation(self._record.note_validation_start)
        if (writer := plain_writer(trainer.strategy.checkpoint_io)) is not None:
            self._loops.wrap(writer, "save_checkpoint", save_atomically)
        self._loops.after_the_last_hooks(self._save_the_end)
        self._loops.on_metrics(log_what_is_numeric)

    def _unpatch(self) -> None:
        self._loops.restore()
        self._parts.connector.restore()

    def end(self, error: BaseException | None) -> None:
        try:
            if self._session:
                if not error:
                    self._session.finish(save_last_snapshot=False)
                self._session.close(error)
        finally:
            self._parts.script.state.close()
            self._end_watch()
            self._unpatch()
            self._tuners.restore()
            self._parts.saves.close()
            self._handler.__exit__(*exit_details(error))

    @property
    def session(self) -> TrainerSession:
        assert self._session
        return self._session

    def _once_all_is_built(self) -> None:
        parts, is_whole = self._parts, FitState.is_possible(self._trainer)
        parts.edits.read_settings()
        parts.script.begin(self.session.folder, is_whole=is_whole)
        parts.modules = ModuleSettings({"model": self._trainer.lightning_module})
        self._end_watch = parts.modules.watch()
        self._resume.restore_modules(parts.modules)
        if is_whole:
            self._bind()
        else:
            self.session.refuse_if_primary("a strategy that shards it")
        self._resume.finish(self.session)

    def annotate(self, checkpoint: Checkpoint) -> None:
        if not self._is_tuning:
            self._record.annotate(checkpoint)

    def adopt(self, checkpoint: Checkpoint) -> None:
        if not self._is_tuning:
            self._resume.adopt(checkpoint)

    def _bind(self) -> None:
        self._optimizers = list(self._trainer.optimizers)
        self.session.bind_if_of_use({**self._parts.state.entries(), "modules": self._parts.modules})

    def _keep(self, actions: Actions) -> None:
        if self.session.engine and self._optimizers != list(self._trainer.optimizers):
            self._bind()  # A hook has made new ones.
        self.session.keep(self._loops.step, actions)

    def _at_boundary(self, *, can_snapshot: bool) -> None:
        session, step = self.session, self._loops.step
        actions = session.boundary(step, can_snapshot=can_snapshot, may_stop=False)
        if actions is NOTHING and not self._record.owes_a_save:
            return
        is_wanted, self._record.owes_a_save = actions.save or self._record.owes_a_save, False
        self._keep(actions._replace(save=is_wanted))

    def _at_epoch_start(self) -> None:
        if self._handler.should_stop():
            self._stop()
        if self.has_advanced:
            self._at_boundary(can_snapshot=True)

    def at_batch_end(self) -> None:
        self.has_advanced = True
        self._loops.note_batch()
        self._resume.note_batch()
        heartbeat()  # A batch that only accumulates gradients is progress too.

    def at_validation_start(self) -> None:
        trainer = self._trainer
        is_sanity_check = trainer.sanity_checking
        counts = trainer.num_sanity_val_batches if is_sanity_check else trainer.num_val_batches
        # All ranks must call should_stop() equally often, but their validation sets can differ.
        batches = min(all_gather_item(float(sum(counts)), torch.float64))
        self._validation_polls = 0 if math.isinf(batches) and trainer.world_size > 1 else batches
        self._poll_in_validation()

    def at_validation_batch(self) -> None:
        if self.has_advanced:  # An earlier heartbeat would end start-up too soon.
            heartbeat()
        self._validation_polls -= 1
        if self._validation_polls > 0:
            self._poll_in_validation()

    def _save_the_end(self) -> None:
        """Save when training ends, or running the same command again would redo the last steps."""
        trainer, module = self._trainer, self._trainer.lightning_module
        outdated = self._parts.saves.last_own_step != self._loops.step or trainer.should_stop
        outdated |= self._record.last_save_was_early or has_own_hook("on_train_end", module)
        is_due = trainer.strategy.broadcast(outdated) and self.has_advanced
        if is_due and not (self._is_in_store and has_nan_weights(module)):
            self._keep(Actions(save=True))

    def _poll_in_validation(self) -> None:
        # A checkpoint holds no gradients, so the fit cannot stop while they are being accumulated.
        if self._handler.should_stop() and not (self.has_advanced and self._loops.is_accumulating):
            if self.has_advanced and self._record.are_weights_swapped():
                self._validation_polls = 0  # The stop comes after the validation.
                return
            self._stop()

    def _at_iteration_end(self) -> None:
        self.has_advanced = True
        at, session = self._loops, self.session
        if self._handler.should_stop():
            if at.can_stop_here:
                self._stop()
            return
        if not (self._record.owes_a_save or session.may_snapshot_next):
            # Nothing can be due, and Lightning takes long to say where its loops are.
            if not at.seems_to_accumulate:
                actions = session.boundary(at.last_step, may_stop=False)
                assert actions is NOTHING
        elif at.can_stop_here:
            # Mid-epoch, only a loader that knows its place can resume with the same bits.
            self._at_boundary(can_snapshot=at.loaders_are_resumable)

    def _save_natively(self) -> None:
        if not has_nan_weights(self._trainer.lightning_module):
            self._parts.saves.save_own()
            self.session.native_saved(self._loops.step)

    def _save_for_a_stop(self) -> str:
        """Return what has been done, in words."""
        trainer = self._trainer
        if has_nan_weights(trainer.lightning_module):
            return "not saved, as the weights have NaN"
        if self._is_in_store and trainer.validating:  # As `annotate` does for Lightning's save.
            set_global_states(self._record.generators_before_validation)
        self._keep(Actions(save=True, stop=True))
        self.session.wait()
        trainer.strategy.barrier()  # torchrun kills all ranks as soon as one of them exits 75.
        if self._is_in_store:
            return f"saved it in {self._home}"
        return f"saved {short_path(self._parts.saves.last_own_path)}"

    def _stop(self) -> NoReturn:
        trainer = self._trainer
        self._record.interrupted = True
        if self.saves_last and self.has_advanced and not has_nan_weights(trainer.lightning_module):
            # It comes first, so that resil's own is the newest listed.
            self._parts.saves.save_as_last()
        saved = self._save_for_a_stop() if self.has_advanced else "nothing new to save"
        if trainer.is_global_zero:
            _log.warning("stopped on a notice after step %d; %s", self._loops.step, saved)
        # Where Lightning started the other ranks, it SIGKILLs them all if one exits non-zero.
        children = self._loops.own_children
        is_child = trainer.strategy.broadcast(bool(children)) and not children
        atexit.register(_await_exit, children)
        sys.exit(0 if is_child else ExitStatus.STOPPED.value)


def _await_exit(children: list["subprocess.Popen[bytes]"]) -> None:
    for child in children:
        try:
            child.wait(_CHILD_EXIT_S)
        except subprocess.TimeoutExpired:
            _log.warning("waited %g s for rank process %d; killing it", _CHILD_EXIT_S, child.pid)
            child.kill()
