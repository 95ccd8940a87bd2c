"""Snapshots for one `Trainer.train`. This wraps private methods, which the tests pin.

The Trainer can resume only from a folder of its own making, and tells callbacks of a step before
it has evaluated that step.
"""

from __future__ import annotations

import json
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers.trainer_callback import ExportableState

from resil.checkpoint._state.generators import global_states, set_global_states
from resil.signals._snapshots import Held, Protection, TrainerSnapshots, as_tensor

_log = logging.getLogger("resil.signals")

FOLDER = "resil-snapshots"
_WRAPPED = ("_run_epoch", "_maybe_log_save_evaluate", "_load_rng_state")
_PROGRESS: tuple[str, ...] = ("epoch", "global_step", "total_flos", "num_input_tokens_seen")
_PROGRESS += ("best_metric", "best_global_step", "best_model_checkpoint")


class Epochs:
    def __init__(self, trainer: Any, protection: Protection, *, resumes: bool) -> None:
        self._trainer = trainer
        self.snapshots = TrainerSnapshots(protection, trainer.args.process_index)
        self.first_step: int = trainer.state.global_step
        self.epoch_has_ended = False
        self._progress = Held(self._read_progress, is_common=True)
        self._history = Held(self._read_history)
        self._history_as_text = -1, as_tensor(b" ")
        self._generators: Any = None  # These are set only if a snapshot has been restored.
        self._has_begun = False
        self._undo = ExitStack()
        self._undo.callback(self.snapshots.close)
        is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        if not resumes or is_sharded or getattr(trainer.model, "is_quantized", False):
            return
        if all(hasattr(trainer, name) for name in _WRAPPED):
            self._plain = {name: getattr(trainer, name) for name in _WRAPPED}
            for name in _WRAPPED:
                setattr(trainer, name, getattr(self, name))
                self._undo.callback(delattr, trainer, name)
        elif protection.overhead and trainer.args.process_index == 0:
            _log.warning(
                "snapshots need a newer transformers, so a crash goes back to a checkpoint"
            )

    def close(self) -> None:
        self._undo.close()

    def _run_epoch(self, **place: Any) -> None:
        try:
            if not self._has_begun:
                self._has_begun = True
                self._restore()
            if self._generators:
                epoch, steps = divmod(self.first_step, place["num_update_steps_per_epoch"])
                if place["epoch"] < epoch:
                    return
                batches = steps * self._trainer.args.gradient_accumulation_steps
                place |= {"epochs_trained": epoch, "steps_trained_in_current_epoch": batches}
                place["resume_from_checkpoint"] = FOLDER
            self.epoch_has_ended = False
            self._plain["_run_epoch"](**place)
        except BaseException:
            self.close()
            raise

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._generators:
            set_global_states(self._generators)
        else:
            self._plain["_load_rng_state"](checkpoint)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """An evaluation draws random numbers, so it belongs to the step before the snapshot."""
        control = self._trainer.control
        comes_first = not (control.should_evaluate or control.should_save)
        if comes_first:  # Logging is a collective, in which a rank that is lost would be missed.
            self._snapshot()
        self._plain["_maybe_log_save_evaluate"](*args, **kwargs)
        if not comes_first:
            self._snapshot()

    def _snapshot(self) -> None:
        state, control = self._trainer.state, self._trainer.control
        ends_epoch = control.should_epoch_stop or float(state.epoch).is_integer()
        # A Trainer that resumes at its last step makes one more.
        if not control.should_training_stop and ends_epoch == self.epoch_has_ended:
            self.snapshots.take(state.global_step)

    def _restore(self) -> None:
        trainer, optimizer = self._trainer, self._trainer.optimizer
        while hasattr(optimizer, "optimizer"):  # accelerate has wrapped it.
            optimizer = optimizer.optimizer
        state = {"model": trainer.model, "optimizer": optimizer, "scheduler": trainer.lr_scheduler}
        state |= {"progress": self._progress, "history": self._history}
        if scaler := trainer.accelerator.scaler:
            state["scaler"] = scaler
        folder = Path(trainer.args.output_dir, FOLDER)
        if self.snapshots.open(folder, state, [optimizer], self.first_step):
            self._generators = global_states()
            history = json.loads(self._history.value.numpy().tobytes())
            progress = json.loads(self._progress.value)
            trainer.state.stateful_callbacks.update(progress.pop("stateful_callbacks"))
            vars(trainer.state).update(progress, log_history=history)
            trainer._load_callback_state()
            self.first_step = trainer._globalstep_last_logged = trainer.state.global_step

    def _read_progress(self) -> str:
        trainer = self._trainer
        # The limits and intervals are those of the arguments, which the user may have changed.
        fields = {name: getattr(trainer.state, name) for name in _PROGRESS}
        callbacks = trainer.callback_handler.callbacks
        stateful = (each for each in callbacks if isinstance(each, ExportableState))
        fields["stateful_callbacks"] = {type(each).__name__: each.state() for each in stateful}
        return json.dumps(fields)

    def _read_history(self) -> Any:
        history = self._trainer.state.log_history
        if len(history) != self._history_as_text[0]:
            self._history_as_text = (
                len(history),
                as_tensor(json.dumps(history, default=str).encode()),
            )
        return self._history_as_text[1]
