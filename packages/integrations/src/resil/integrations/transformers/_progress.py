"""Where a `train` is: what a save needs beyond the weights, the optimizer and the scheduler."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any

from transformers.trainer_callback import ExportableState

from resil.checkpoint.internal import (
    ModuleSettings,
    Position,
    global_states,
)
from resil.integrations._trainer_session import Held, as_tensor
from resil.integrations.transformers._callback_states import CallbackStates
from resil.integrations.transformers._folder import settings_of
from resil.integrations.transformers._script import TrainerScript
from resil.integrations.transformers._step_size import StepSize
from resil.integrations.transformers._totals import Totals

_log = logging.getLogger("resil.signals")

_PROGRESS: tuple[str, ...] = ("epoch", "global_step", "total_flos", "num_input_tokens_seen")
_PROGRESS += ("best_metric", "best_global_step", "best_model_checkpoint")


class TrainProgress:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.first_step: int = trainer.state.global_step
        self.epoch_has_ended = self.owes_an_epochs_end = False
        self.deferred: dict[str, bool] = {}  # A notice has left these flags of `control` undone.
        # A log entry has these values of its step, which the Trainer does not keep.
        self.last_step: dict[str, Any] = {"grad_norm": None, "learning_rate": None}
        self._epoch: tuple[int, int] | None = None  # It has the epoch, and the step at its start.
        self.resumes_in: tuple[int, int] | None = None  # It has an epoch, and its steps so far.
        self.position: Position | None = None
        self.is_untracked = False  # The Trainer reads the rest of this epoch from another loader.
        self.generators_before_evaluation: Any = None
        self.modules = ModuleSettings({"model": trainer.model})
        self.totals, self.callbacks = Totals(trainer), CallbackStates(trainer)
        self.script, self.step_size = TrainerScript(trainer), StepSize(trainer)
        self._evaluated: list[str] = []  # The loaders of these sets have persistent workers.
        self._held = {
            "data": Held(self._read_position),
            "progress": Held(self._read_progress),
            "history": Held(self._read_history),
            "script": Held(self._read_script),
            "weights": Held(self.script.weights_beside_a_snapshot),
        }
        self._held["script"].is_optional = self._held["weights"].is_optional = True

    def begin_epoch(self, epoch: int, steps_done: int) -> None:
        self._epoch = epoch, self._trainer.state.global_step - steps_done
        self.epoch_has_ended = self.is_untracked = False
        if not steps_done:
            self.step_size.odd_samples = 0

    def _where_to_resume(self) -> tuple[int, int] | None:
        """The step does not tell, if the data has no length or a callback has ended an epoch."""
        if not self._epoch:
            return self.resumes_in
        epoch, first_step = self._epoch
        if self.epoch_has_ended or self.is_at_an_epochs_end:
            return epoch + 1, 0
        return epoch, self._trainer.state.global_step - first_step

    def entries(self) -> dict[str, Any]:
        """Return all that a snapshot has."""
        trainer = self._trainer
        state = {"model": trainer.model, "optimizer": trainer.optimizer}
        state |= {"scheduler": trainer.lr_scheduler, "modules": self.modules, **self._held}
        if scaler := trainer.accelerator.scaler:
            state["scaler"] = scaler
        return state

    def place_beside(self, checkpoint: str) -> dict[str, Any]:
        """Return what a checkpoint of the Trainer's lacks."""
        trainer = self._trainer
        generators = self.generators_before_evaluation if self.deferred else None
        return {
            "data": self._read_position(),
            "modules": self.modules.read(),
            "generators": generators or global_states(),
            "evaluated": self.evaluated_sets(),
            "put_off": self.due_at_the_epochs_end() | self.deferred,
            "step": trainer.state.global_step,
            "ranks": trainer.args.world_size,
            "rank_state": self._read_rank_state(),
            "script": self._read_script(),
            "weights": self.script.weights_beside(checkpoint),
            "settings": settings_of(trainer),
        }

    def take_up_snapshot(self, *, has_lost_checkpoints: bool) -> dict[str, Any]:
        """Hand the restored entries to the Trainer. Return the rest as `place_beside` has it."""
        trainer, held = self._trainer, {name: entry.value for name, entry in self._held.items()}
        history = json.loads(held["history"].numpy().tobytes())
        progress = json.loads(held["progress"])
        trainer.state.stateful_callbacks.update(progress.pop("stateful_callbacks"))
        vars(trainer.state).update({n: progress[n] for n in _PROGRESS}, log_history=history)
        best = trainer.state.best_model_checkpoint
        if best and has_lost_checkpoints and not Path(best).exists():
            trainer.state.best_model_checkpoint = trainer.state.best_global_step = None
            if trainer.args.process_index == 0:
                _log.warning("%s, the best checkpoint so far, has gone with its machine", best)
        trainer._load_callback_state()  # noqa: SLF001 - the Trainer has no public way
        self.first_step = trainer._globalstep_last_logged = trainer.state.global_step  # noqa: SLF001 - the Trainer has no public way
        self.script.mend_snapshot(held["weights"])
        place = {"generators": global_states(), "data": held["data"], "script": held["script"]}
        return {**place, "put_off": {}, **progress}

    @property
    def has_finished(self) -> bool:
        state, control = self._trainer.state, self._trainer.control
        has_stopped_early = self.first_step > 0 and control.should_training_stop
        return bool(has_stopped_early or state.global_step >= state.max_steps)

    @property
    def is_at_an_epochs_end(self) -> bool:
        trainer = self._trainer
        if self.position and not self.is_untracked and self.position.pass_is_over:
            return True  # A stream has run out in the middle of this step's batches.
        return bool(trainer.control.should_epoch_stop or float(trainer.state.epoch).is_integer())

    def defer_evaluation(self) -> None:
        """The resumed run makes the evaluation that is due, and the save that goes with it."""
        if (control := self._trainer.control).should_evaluate:
            self.deferred = {"should_evaluate": True, "should_save": control.should_save}

    def due_at_the_epochs_end(self) -> dict[str, bool]:
        """After a resume from an epoch's last step, the Trainer begins the next epoch at once."""
        args, control = self._trainer.args, self._trainer.control
        if not self.is_at_an_epochs_end or self.epoch_has_ended or control.should_training_stop:
            return {}
        due = {"should_log": True} if args.logging_strategy == "epoch" else {}
        if args.eval_strategy == "epoch":
            due |= {"should_evaluate": True, "should_save": args.save_strategy == "epoch"}
        return due

    def evaluated_sets(self) -> list[str]:
        """An evaluation that a notice cuts off does not count, as it will be made again."""
        if not (self.deferred and self.generators_before_evaluation):
            self._evaluated = list(getattr(self._trainer, "_eval_dataloaders", ()))
        return self._evaluated

    def _read_position(self) -> dict[str, Any] | None:
        position = None if self.is_untracked else self.position
        return position.state_dict(end_the_pass=self.is_at_an_epochs_end) if position else None

    def _read_script(self) -> Any:
        return self.script.read(redoes_evaluation=bool(self.deferred))

    def _read_rank_state(self) -> dict[str, Any]:
        """Return what this rank needs back, from a snapshot or a checkpoint. It must suit JSON."""
        state, control = self._trainer.state, self._trainer.control
        last_step = self.last_step.items()
        return {
            "totals": self.totals.read(),
            "callbacks": self.callbacks.read(),
            "last_step": {
                name: None if value is None else float(value) for name, value in last_step
            },
            "is_log_due": control.should_log,
            "epoch_has_ended": self.epoch_has_ended,
            "stopped_early": control.should_training_stop and state.global_step < state.max_steps,
            "step_size": self.step_size.read(),
            "resumes_in": self._where_to_resume(),
            "ends_its_epoch": control.should_epoch_stop,
        }

    def write_rank_state(self, saved: dict[str, Any], *, resumes_by_itself: bool) -> None:
        """It is empty if an earlier release, or another number of ranks, has saved the state."""
        control = self._trainer.control
        self.callbacks.write(saved.get("callbacks"))
        if not saved:
            return
        self.totals.write(saved["totals"])
        self.last_step, control.should_log = saved["last_step"], saved["is_log_due"]
        self.epoch_has_ended = saved["epoch_has_ended"]
        self.resumes_in = saved.get("resumes_in")
        control.should_epoch_stop = saved.get("ends_its_epoch", False)
        self.owes_an_epochs_end = not self.epoch_has_ended
        # A script that resumes by hand may have stopped for lack of time, and means to go on.
        is_final = resumes_by_itself or self.callbacks.has_early_stopping
        control.should_training_stop = saved["stopped_early"] and is_final

    def _read_progress(self) -> str:
        trainer = self._trainer
        # The limits and intervals are those of the arguments, which the user may have changed.
        fields = {name: getattr(trainer.state, name) for name in _PROGRESS}
        callbacks = trainer.callback_handler.callbacks
        stateful = (callback for callback in callbacks if isinstance(callback, ExportableState))
        fields["stateful_callbacks"] = {
            type(callback).__name__: callback.state() for callback in stateful
        }
        fields["settings"] = settings_of(self._trainer)
        fields["ranks"] = trainer.args.world_size
        fields["rank_state"] = self._read_rank_state()
        return json.dumps({**fields, "evaluated": self.evaluated_sets(), "put_off": self.deferred})

    def _read_history(self) -> Any:
        return as_tensor(json.dumps(self._trainer.state.log_history, default=str).encode())
