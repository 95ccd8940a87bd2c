"""Bring a fit back from its newest checkpoint or snapshot."""

import logging
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from resil.checkpoint.internal import (
    Flaws,
    ModuleSettings,
    Source,
    global_states,
    set_global_states,
)
from resil.core.ipc.remarks import log_once, report_unprotected
from resil.integrations._trainer_session import TrainerSession
from resil.integrations.lightning._gradients import set_gradients
from resil.integrations.lightning._internals.connector import Checkpoint, fit_loop_state
from resil.integrations.lightning._internals.loops import callbacks_of
from resil.integrations.lightning._internals.restart import Restart, is_inexact
from resil.integrations.lightning._metrics import has_sums
from resil.integrations.lightning._moves import follow_move
from resil.integrations.lightning._parts import CHECKPOINT_KEY, FitParts
from resil.integrations.lightning._state import FitState
from resil.integrations.script_state import Follower
from resil.training.internal import way_to_start

_log = logging.getLogger("resil.signals")

_DATA = "the training data"
_NO_PLACE = "cannot tell its place. Use a DataLoader, or give it state_dict and load_state_dict"
_INEXACT = "lacks the gradients that were being accumulated, or a batch that was fetched ahead"
_CUT_EPOCH = (
    "had ended in the middle of an epoch, and would skip the rest of that. Start afresh with the "
    "new limit"
)
_NO_MASKS = (
    "leaves its masks out of a checkpoint, so pruned weights would grow again. Prune the model "
    "before fit instead"
)


class FitResume:
    def __init__(self, parts: FitParts) -> None:
        self._parts, self._trainer, self._loops = parts, parts.trainer, parts.loops
        self._restart = Restart(parts.trainer, parts.loops)
        self._native: list[Source] = []  # These are the checkpoints that the index offers.
        self._adopted: Checkpoint = {}
        self._resumed = self._loads_late = False
        self._is_first_batch = True

    def begin(self, newest: str | None, native: list[Source]) -> None:
        self._resumed, self._native = bool(newest), native
        self._parts.connector.resume_from(newest)
        # The hooks at the start of a fit then see the weights that they saw the first time.
        self._loads_late = (
            self._resumed and Follower.is_on() and FitState.is_possible(self._trainer)
        )
        if self._loads_late:
            self._parts.connector.leave_the_model_unloaded()

    def restore_modules(self, modules: ModuleSettings) -> None:
        if "modules" in self._adopted:
            own = self._own_rank_state(self._adopted)
            hooks = {key: own[key] for key in own.keys() & {"comm_hooks"}}
            modules.write(self._adopted["modules"] | hooks, True)
            modules.finish_restore()

    def finish(self, session: TrainerSession) -> None:
        """Go on from a snapshot, if there is one that is newer than what Lightning has loaded."""
        trainer, parts, native = self._trainer, self._parts, self._native
        connector, script, metrics = parts.connector, parts.script, parts.metrics
        if not native and (step := connector.loaded_step):
            native = [Source("native", step, "the checkpoint that the script has given to fit")]
        restored = session.resume(native)
        if restored.source and restored.source.kind != "native":
            checkpoint, self._resumed = parts.state.restored_checkpoint(), True
            checkpoint[CHECKPOINT_KEY]["generators"] = [global_states()] * trainer.world_size
            connector.load_instead(checkpoint)
        elif self._loads_late:
            connector.load_again()
        ours = self._adopted
        if self._resumed:
            parts.edits.take_up(ours, connector)
            session.announce(restored, f"; to start afresh, {way_to_start(parts.run_home)}")
            script.mend(ours.get("weights"), connector.loaded_scheduler_states)
        if "position" in ours:
            self._object_to_inexact(ours["position"])
            repeating = partial(script.repeating, "on_train_epoch_start", trainer.lightning_module)
            on_arrival = partial(self._write_rank_state, ours)
            self._restart.carry_on_from(ours["position"], on_arrival, repeating)
        else:
            script.state.write(None, is_last=True)
        self._loops.before_the_first_batch(self._before_the_first_batch)
        if "rank_states" in ours:
            self._loops.wrap(metrics.training_results, "log", metrics.log_despite_edits)
            has_other_ranks = ours["settings"]["ranks"] != trainer.world_size
            if has_other_ranks and has_sums(ours["rank_states"][0]["metrics"]):
                log_once("the number of ranks has changed, so this epoch's metrics are inexact")

    def adopt(self, checkpoint: Checkpoint) -> None:
        """Restore what `annotate` added to the checkpoint."""
        ours = checkpoint.get(CHECKPOINT_KEY, {})
        if len(ours.get("loaders", ())) == self._trainer.world_size:
            states = ours["loaders"][self._trainer.global_rank]
            fit_loop_state(checkpoint)["combined_loader"] = states
        self._adopted = ours
        if self._resumed and ours.get("stopped_early"):
            self._trainer.should_stop = True
        # Each saver keeps its old folder. In a new one, it would forget its best checkpoints.
        savers = self._trainer.checkpoint_callbacks if self._resumed else []
        for saver in savers:
            state = checkpoint.get("callbacks", {}).get(saver.state_key, {})
            if state.get("dirpath"):
                follow_move(state, ours.get("project"), self._parts.project)
                folder = state["dirpath"]
                has_gone = "://" not in folder and not os.path.isdir(folder)
                if not self._trainer.strategy.broadcast(has_gone):
                    saver.dirpath = folder

    def around_the_first_hooks(self, hooks: Callable[[], None]) -> None:
        trainer = self._trainer
        self._parts.edits.apply_to_optimizers()
        owners = trainer.lightning_module, *trainer.callbacks
        with (
            self._parts.script.repeating("on_train_start", *owners)
            if self._resumed
            else nullcontext()
        ):
            hooks()
        self._object_to_repeated_data()

    def note_batch(self) -> None:
        if self._is_first_batch and not self._loops.loaders_are_resumable:
            problem = f"a resume in the middle of a pass will be refused, as {_DATA} {_NO_PLACE}"
            report_unprotected(problem, is_lasting=True)
        self._is_first_batch = False

    def _before_the_first_batch(self) -> None:
        if callbacks_of(self._trainer, "ModelPruning"):
            if self._resumed and self._adopted.get("is_pruned", True):
                Flaws("ModelPruning").refuse(_NO_MASKS)
            problem = f"a resume after the pruning will be refused, as ModelPruning {_NO_MASKS}"
            report_unprotected(problem, is_lasting=True)
        ended_early = self._adopted.get("position", {}).get("ends_in_mid_epoch")
        if self._resumed and ended_early and not self._loops.batches_done:
            Flaws("the fit").refuse(_CUT_EPOCH)
        self._parts.script.state.note_start()

    def _object_to_inexact(self, position: dict[str, Any]) -> None:
        if is_inexact(position) and self._resumed:  # Only an earlier release has listed such a one.
            Flaws("the newest checkpoint").refuse(_INEXACT)
        elif is_inexact(position):
            log_once(f"the checkpoint that the script has given to fit {_INEXACT}")

    def _object_to_repeated_data(self) -> None:
        done = self._loops.batches_done
        if done and self._resumed and not self._loops.loaders_are_resumable:
            Flaws(_DATA).refuse(_NO_PLACE)
            return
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

    def _write_rank_state(self, ours: Checkpoint, is_last: bool) -> None:
        """This comes several times, last after the hooks that a resume calls again."""
        state = self._own_rank_state(ours)
        if is_last and (reason := self._parts.edits.excuse or self._restart.excuse):
            self._parts.script.state.excuse(reason)
        # A checkpoint that the script has given to `fit` is of another run.
        self._parts.script.state.write(
            state.get("script") if self._resumed else None, is_last=is_last
        )
        if state:
            self._parts.metrics.write(state["metrics"])
            gradients = state.get("gradients", ours["rank_states"][0].get("gradients"))
            if is_last and self._resumed and gradients is not None:
                set_gradients(self._trainer.lightning_module, gradients)
        self._set_generators(ours)
        is_same_world = ours.get("settings", {}).get("ranks") == self._trainer.world_size
        if not is_last and is_same_world and "generators_before_the_fetch" in state:
            set_global_states(state["generators_before_the_fetch"])

    def _own_rank_state(self, ours: Checkpoint) -> dict[str, Any]:
        """A rank that is new takes another's, as all must have the same metrics to reduce."""
        states = ours.get("rank_states") or [{}]
        return dict(states[self._trainer.global_rank % len(states)])

    def _set_generators(self, ours: Checkpoint) -> None:
        """Restore this rank's random generators. A rank that is new keeps its own."""
        saved, rank = ours.get("generators", []), self._trainer.global_rank
        if rank < len(saved):
            set_global_states(saved[rank])
