"""One `Trainer.fit` under the preemption callback: where it stops, saves and resumes."""

import atexit
import logging
import math
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from resil.checkpoint.internal import (
    ModuleSettings,
    Source,
    checksum,
    global_states,
    set_global_states,
)
from resil.core import ExitStatus, all_gather_item
from resil.core._errors import exit_details
from resil.core.distributed import has_process_group
from resil.core.ipc.remarks import log_once, report_unprotected
from resil.core.metrics import log_what_is_numeric
from resil.core.storage.stores import Location, Url, names_in
from resil.core.text import short_path
from resil.integrations._trainer_session import TrainerSession, has_nan_weights
from resil.integrations.lightning import _loops as loops
from resil.integrations.lightning._data_files import DataFiles
from resil.integrations.lightning._early_loaders import restart_early_loaders
from resil.integrations.lightning._edits import FitEdits
from resil.integrations.lightning._listed_saves import ListedSaves
from resil.integrations.lightning._metrics import Metrics, has_sums
from resil.integrations.lightning._moves import follow_move
from resil.integrations.lightning._run_index import FORMAT_VERSION
from resil.integrations.lightning._saves import plain_writer, save_atomically
from resil.integrations.lightning._script import FitScript, misses_a_hook
from resil.integrations.lightning._state import FitState
from resil.integrations.script_state import Follower, has_own_hook
from resil.signals import DistributedSignalHandler
from resil.timers import heartbeat
from resil.training.internal import NOTHING, Actions, Protection, way_to_start

_log = logging.getLogger("resil.signals")

_CHECKPOINT_KEY = "resil"
_CHILD_EXIT_S = 30.0


class Fit:
    """Stops a fit only where Lightning can resume it: after an optimizer step, at the start of an
    epoch, or in a validation, which is then redone. All ranks make the same calls."""

    def __init__(
        self,
        trainer: Any,
        callback: object,
        handler: DistributedSignalHandler,
        run_home: Location,
        protection: Protection,
        project: Path,
        data_files: DataFiles,
    ) -> None:
        self._trainer, self._project = trainer, project
        self._handler, self._protection = handler, protection
        self._loops, self._tuners = loops.Loops(trainer), loops.Loops(trainer)
        self._state = FitState(trainer, self._loops, callback)
        # Lightning would upload its checkpoint from one rank while training waits.
        self._run_home, self._is_in_store = run_home, isinstance(run_home, Url)
        self._session: TrainerSession | None = None
        self._native: list[Source] = []  # These are the checkpoints that the index offers.
        self._adopted: loops.Checkpoint = {}
        self._saves, self._edits = ListedSaves(trainer), FitEdits(trainer, run_home, data_files)
        self._metrics = Metrics(trainer)
        self._script: FitScript | None = None
        self._optimizers: list[Any] = []  # The snapshots have these.
        self._resumed = self._last_save_was_early = self._loads_late = self._is_tuning = False
        self._validation_polls = 0.0
        self._earlier_loader_states: Any = None
        self._generators_before_validation: Any = None
        self._weights_before_validation: object = None
        self._modules: ModuleSettings | None = None
        self._end_watch: Callable[[], None] = lambda: None
        self.has_advanced = False
        self.interrupted = self.saves_last = self._owes_a_save = False

    def begin(self, ordinal: int) -> None:
        trainer, newest, native = self._trainer, None, list[Source]()
        home = self._run_home / f"fit-{ordinal}"
        if trainer.is_global_zero and names_in(home):
            for callback in trainer.callbacks:
                if any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__):
                    # LightningCLI would refuse this run's own config.yaml.
                    callback.overwrite = True
        if trainer.is_global_zero and isinstance(home, Path):
            newest, native = self._saves.open(home)
        # Rank 0 decides, because the other ranks' arguments and view of the disk can differ.
        self._home, newest, self._native = trainer.strategy.broadcast((home, newest, native))
        self._session = TrainerSession(
            self._home / "snapshots",
            self._protection,
            way_to_start=way_to_start(self._run_home),
            is_primary_storage=self._is_in_store,
            native_save=None if self._is_in_store else self._save_natively,
        )
        self._resumed = bool(newest)
        self._loops.resume_from(newest)
        # The hooks at the start of a fit then see the weights that they saw the first time.
        self._loads_late = self._resumed and Follower.is_on() and FitState.is_possible(trainer)
        if self._loads_late:
            self._loops.leave_the_model_unloaded()
        self._tuners.around_each_tuner(self._stand_aside_for)
        self._patch_the_loops()

    def _stand_aside_for(self, tuner: Callable[[], None]) -> None:
        """A tuner runs the loops on trial and takes that back. A resume has it do so again."""
        self._loops.restore()
        self._loops.keep_lightnings_handlers_out()
        self._is_tuning = True
        tuner()  # If the fit is only for its sake, it ends that with an exception.
        self._is_tuning = False
        self._loops.restore()
        self._patch_the_loops()

    def _patch_the_loops(self) -> None:
        trainer = self._trainer
        self._loops.keep_lightnings_handlers_out()
        self._loops.track_loaders()
        restart_early_loaders(trainer.fit_loop)
        self._loops.once_all_is_built(self._finish_resuming)
        self._loops.around_the_first_hooks(self._around_the_first_hooks)
        self._loops.after_each_dump(self._record_weights)
        self._loops.after_each_iteration(self._at_iteration_end)
        self._loops.before_each_epoch(self._at_epoch_start)
        self._loops.wrap(trainer, "save_checkpoint", self._saves.around_each_save)
        self._loops.before_each_validation(self._before_validation)
        if (writer := plain_writer(trainer.strategy.checkpoint_io)) is not None:
            self._loops.wrap(writer, "save_checkpoint", save_atomically)
        self._loops.after_the_last_hooks(self._save_the_end)
        self._loops.on_metrics(log_what_is_numeric)

    def end(self, error: BaseException | None) -> None:
        try:
            if self._session:
                if not error:
                    self._session.finish(save_last_snapshot=False)
                self._session.close(error)
        finally:
            if self._script:
                self._script.state.close()
            self._end_watch()
            self._loops.restore()
            self._tuners.restore()
            self._saves.close()
            self._handler.__exit__(*exit_details(error))

    @property
    def session(self) -> TrainerSession:
        assert self._session
        return self._session

    def _warn_of_repeated_data(self) -> None:
        done = self._loops.batches_done
        if (
            done
            and self._resumed
            and self._trainer.is_global_zero
            and not self._loops.loaders_are_back
        ):
            _log.warning(
                "the training data's place is not in the checkpoint, so this epoch starts its data "
                "again: up to %d batches are repeated. A DataLoader's place is saved from now on",
                done,
            )

    def _finish_resuming(self) -> None:
        """Go on from a snapshot, if there is one that is newer than what Lightning has loaded."""
        trainer, state, session = self._trainer, self._state, self.session
        self._edits.read_settings()
        is_whole = state.is_possible(trainer)
        self._script = script = FitScript(trainer, session.folder, is_whole=is_whole)
        self._modules = modules = ModuleSettings({"model": trainer.lightning_module})
        self._end_watch = modules.watch()
        if "modules" in self._adopted:
            own = self._own_rank_state(self._adopted)
            hooks = {key: own[key] for key in own.keys() & {"comm_hooks"}}
            modules.write(self._adopted["modules"] | hooks, True)
            modules.finish_restore()
        if is_whole:
            self._bind()
        else:
            session.refuse_if_primary("a strategy that shards it")
        native = self._native
        if not native and (step := self._loops.loaded_step):
            native = [Source("native", step, "the checkpoint that the script has given to fit")]
        restored = session.resume(native)
        if restored.source and restored.source.kind != "native":
            checkpoint, self._resumed = state.restored_checkpoint(), True
            checkpoint[_CHECKPOINT_KEY]["generators"] = [global_states()] * trainer.world_size
            self._loops.load_instead(checkpoint)
        elif self._loads_late:
            self._loops.load_again()
        ours = self._adopted
        if self._resumed:
            self._edits.take_up(ours, self._loops)
            session.announce(restored, f"; to start afresh, {way_to_start(self._run_home)}")
            script.mend(ours.get("weights"), self._loops.loaded_scheduler_states)
        if "position" in ours:
            repeating = partial(script.repeating, "on_train_epoch_start", trainer.lightning_module)
            on_arrival = partial(self._write_rank_state, ours)
            self._loops.carry_on_from(ours["position"], on_arrival, repeating)
        else:
            script.state.write(None, is_last=True)
        self._loops.before_the_first_batch(script.state.note_start)
        if "rank_states" in ours:
            self._loops.wrap(self._metrics.training_results, "log", self._metrics.log_despite_edits)
            has_other_ranks = ours["settings"]["ranks"] != trainer.world_size
            if has_other_ranks and has_sums(ours["rank_states"][0]["metrics"]):
                log_once("the number of ranks has changed, so this epoch's metrics are inexact")

    def _bind(self) -> None:
        self._optimizers = list(self._trainer.optimizers)
        self.session.bind_if_of_use({**self._state.entries(), "modules": self._modules})

    def _keep(self, actions: Actions) -> None:
        if self.session.engine and self._optimizers != list(self._trainer.optimizers):
            self._bind()  # A hook has made new ones.
        self.session.keep(self._trainer.global_step, actions)

    def _around_the_first_hooks(self, hooks: Callable[[], None]) -> None:
        trainer = self._trainer
        self._edits.apply_to_optimizers()
        assert self._script
        owners = trainer.lightning_module, *trainer.callbacks
        with self._script.repeating("on_train_start", *owners) if self._resumed else nullcontext():
            hooks()
        self._warn_of_repeated_data()

    def _record_weights(self, checkpoint: loops.Checkpoint) -> None:
        if self._script and (ours := checkpoint.get(_CHECKPOINT_KEY)):
            is_a_snapshot = self._state.is_dumping
            ours["weights"] = self._script.weights_beside(checkpoint, is_a_snapshot=is_a_snapshot)

    def _at_boundary(self, *, can_snapshot: bool) -> None:
        session, step = self.session, self._trainer.global_step
        actions = session.boundary(step, can_snapshot=can_snapshot, may_stop=False)
        if actions is NOTHING and not self._owes_a_save:
            return
        if self._is_in_store:
            # That save is a snapshot's state, so it waits for one, if one can come in this epoch.
            can_save = can_snapshot or not self._loops.loaders_are_resumable
            is_wanted = actions.save or self._owes_a_save
            self._owes_a_save = is_wanted and not can_save
            actions = actions._replace(save=is_wanted and can_save)
        self._keep(actions)

    def _at_epoch_start(self) -> None:
        self._earlier_loader_states = self._state.loader_states = None
        if self._handler.should_stop():
            self._stop()
        if self.has_advanced:
            self._at_boundary(can_snapshot=True)

    def at_batch_end(self) -> None:
        self.has_advanced = True
        self._loops.note_batch()
        if self._loops.has_uncounted_steps:
            report_unprotected(
                "Lightning has counted no optimizer step, so a fault may go back to the start. "
                "Step the optimizers that self.optimizers() returns, without use_pl_optimizer=False"
            )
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
        outdated = self._saves.last_own_step != trainer.global_step or trainer.should_stop
        outdated |= self._last_save_was_early or has_own_hook("on_train_end", module)
        is_due = trainer.strategy.broadcast(outdated) and self.has_advanced
        if is_due and not (self._is_in_store and has_nan_weights(module)):
            self._state.loader_states = None
            self._keep(Actions(save=True))

    def annotate(self, checkpoint: loops.Checkpoint) -> None:
        """Add to a checkpoint what an exact resume needs, and list it in the run's index."""
        if self._is_tuning:
            return
        trainer, token = self._trainer, os.urandom(16).hex()
        ours = {"version": FORMAT_VERSION, "token": token, "stopped_early": trainer.should_stop}
        checkpoint[_CHECKPOINT_KEY] = ours
        ours["position"] = self._loops.position(redo_validation=self.interrupted)
        ours["project"] = str(self._project)
        ours.update(self._edits.record())
        rank_state = self._read_rank_state()
        if self._state.is_dumping:  # In a snapshot, each rank has its own loaders and generators.
            ours["rank_states"] = [rank_state]
            return
        if self._modules:
            ours["modules"] = self._modules.read()
            rank_state["comm_hooks"] = ours["modules"]["comm_hooks"]
        ours["rank_states"] = self._gather(rank_state) if has_process_group() else [rank_state]
        self._last_save_was_early = ours["position"]["iteration_is_open"]
        if self.interrupted and self._earlier_loader_states:
            loops.fit_loop_state(checkpoint)["combined_loader"] = self._earlier_loader_states
        else:
            ours["position"]["skips_a_batch"] = self._loops.loader_runs_ahead
        # Lightning saves only rank 0's loader, and would hand its position to every rank.
        states = loops.fit_loop_state(checkpoint).get("combined_loader")
        if states and has_process_group():
            ours["loaders"] = self._gather(states)
        redone = self.interrupted and trainer.validating
        generators = self._generators_before_validation if redone else global_states()
        ours["generators"] = self._gather(generators) if has_process_group() else [generators]
        # A save in the middle of a batch has a loader that is already past that batch.
        is_unfit = self._loops.is_mid_batch or self._are_weights_swapped()
        is_unfit |= (
            not self.interrupted
            and rank_state["script"] is not None
            and (misses_a_hook(trainer, ours["position"]) or loops.is_inexact(ours["position"]))
        )
        if not (has_nan_weights(trainer.lightning_module) or is_unfit):
            self._saves.list_this_save(token, is_for_a_stop=self.interrupted)

    def adopt(self, checkpoint: loops.Checkpoint) -> None:
        """Restore what `annotate` added to the checkpoint."""
        if self._is_tuning:
            return
        ours = checkpoint.get(_CHECKPOINT_KEY, {})
        if len(ours.get("loaders", ())) == self._trainer.world_size:
            states = ours["loaders"][self._trainer.global_rank]
            loops.fit_loop_state(checkpoint)["combined_loader"] = states
        self._adopted = ours
        if self._resumed and ours.get("stopped_early"):
            self._trainer.should_stop = True
        # Each saver keeps its old folder. In a new one, it would forget its best checkpoints.
        savers = self._trainer.checkpoint_callbacks if self._resumed else []
        for saver in savers:
            state = checkpoint.get("callbacks", {}).get(saver.state_key, {})
            if state.get("dirpath"):
                follow_move(state, ours.get("project"), self._project)
                folder = state["dirpath"]
                has_gone = "://" not in folder and not os.path.isdir(folder)
                if not self._trainer.strategy.broadcast(has_gone):
                    saver.dirpath = folder

    def _gather(self, value: Any) -> list[Any]:
        gathered = [None] * self._trainer.world_size
        dist.all_gather_object(gathered, value)
        return gathered

    def _before_validation(self) -> None:
        self._generators_before_validation = global_states()
        self._weights_before_validation = self._checksum_of_weights()
        self._metrics.note_validation_start()
        if self._script:
            self._script.note_validation_start()

    def _checksum_of_weights(self) -> int:
        return checksum(self._trainer.lightning_module.parameters())

    def _are_weights_swapped(self) -> bool:
        """A callback may put averaged weights into the model for a validation. It is collective."""
        if not self._trainer.validating:
            return False
        differ = self._weights_before_validation != self._checksum_of_weights()
        return any(all_gather_item(int(differ), torch.int32))

    def _read_rank_state(self) -> dict[str, Any]:
        """Return plain data that this rank needs back, from a snapshot or from a checkpoint."""
        is_redone = self.interrupted and self._trainer.validating
        script = self._script and self._script.read(redoes_validation=is_redone)
        return {"metrics": self._metrics.read(redo_validation=self.interrupted), "script": script}

    def _write_rank_state(self, ours: loops.Checkpoint, is_last: bool) -> None:
        """This comes several times, last after the hooks that a resume calls again."""
        state = self._own_rank_state(ours)
        assert self._script
        if is_last and (reason := self._edits.excuse or self._loops.excuse):
            self._script.state.excuse(reason)
        # A checkpoint that the script has given to `fit` is of another run.
        self._script.state.write(state.get("script") if self._resumed else None, is_last=is_last)
        if state:
            self._metrics.write(state["metrics"])
        self._set_generators(ours)

    def _own_rank_state(self, ours: loops.Checkpoint) -> dict[str, Any]:
        """A rank that is new takes another's, as all must have the same metrics to reduce."""
        states = ours.get("rank_states") or [{}]
        return dict(states[self._trainer.global_rank % len(states)])

    def _set_generators(self, ours: loops.Checkpoint) -> None:
        """Restore this rank's random generators. A rank that is new keeps its own."""
        saved, rank = ours.get("generators", []), self._trainer.global_rank
        if rank < len(saved):
            set_global_states(saved[rank])

    def _poll_in_validation(self) -> None:
        # A checkpoint holds no gradients, so the fit cannot stop while they are being accumulated.
        if self._handler.should_stop() and not (self.has_advanced and self._loops.is_accumulating):
            if self.has_advanced and self._are_weights_swapped():
                self._validation_polls = 0  # The stop comes after the validation.
                return
            self._earlier_loader_states = None
            self._stop()

    def _at_iteration_end(self) -> None:
        self.has_advanced = True
        at, state, session = self._loops, self._state, self.session
        if self._handler.should_stop():
            if at.can_stop_here and (self._earlier_loader_states or not at.loader_runs_ahead):
                self._stop()
            # A loader that runs a batch ahead is now where the next iteration's save needs it.
            self._earlier_loader_states = at.loader_states() if at.loader_runs_ahead else None
            return
        if not (self._owes_a_save or session.may_snapshot_next):
            # Nothing can be due, and Lightning takes long to say where its loops are.
            if not at.seems_to_accumulate:
                actions = session.boundary(at.last_step, may_stop=False)
                assert actions is NOTHING
        elif at.can_stop_here:
            # Mid-epoch, only a loader that knows its place can resume with the same bits.
            knows_its_place = state.loader_states or not at.loader_runs_ahead
            self._at_boundary(can_snapshot=at.loaders_are_resumable and bool(knows_its_place))
        is_needed = self._owes_a_save or session.may_snapshot_next
        state.loader_states = at.loader_states() if is_needed and at.loader_runs_ahead else None

    def _save_natively(self) -> None:
        if not has_nan_weights(self._trainer.lightning_module):
            self._saves.save_own()
            self.session.native_saved(self._trainer.global_step)

    def _save_for_a_stop(self) -> str:
        """Return what has been done, in words."""
        trainer = self._trainer
        if has_nan_weights(trainer.lightning_module):
            return "not saved, as the weights have NaN"
        if self._is_in_store:  # This save must have what `annotate` would add to Lightning's.
            self._state.loader_states = self._earlier_loader_states
            if trainer.validating:
                set_global_states(self._generators_before_validation)
        self._keep(Actions(save=True, stop=True))
        self.session.wait()
        trainer.strategy.barrier()  # torchrun kills all ranks as soon as one of them exits 75.
        if self._is_in_store:
            return f"saved it in {self._home}"
        return f"saved {short_path(self._saves.last_own_path)}"

    def _stop(self) -> NoReturn:
        trainer = self._trainer
        self.interrupted = True
        if self.saves_last and self.has_advanced and not has_nan_weights(trainer.lightning_module):
            self._saves.save_as_last()  # It comes first, so that resil's own is the newest listed.
        saved = self._save_for_a_stop() if self.has_advanced else "nothing new to save"
        if trainer.is_global_zero:
            _log.warning("stopped on a notice after step %d; %s", trainer.global_step, saved)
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
