"""The epochs of one `Trainer.train`. This wraps private methods, which the tests pin.

The Trainer can resume only from a folder of its own making, finds its place in the data without
the random generators, and tells callbacks of a step before it has evaluated that step.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_callback import ExportableState

from resil.checkpoint.internal import (
    ModuleSettings,
    Position,
    Source,
    base_of,
    global_states,
    is_loader,
    set_global_states,
    start_workers,
)
from resil.core import all_gather_item
from resil.core._errors import exit_details
from resil.core.ipc.remarks import log_once
from resil.core.storage.stores import Location
from resil.core.text import short_path
from resil.integrations import _settings
from resil.integrations._trainer_session import Held, TrainerSession, as_tensor
from resil.integrations.transformers._callback_states import CallbackStates
from resil.integrations.transformers._checkpoints import TrainRun, damaged_checkpoints
from resil.integrations.transformers._damage import read_manifest
from resil.integrations.transformers._folder import CheckpointFolder, barrier, settings_of
from resil.integrations.transformers._place import load_place, save_place
from resil.integrations.transformers._script import TrainerScript
from resil.integrations.transformers._totals import Totals
from resil.training.internal import NOTHING, Actions, Protection, Restored, moved, way_to_start

_log = logging.getLogger("resil.signals")

FOLDER = "resil-snapshots"
_WRAPPED: tuple[str, ...] = ("_run_epoch", "_maybe_log_save_evaluate", "get_resumed_dataloader")
_WRAPPED += ("_load_rng_state", "_save_rng_state", "_finalize_training")
_PROGRESS: tuple[str, ...] = ("epoch", "global_step", "total_flos", "num_input_tokens_seen")
_PROGRESS += ("best_metric", "best_global_step", "best_model_checkpoint")


def can_follow(trainer: Any) -> bool:
    """Whether resil can save and restore this Trainer's model itself."""
    is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    return _is_known(trainer) and not (is_sharded or getattr(trainer.model, "is_quantized", False))


def _is_known(trainer: Any) -> bool:
    return all(hasattr(trainer, name) for name in _WRAPPED)


class TrainerEpochs:
    def __init__(
        self,
        trainer: Any,
        protection: Protection,
        run: TrainRun | None,
        *,
        given: str | None,
        loads_late: bool,
        resumes: bool,
        is_trial: bool,
        ignore_keys_for_eval: list[str] | None,
    ) -> None:
        """With `resumes`, this `train` goes on from the newest state, and so takes snapshots.

        The Trainer has loaded the checkpoint that it was `given`, unless it `loads_late`.
        """
        self._trainer, self._run, self._resumes = trainer, run, resumes
        self._home: Location = run.snapshots if run else Path(trainer.args.output_dir)
        self.session = TrainerSession(
            run.snapshots if run else self._home / FOLDER,
            protection if run else protection._replace(save_every_s=None),
            way_to_start=way_to_start(self._home),
            is_primary_storage=bool(run and run.outlives_output),
        )
        self.first_step: int = trainer.state.global_step
        self.epoch_has_ended = self._is_untracked = False
        self._deferred: dict[str, bool] = {}  # A notice has left these flags of `control` undone.
        self._evaluated: list[str] = []  # The loaders of these sets have persistent workers.
        self._progress = Held(self._read_progress)
        self._held_script = Held(self._read_script)
        self._held_script.is_optional = True
        self._held_weights = Held(lambda: self._script.weights_beside_a_snapshot())
        self._held_weights.is_optional = True
        self._history, self._data = Held(self._read_history), Held(self._read_position)
        self._modules = ModuleSettings({"model": trainer.model})
        self._totals, self._callbacks = Totals(trainer), CallbackStates(trainer)
        self._given, self._ignored_keys = given, ignore_keys_for_eval
        # A log entry has these values of its step, which the Trainer does not keep.
        self._last_step: dict[str, Any] = {"grad_norm": None, "learning_rate": None}
        self.before_next_log: Callable[[], None] | None = None
        self._position: Position | None = None
        self._generators: Any = None  # These are set only if resil has restored them.
        self._generators_before_evaluation: Any = None
        self._has_begun = self._is_in_place = self._owes_a_save = False
        self._owes_an_epochs_end = False
        self._undo = ExitStack()
        self._undo.push(lambda kind, error, traceback: self.session.close(error))
        self._loads_late = loads_late
        if loads_late and trainer.args.eval_on_start:  # The history has it from the first start.
            trainer.args.eval_on_start = False
            self._undo.callback(setattr, trainer.args, "eval_on_start", True)
        self._takes_snapshots, is_known = resumes and can_follow(trainer), _is_known(trainer)
        if not can_follow(trainer):
            self.session.refuse_if_primary(
                "FSDP, DeepSpeed or a quantized model" if is_known else "this older transformers"
            )
        if not resumes:
            self.session.refuse_if_primary("hyperparameter_search")
        # Each trial of a search has a folder of its own.
        self._folder = None if is_trial else CheckpointFolder(trainer, run, self._undo)
        if is_known:
            self._plain = {name: getattr(trainer, name) for name in _WRAPPED}
            for name in _WRAPPED:
                setattr(trainer, name, getattr(self, name))
                self._undo.callback(delattr, trainer, name)
            self._script = TrainerScript(
                trainer, self.session.folder, is_whole=self._takes_snapshots
            )
            self._undo.callback(self._script.close)
            self._undo.callback(self._modules.watch(follows_modes=False))
            return
        self.session.announce(self._resume(given))
        if given and self._is_ours(given):
            self._take_up_edits(read_manifest(Path(given)))
            self._callbacks.write(None)
        if trainer.args.process_index == 0:
            _log.warning(
                "snapshots and an exact resume need transformers 5.25 or later, so a crash goes "
                "back to the Trainer's last checkpoint"
            )

    @property
    def checkpoints(self) -> Path:
        return self._folder.path if self._folder else Path(self._trainer.args.output_dir)

    def close(self, error: BaseException | None = None) -> None:
        self._undo.__exit__(*exit_details(error))

    def defer_evaluation(self) -> None:
        """The resumed run makes the evaluation that is due, and the save that goes with it."""
        if (control := self._trainer.control).should_evaluate:
            self._deferred = {"should_evaluate": True, "should_save": control.should_save}

    def save_for_a_stop(self) -> None:
        """Save what the Trainer's checkpoint would have, where it outlives the output folder."""
        if self._deferred and self._generators_before_evaluation:
            set_global_states(self._generators_before_evaluation)
        self._deferred = self._due_at_the_epochs_end() | self._deferred
        self.session.keep(self._trainer.state.global_step, Actions(save=True, stop=True))
        self.session.wait()

    def _due_at_the_epochs_end(self) -> dict[str, bool]:
        """After a resume from an epoch's last step, the Trainer begins the next epoch at once."""
        args, control = self._trainer.args, self._trainer.control
        if not self._is_at_an_epochs_end or self.epoch_has_ended or control.should_training_stop:
            return {}
        due = {"should_log": True} if args.logging_strategy == "epoch" else {}
        if args.eval_strategy == "epoch":
            due |= {"should_evaluate": True, "should_save": args.save_strategy == "epoch"}
        return due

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
                if self._has_finished:
                    self._end_the_last_epoch(call)
                    return
            if self._generators:
                epoch, steps = divmod(self.first_step, call["num_update_steps_per_epoch"])
                if call["epoch"] < epoch:
                    return
                batches = steps * trainer.args.gradient_accumulation_steps
                call |= {"epochs_trained": epoch, "steps_trained_in_current_epoch": batches}
                call["resume_from_checkpoint"] = FOLDER
                self._script.arrive(begins_an_epoch=not steps)
            self.epoch_has_ended = self._is_untracked = False
            self._plain["_run_epoch"](**call)
        except BaseException as error:
            self.close(error)
            raise

    @property
    def _has_finished(self) -> bool:
        state, control = self._trainer.state, self._trainer.control
        has_stopped_early = self.first_step > 0 and control.should_training_stop
        return bool(has_stopped_early or state.global_step >= state.max_steps)

    def _end_the_last_epoch(self, call: dict[str, Any]) -> None:
        """The last save may have come before the epoch's evaluation, which the script may read."""
        trainer = self._trainer
        trainer.control.should_training_stop = True  # The Trainer would make one more step.
        if self._owes_an_epochs_end:
            handler = trainer.callback_handler
            trainer.control = handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            self._do_what_is_due(call)

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        # A checkpoint of the last epoch's end leaves the Trainer no epoch to run.
        if self._given and self._has_finished and not self._has_begun:
            trainer = self._trainer
            self._run_epoch(
                model=trainer.model_wrapped,
                train_dataloader=trainer.callback_handler.train_dataloader,
                epoch=trainer.state.num_train_epochs - 1,
                trial=trial,
                ignore_keys_for_eval=self._ignored_keys,
                start_time=start_time,
                resume_from_checkpoint=self._given,
            )
        start_time -= self._totals.earlier_s  # The speeds count the steps of earlier starts too.
        return self._plain["_finalize_training"](trial, num_train_samples, start_time)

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
        place |= {"rank_state": self._read_rank_state(), "script": self._read_script()}
        place["weights"] = self._script.weights_beside(folder)
        save_place(folder, args.process_index, place | {"settings": settings_of(self._trainer)})
        self._plain["_save_rng_state"](folder)
        barrier()  # Rank 0 goes on to delete the older checkpoints.

    def _maybe_log_save_evaluate(
        self, loss: Any, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> None:
        """An evaluation draws random numbers, so it belongs to the step before the snapshot."""
        control = self._trainer.control
        self._last_step = {"grad_norm": grad_norm, "learning_rate": kwargs.get("learning_rate")}
        if self.before_next_log:
            self.before_next_log()
        comes_first = not (control.should_evaluate or control.should_save)
        # Without the optimizer, the Trainer's checkpoint is of no use for a resume.
        is_of_no_use = self._trainer.args.save_only_model or self.session.is_primary_storage
        self._owes_a_save |= control.should_save and is_of_no_use
        if comes_first:  # Logging is a collective, in which a rank that is lost would be missed.
            self._at_boundary()
        if control.should_evaluate:
            self._evaluated_sets()
            self._generators_before_evaluation = global_states()
            self._script.note_evaluation(is_running=True)
        self._plain["_maybe_log_save_evaluate"](loss, grad_norm, *args, **kwargs)
        self._generators_before_evaluation = None
        self._script.note_evaluation(is_running=False)
        if not comes_first:
            self._at_boundary()

    def _at_boundary(self) -> None:
        state, control = self._trainer.state, self._trainer.control
        is_last = self.session.is_primary_storage and state.global_step >= state.max_steps
        is_wanted = is_last or not control.should_training_stop
        if is_wanted and self._is_at_an_epochs_end == self.epoch_has_ended:
            actions = self.session.boundary(state.global_step, may_stop=False)
            if is_last or self._owes_a_save:
                actions, self._owes_a_save = actions._replace(save=True), False
            if actions is not NOTHING:
                self.session.keep(state.global_step, actions)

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
        if self._takes_snapshots:
            self._bind()
        restored = self._resume(checkpoint)
        is_ours = bool(checkpoint) and self._is_ours(checkpoint)
        if restored.source and restored.source.kind != "native":
            self._take_up_snapshot()
            place = {"generators": global_states(), "data": self._data.value, "put_off": {}}
            place["script"] = self._held_script.value
            place, is_ours = place | json.loads(self._progress.value), True
            self._script.mend_snapshot(self._held_weights.value)
        elif self._loads_late:
            self._script.load_late(checkpoint)
        if place and is_ours:
            self._take_up_edits(place)
        self.session.announce(restored)
        rank_state = place.get("rank_state", {}) if place else {}
        if is_ours:
            self._write_rank_state(rank_state)
        if not place:
            self._script.write(None)
            return
        is_same_world = place["data"] and place["data"]["ranks"] == trainer.args.world_size
        finds_its_batch = (
            self._has_the_same_batches(rank_state) and self._position and is_same_world
        )
        script = place.get("script") if is_ours else None
        self._script.write(script, finds_its_batch=bool(finds_its_batch))
        if finds_its_batch and self._position:
            self._position.load_state_dict(place["data"])
            self._is_in_place = True
        for name in place["evaluated"]:
            start_workers(base_of(trainer.get_eval_dataloader(None if name == "eval" else name)))
        set_global_states(place["generators"])
        misses_an_epochs_end = False
        if self._is_at_an_epochs_end and not self._has_finished:
            misses_an_epochs_end = self._owes_an_epochs_end
            # What that end brings is among the things put off, and must not be put off again.
            self.epoch_has_ended, self._owes_an_epochs_end = True, False
        vars(trainer.control).update(place["put_off"])
        evaluates_last = trainer.args.eval_strategy == "epoch"
        if misses_an_epochs_end and evaluates_last:
            self._script.end_the_saved_epoch()
        if place["put_off"] or trainer.control.should_log:
            self._do_what_is_due(call)
        if misses_an_epochs_end and not evaluates_last:
            self._script.end_the_saved_epoch()
        self._generators = global_states()

    def _do_what_is_due(self, call: dict[str, Any]) -> None:
        names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
        self._plain["_maybe_log_save_evaluate"](
            self._trainer._tr_loss,  # noqa: SLF001 - the Trainer has no public way
            self._last_step["grad_norm"],
            *map(call.get, names),
            learning_rate=self._last_step["learning_rate"],
        )

    def _read_script(self) -> Any:
        return self._script.read(redoes_evaluation=bool(self._deferred))

    def _read_rank_state(self) -> dict[str, Any]:
        """Return what this rank needs back, from a snapshot or a checkpoint. It must suit JSON."""
        state, control = self._trainer.state, self._trainer.control
        last_step = self._last_step.items()
        return {
            "totals": self._totals.read(),
            "callbacks": self._callbacks.read(),
            "last_step": {
                name: None if value is None else float(value) for name, value in last_step
            },
            "is_log_due": control.should_log,
            "epoch_has_ended": self.epoch_has_ended,
            "stopped_early": control.should_training_stop and state.global_step < state.max_steps,
            "batches": self._batches(),
        }

    def _write_rank_state(self, saved: dict[str, Any]) -> None:
        """It is empty if an earlier release, or another number of ranks, has saved the state."""
        control = self._trainer.control
        self._callbacks.write(saved.get("callbacks"))
        if not saved:
            return
        self._totals.write(saved["totals"])
        self._last_step, control.should_log = saved["last_step"], saved["is_log_due"]
        self.epoch_has_ended = saved["epoch_has_ended"]
        self._owes_an_epochs_end = not self.epoch_has_ended
        # A script that resumes by hand may have stopped for lack of time, and means to go on.
        is_final = bool(self._run) or self._callbacks.has_early_stopping
        control.should_training_stop = saved["stopped_early"] and is_final

    def _batches(self) -> list[int]:
        """Return the size of this rank's batches, and how many of them make a step."""
        trainer = self._trainer
        return [trainer._train_batch_size, trainer.args.gradient_accumulation_steps]  # noqa: SLF001 - the Trainer has no public way

    def _has_the_same_batches(self, rank_state: dict[str, Any]) -> bool:
        """A loader's position counts batches. With others, the Trainer must go by the step."""
        size, count = self._batches()
        # Of an older state only the size is known, and only if it is the Trainer's checkpoint.
        old_size, old_count = rank_state.get(
            "batches", [self._trainer.state.train_batch_size, None]
        )
        if old_count and old_size * old_count != size * count:
            log_once(
                f"a step had {old_size * old_count} samples on each rank and has {size * count} "
                "now, so this epoch repeats or skips some; keep the product of the batch size and "
                "the accumulation"
            )
        return old_size == size and old_count in (count, None)

    def _is_ours(self, checkpoint: str) -> bool:
        return self._run.owns(checkpoint) if self._run else self._resumes

    def _resume(self, given: str | None) -> Restored:
        if not self._resumes:
            return Restored()
        native = []
        if not (given and self._is_ours(given)):
            native = damaged_checkpoints(self.checkpoints, self._run)
        if given and not native:
            native = [Source("native", self.first_step, short_path(given))]
        return self.session.resume(native)

    def _take_up_edits(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        edits = _settings.compare(
            saved.get("settings", {}), settings_of(trainer), self._home, is_done=False
        )
        for index, group in enumerate(trainer.optimizer.param_groups if edits else ()):
            # The Trainer's later groups are for what has no decay, such as the biases.
            has_decay = index == 0 or group.get("weight_decay")
            ours = [edit for edit in edits if has_decay or edit.key != "weight_decay"]
            _settings.apply_edits(ours, "0", group)
        scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
        for edit in edits:
            if edit.key == "lr" and hasattr(scheduler, "base_lrs"):
                scheduler.base_lrs = [
                    moved(rate, edit.was, edit.now) for rate in scheduler.base_lrs
                ]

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

    def _bind(self) -> None:
        trainer = self._trainer
        state = {"model": trainer.model, "optimizer": trainer.optimizer}
        state |= {"scheduler": trainer.lr_scheduler, "modules": self._modules, "data": self._data}
        state |= {"progress": self._progress, "history": self._history, "script": self._held_script}
        state["weights"] = self._held_weights
        if scaler := trainer.accelerator.scaler:
            state["scaler"] = scaler
        self.session.bind_if_of_use(
            state, will_save=bool(self._run) or trainer.args.save_only_model
        )

    def _take_up_snapshot(self) -> None:
        trainer = self._trainer
        history = json.loads(self._history.value.numpy().tobytes())
        progress = json.loads(self._progress.value)
        trainer.state.stateful_callbacks.update(progress.pop("stateful_callbacks"))
        vars(trainer.state).update({n: progress[n] for n in _PROGRESS}, log_history=history)
        best = trainer.state.best_model_checkpoint
        if best and self.session.is_primary_storage and not Path(best).exists():
            trainer.state.best_model_checkpoint = trainer.state.best_global_step = None
            if trainer.args.process_index == 0:
                _log.warning("%s, the best checkpoint so far, has gone with its machine", best)
        trainer._load_callback_state()  # noqa: SLF001 - the Trainer has no public way
        self.first_step = trainer._globalstep_last_logged = trainer.state.global_step  # noqa: SLF001 - the Trainer has no public way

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
        fields["rank_state"] = self._read_rank_state()
        return json.dumps(
            {**fields, "evaluated": self._evaluated_sets(), "put_off": self._deferred}
        )

    def _read_history(self) -> Any:
        return as_tensor(json.dumps(self._trainer.state.log_history, default=str).encode())
