"""The epochs of one `Trainer.train`. This wraps private methods, which the tests pin.

The Trainer can resume only from a folder of its own making, finds its place in the data without
the random generators, and tells callbacks of a step before it has evaluated that step.
"""

from __future__ import annotations

import json
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_callback import ExportableState

from resil.checkpoint._state.data.iterators import start_workers
from resil.checkpoint._state.data.position import Position
from resil.checkpoint._state.data.wrappers import base_of, is_loader
from resil.checkpoint._state.generators import global_states, set_global_states
from resil.checkpoint._state.settings import ModuleSettings
from resil.core import all_gather_item
from resil.core.storage.stores import Location
from resil.integrations import _settings
from resil.integrations._snapshots import Held, Protection, TrainerSnapshots, as_tensor
from resil.integrations.transformers._checkpoints import Run
from resil.integrations.transformers._folder import CheckpointFolder, barrier
from resil.integrations.transformers._place import load_place, save_place
from resil.training._save_timer import SaveTimer

_log = logging.getLogger("resil.signals")

FOLDER = "resil-snapshots"
_WRAPPED: tuple[str, ...] = ("_run_epoch", "_maybe_log_save_evaluate", "get_resumed_dataloader")
_WRAPPED += ("_load_rng_state", "_save_rng_state")
_PROGRESS: tuple[str, ...] = ("epoch", "global_step", "total_flos", "num_input_tokens_seen")
_PROGRESS += ("best_metric", "best_global_step", "best_model_checkpoint")


class TrainerEpochs:
    def __init__(
        self,
        trainer: Any,
        protection: Protection,
        run: Run | None,
        *,
        resumes: bool,
        is_trial: bool,
    ) -> None:
        """With `resumes`, this `train` goes on from the newest state, and so takes snapshots."""
        self._trainer, self._run, self._resumes = trainer, run, resumes
        self._timer = run and SaveTimer(run.save_every_s, _from_rank_0, run.snapshots)
        self.snapshots = TrainerSnapshots(
            protection,
            trainer.args.process_index,
            are_all_there_is=bool(run and run.outlives_output),
        )
        self.first_step: int = trainer.state.global_step
        self.epoch_has_ended = self._is_untracked = False
        self._deferred: dict[str, bool] = {}  # A notice has left these flags of `control` undone.
        self._evaluated: list[str] = []  # The loaders of these sets have persistent workers.
        self._progress = Held(self._read_progress, is_common=True)
        self._history, self._data = Held(self._read_history), Held(self._read_position)
        self._history_as_text = -1, as_tensor(b" ")
        self._modules = ModuleSettings({"model": trainer.model})
        self._position: Position | None = None
        self._generators: Any = None  # These are set only if resil has restored them.
        self._generators_before_evaluation: Any = None
        self._has_begun = self._is_in_place = self._owes_a_save = False
        self._undo = ExitStack()
        self._undo.callback(self.snapshots.close)
        is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        is_quantized = getattr(trainer.model, "is_quantized", False)
        self._takes_snapshots = resumes and not (is_sharded or is_quantized)
        is_known = all(hasattr(trainer, name) for name in _WRAPPED)
        if is_sharded or is_quantized or not is_known:
            self.snapshots.refuse_if_needed(
                "FSDP, DeepSpeed or a quantized model" if is_known else "this older transformers"
            )
        if not resumes:
            self.snapshots.refuse_if_needed("hyperparameter_search")
        self.checkpoints = Path(trainer.args.output_dir)
        if not is_trial:  # Each trial of a search has a folder of its own.
            self.checkpoints = CheckpointFolder(trainer, run, self._undo).path
        if is_known:
            self._plain = {name: getattr(trainer, name) for name in _WRAPPED}
            for name in _WRAPPED:
                setattr(trainer, name, getattr(self, name))
                self._undo.callback(delattr, trainer, name)
            self._undo.callback(self._modules.watch())
        elif trainer.args.process_index == 0:
            _log.warning(
                "snapshots and an exact resume need transformers 5.25 or later, so a crash goes "
                "back to the Trainer's last checkpoint"
            )

    def close(self) -> None:
        self._undo.close()

    def defer_evaluation(self) -> None:
        """The resumed run makes the evaluation that is due, and the save that goes with it."""
        if (control := self._trainer.control).should_evaluate:
            self._deferred = {"should_evaluate": True, "should_save": control.should_save}

    def save_for_a_stop(self) -> None:
        """Save what the Trainer's checkpoint would have, where it outlives the output folder."""
        if self._deferred and self._generators_before_evaluation:
            set_global_states(self._generators_before_evaluation)
        self._deferred = self._due_at_the_epochs_end() | self._deferred
        self.snapshots.take(self._trainer.state.global_step, also_save=True)
        self.snapshots.wait()

    def _due_at_the_epochs_end(self) -> dict[str, bool]:
        """After a resume from an epoch's last step, the Trainer begins the next epoch at once."""
        args, control = self._trainer.args, self._trainer.control
        is_to_come = self._is_at_an_epochs_end and not self.epoch_has_ended
        if is_to_come and args.eval_strategy == "epoch" and not control.should_training_stop:
            return {"should_evaluate": True, "should_save": args.save_strategy == "epoch"}
        return {}

    def _evaluated_sets(self) -> list[str]:
        """An evaluation that a notice cuts off does not count, as it will be made again."""
        if not (self._deferred and self._generators_before_evaluation):
            self._evaluated = list(getattr(self._trainer, "_eval_dataloaders", ()))
        return self._evaluated

    def _run_epoch(self, **call: Any) -> None:
        trainer = self._trainer
        try:
            if not self._has_begun:
                self._has_begun = True
                self._restore(call)
            if trainer.state.global_step >= trainer.state.max_steps:
                trainer.control.should_training_stop = True  # The Trainer would make one more step.
                return
            if self._generators:
                epoch, steps = divmod(self.first_step, call["num_update_steps_per_epoch"])
                if call["epoch"] < epoch:
                    return
                batches = steps * trainer.args.gradient_accumulation_steps
                call |= {"epochs_trained": epoch, "steps_trained_in_current_epoch": batches}
                call["resume_from_checkpoint"] = FOLDER
            self.epoch_has_ended = self._is_untracked = False
            self._plain["_run_epoch"](**call)
        except BaseException:
            self.close()
            raise

    def get_resumed_dataloader(self, loader: Any, batches: int) -> Any:
        if self._is_in_place:
            return loader
        self._is_untracked = True  # The Trainer makes another loader for the rest of this epoch.
        return self._plain["get_resumed_dataloader"](loader, batches)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The Trainer calls this only after it has loaded the first batches, which may draw."""
        if not self._generators:
            self._plain["_load_rng_state"](checkpoint)
        elif not self._is_in_place:
            set_global_states(self._generators)

    def _save_rng_state(self, folder: str) -> None:
        args = self._trainer.args
        place: dict[str, Any] = {"data": self._read_position(), "modules": self._modules.read()}
        generators = self._generators_before_evaluation if self._deferred else None
        place |= {"generators": generators or global_states(), "evaluated": self._evaluated_sets()}
        place |= {"put_off": self._due_at_the_epochs_end() | self._deferred}
        place |= {"step": self._trainer.state.global_step, "ranks": args.world_size}
        save_place(folder, args.process_index, place | {"settings": self._read_settings()})
        self._plain["_save_rng_state"](folder)
        barrier()  # Rank 0 goes on to delete the older checkpoints.

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """An evaluation draws random numbers, so it belongs to the step before the snapshot."""
        control = self._trainer.control
        comes_first = not (control.should_evaluate or control.should_save)
        # Without the optimizer, the Trainer's checkpoint is of no use for a resume.
        is_of_no_use = self._trainer.args.save_only_model or self.snapshots.are_all_there_is
        self._owes_a_save |= control.should_save and is_of_no_use
        if comes_first:  # Logging is a collective, in which a rank that is lost would be missed.
            self._snapshot()
        if control.should_evaluate:
            self._evaluated_sets()
            self._generators_before_evaluation = global_states()
        self._plain["_maybe_log_save_evaluate"](*args, **kwargs)
        self._generators_before_evaluation = None
        if not comes_first:
            self._snapshot()

    def _snapshot(self) -> None:
        state, control = self._trainer.state, self._trainer.control
        is_last = self.snapshots.are_all_there_is and state.global_step >= state.max_steps
        is_wanted = is_last or not control.should_training_stop
        if is_wanted and self._is_at_an_epochs_end == self.epoch_has_ended:
            if self._timer and (is_last or self._timer.is_due()):
                self._owes_a_save = True
                self._timer.restart()
            self.snapshots.take(state.global_step, also_save=self._owes_a_save)
            self._owes_a_save = False

    @property
    def _is_at_an_epochs_end(self) -> bool:
        trainer = self._trainer
        return bool(trainer.control.should_epoch_stop or float(trainer.state.epoch).is_integer())

    def _read_position(self) -> dict[str, Any] | None:
        position = None if self._is_untracked else self._position
        return position.state_dict(end_the_pass=self._is_at_an_epochs_end) if position else None

    def _restore(self, call: dict[str, Any]) -> None:
        trainer, loader = self._trainer, call["train_dataloader"]
        if is_loader(loader) and not trainer.args.ignore_data_skip:
            self._position = Position.of(loader)
        checkpoint = call["resume_from_checkpoint"]
        place = self._load_place(checkpoint)
        if place and (self._run.owns(checkpoint) if self._run else self._resumes):
            self._refuse_edits(place)
        if self._takes_snapshots and self._restore_snapshot():
            place = {"generators": global_states(), "data": self._data.value, "put_off": {}}
            place |= json.loads(self._progress.value)
            self._refuse_edits(place)
        if not place:
            return
        if self._position and place["data"] and place["data"]["ranks"] == trainer.args.world_size:
            self._position.load_state_dict(place["data"])
            self._is_in_place = True
        for name in place["evaluated"]:
            start_workers(base_of(trainer.get_eval_dataloader(None if name == "eval" else name)))
        set_global_states(place["generators"])
        if place["put_off"]:
            vars(trainer.control).update(place["put_off"])
            names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
            self._plain["_maybe_log_save_evaluate"](trainer._tr_loss, None, *map(call.get, names))
        self._generators = global_states()

    def _read_settings(self) -> dict[str, float]:
        """A checkpoint replaces the optimizer's groups, but not its defaults."""
        args, optimizer = self._trainer.args, self._trainer.optimizer
        defaults = {**getattr(optimizer, "defaults", {}), "weight_decay": args.weight_decay}
        return _settings.optimizer_settings({"0": defaults}) | {"ranks": args.world_size}

    def _refuse_edits(self, place: dict[str, Any]) -> None:
        home: Location = self._run.snapshots if self._run else self.checkpoints
        _settings.compare(place.get("settings", {}), self._read_settings(), home, is_done=False)

    def _load_place(self, checkpoint: str | None) -> dict[str, Any] | None:
        args = self._trainer.args
        place = load_place(checkpoint, args.process_index) if checkpoint else None
        fits = place and (place["step"], place["ranks"]) == (self.first_step, args.world_size)
        if place and place["ranks"] != args.world_size and args.process_index == 0:
            _log.warning(
                "the number of ranks has changed, so the Trainer finds its place in the data by "
                "the step alone; keep the global batch size, or it repeats or skips samples"
            )
        if not all(all_gather_item(int(bool(fits)), torch.int32)):
            return None
        assert place
        self._modules.write(place["modules"], True)
        self._modules.finish_restore()
        return place

    def _restore_snapshot(self) -> bool:
        trainer = self._trainer
        state = {"model": trainer.model, "optimizer": trainer.optimizer}
        state |= {"scheduler": trainer.lr_scheduler, "modules": self._modules, "data": self._data}
        state |= {"progress": self._progress, "history": self._history}
        if scaler := trainer.accelerator.scaler:
            state["scaler"] = scaler
        folder = self._run.snapshots if self._run else Path(trainer.args.output_dir, FOLDER)
        will_save = bool(self._run) or trainer.args.save_only_model
        if not self.snapshots.open(folder, state, self.first_step, will_save=will_save):
            return False
        history = json.loads(self._history.value.numpy().tobytes())
        progress = json.loads(self._progress.value)
        trainer.state.stateful_callbacks.update(progress.pop("stateful_callbacks"))
        vars(trainer.state).update({n: progress[n] for n in _PROGRESS}, log_history=history)
        best = trainer.state.best_model_checkpoint
        if best and self.snapshots.are_all_there_is and not Path(best).exists():
            trainer.state.best_model_checkpoint = trainer.state.best_global_step = None
            if trainer.args.process_index == 0:
                _log.warning("%s, the best checkpoint so far, has gone with its machine", best)
        trainer._load_callback_state()
        self.first_step = trainer._globalstep_last_logged = trainer.state.global_step
        return True

    def _read_progress(self) -> str:
        trainer = self._trainer
        # The limits and intervals are those of the arguments, which the user may have changed.
        fields = {name: getattr(trainer.state, name) for name in _PROGRESS}
        callbacks = trainer.callback_handler.callbacks
        stateful = (each for each in callbacks if isinstance(each, ExportableState))
        fields["stateful_callbacks"] = {type(each).__name__: each.state() for each in stateful}
        fields["settings"] = self._read_settings()
        return json.dumps(
            {**fields, "evaluated": self._evaluated_sets(), "put_off": self._deferred}
        )

    def _read_history(self) -> Any:
        history = self._trainer.state.log_history
        if len(history) != self._history_as_text[0]:
            self._history_as_text = (
                len(history),
                as_tensor(json.dumps(history, default=str).encode()),
            )
        return self._history_as_text[1]


def _from_rank_0(value: float) -> float:
    return all_gather_item(value, torch.float64)[0]
