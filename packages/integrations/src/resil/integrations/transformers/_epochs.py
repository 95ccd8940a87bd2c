"""The epochs of one `Trainer.train`. This wraps private methods, which the tests pin.

The Trainer can resume only from a folder of its own making, finds its place in the data without
the random generators, and tells callbacks of a step before it has evaluated that step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from resil.checkpoint.internal import (
    Position,
    global_states,
    is_loader,
    set_global_states,
)
from resil.core._errors import exit_details
from resil.core.storage.stores import Location
from resil.integrations._trainer_session import TrainerSession
from resil.integrations.transformers._checkpoints import TrainRun
from resil.integrations.transformers._folder import CheckpointFolder, barrier
from resil.integrations.transformers._place import save_place
from resil.integrations.transformers._progress import TrainProgress
from resil.integrations.transformers._resume import TrainResume
from resil.training.internal import NOTHING, Actions, Protection, way_to_start

FOLDER = "resil-snapshots"
_WRAPPED: tuple[str, ...] = ("_run_epoch", "_maybe_log_save_evaluate", "get_resumed_dataloader")
_WRAPPED += ("_load_rng_state", "_save_rng_state", "_finalize_training")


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
        self._trainer = trainer
        home: Location = run.snapshots if run else Path(trainer.args.output_dir)
        self.session = TrainerSession(
            run.snapshots if run else home / FOLDER,
            protection if run else protection._replace(save_every_s=None),
            way_to_start=way_to_start(home),
            is_primary_storage=bool(run and run.outlives_output),
        )
        self.progress = TrainProgress(trainer)
        self._resume = TrainResume(trainer, self.session, self.progress, run, resumes=resumes)
        self._given, self._ignored_keys = given, ignore_keys_for_eval
        self.before_next_log: Callable[[], None] | None = None
        self._generators: Any = None  # These are set only if resil has restored them.
        self._next_epoch: int | None = None  # So is this, unless the run has finished.
        self._has_begun = self._owes_a_save = False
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
            self.progress.script.begin(self.session.folder, is_whole=self._takes_snapshots)
            self._undo.callback(self.progress.script.close)
            self._undo.callback(self.progress.modules.watch(follows_modes=False))
        else:
            self._resume.follow_an_older_trainer(given, self.checkpoints)

    @property
    def checkpoints(self) -> Path:
        return self._folder.path if self._folder else Path(self._trainer.args.output_dir)

    def close(self, error: BaseException | None = None) -> None:
        self._undo.__exit__(*exit_details(error))

    def save_for_a_stop(self) -> None:
        """Save what the Trainer's checkpoint would have, where it outlives the output folder."""
        if self.progress.deferred and self.progress.generators_before_evaluation:
            set_global_states(self.progress.generators_before_evaluation)
        self.progress.deferred = self.progress.due_at_the_epochs_end() | self.progress.deferred
        self.session.keep(self._trainer.state.global_step, Actions(save=True, stop=True))
        self.session.wait()

    @property
    def needs_own_saves(self) -> bool:
        """A checkpoint that has no link in the run's folder may go as the script starts again."""
        return bool(self._folder and self._folder.is_unlinked and self.session.engine)

    def _run_epoch(self, **call: Any) -> None:
        with self._closing_on_error():
            if not self._has_begun:
                self._begin(call)
                if self.progress.has_finished:
                    return
            epoch, steps = self._first_epoch(call["num_update_steps_per_epoch"])
            if self._next_epoch is not None:
                if call["epoch"] < self._next_epoch:
                    return
                # After smaller steps, the Trainer takes itself for being in a later epoch.
                call["epoch"], self._next_epoch = self._next_epoch, self._next_epoch + 1
                self._trainer.control.should_epoch_stop = False
                batches = steps * self._trainer.args.gradient_accumulation_steps
                call |= {"epochs_trained": epoch, "steps_trained_in_current_epoch": batches}
                call["resume_from_checkpoint"] = FOLDER
                if call["epoch"] == epoch:
                    call |= self.progress.step_size.counts(steps)
            self.progress.script.arrive(begins_an_epoch=not steps)
            self.progress.begin_epoch(call["epoch"], steps if call["epoch"] == epoch else 0)
            self._plain["_run_epoch"](**call)

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise

    def _begin(self, call: dict[str, Any]) -> None:
        self._has_begun = True
        self._restore(call)
        if self.progress.has_finished:
            self._end_the_last_epoch(call)
        elif self._generators:
            self._next_epoch = self._first_epoch(call["num_update_steps_per_epoch"])[0]

    def _first_epoch(self, steps_per_epoch: int) -> tuple[int, int]:
        """Return the epoch in which this start goes on, and how many of its steps are done."""
        if self.progress.resumes_in:
            return self.progress.resumes_in
        return divmod(self.progress.first_step, steps_per_epoch)

    def _end_the_last_epoch(self, call: dict[str, Any]) -> None:
        """The last save may have come before the epoch's evaluation, which the script may read."""
        trainer = self._trainer
        trainer.control.should_training_stop = True  # The Trainer would make one more step.
        if self.progress.owes_an_epochs_end:
            self.progress.script.end_an_epoch(trainer.callback_handler.callbacks)
            self._do_what_is_due(call)

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        trainer = self._trainer
        call_for = partial(self._call_for, trial, start_time)
        # A checkpoint of the last epoch's end leaves the Trainer no epoch to run.
        if self._given and self.progress.has_finished and not self._has_begun:
            with self._closing_on_error():
                self._begin(call_for(trainer.state.num_train_epochs - 1))
        # After steps of another size, the Trainer's own count of the epochs may fall short.
        if self._next_epoch is not None:
            for epoch in range(self._next_epoch, trainer.state.num_train_epochs):
                if trainer.control.should_training_stop:
                    break
                begin_epoch = trainer.callback_handler.on_epoch_begin
                trainer.control = begin_epoch(trainer.args, trainer.state, trainer.control)
                self._run_epoch(**call_for(epoch))
        # The speeds count the steps of earlier starts too.
        start_time -= self.progress.totals.earlier_s
        return self._plain["_finalize_training"](trial, num_train_samples, start_time)

    def _call_for(self, trial: Any, start_time: float, epoch: int) -> dict[str, Any]:
        """Return the arguments that the Trainer would give to `_run_epoch`."""
        trainer, loader = self._trainer, self._trainer.callback_handler.train_dataloader
        _, steps, _, _, _, batches, _ = trainer.set_initial_training_values(trainer.args, loader)
        return {
            "model": trainer.model_wrapped,
            "train_dataloader": loader,
            "epoch": epoch,
            "steps_in_epoch": batches,
            "num_update_steps_per_epoch": steps,
            "trial": trial,
            "ignore_keys_for_eval": self._ignored_keys,
            "start_time": start_time,
            "resume_from_checkpoint": self._given,
        }

    def get_resumed_dataloader(self, loader: Any, batches: int) -> Any:
        if self._resume.is_in_place:
            return loader
        self.progress.is_untracked = True
        skip, resumes_in = self._plain["get_resumed_dataloader"], self.progress.resumes_in
        if resumes_in:
            return self.progress.step_size.rest_of(*resumes_in, skip)
        return skip(loader, batches)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The Trainer calls this only after it has loaded the first batches, which may draw."""
        if not self._generators:
            self._plain["_load_rng_state"](checkpoint)
        elif not self._resume.is_in_place:
            set_global_states(self._generators)

    def _save_rng_state(self, folder: str) -> None:
        save_place(folder, self._trainer.args.process_index, self.progress.place_beside(folder))
        self._plain["_save_rng_state"](folder)
        barrier()  # Rank 0 goes on to delete the older checkpoints.

    def _maybe_log_save_evaluate(
        self, loss: Any, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> None:
        """An evaluation draws random numbers, so it belongs to the step before the snapshot."""
        control = self._trainer.control
        if self._generators and self._trainer.state.global_step == self.progress.first_step:
            # The resumed epoch had no batch left, and its end logs the values of the saved step.
            last_step = self.progress.last_step
            grad_norm, kwargs["learning_rate"] = last_step["grad_norm"], last_step["learning_rate"]
        self.progress.last_step = {
            "grad_norm": grad_norm,
            "learning_rate": kwargs.get("learning_rate"),
        }
        if self.before_next_log:
            self.before_next_log()
        is_save_due = control.should_save
        comes_first = not (control.should_evaluate or is_save_due)
        # Without the optimizer, the Trainer's checkpoint is of no use for a resume.
        is_of_no_use = self._trainer.args.save_only_model or self.session.is_primary_storage
        self._owes_a_save |= is_save_due and is_of_no_use
        if comes_first:  # Logging is a collective, in which a rank that is lost would be missed.
            self._at_boundary()
        if control.should_evaluate:
            self.progress.evaluated_sets()
            self.progress.generators_before_evaluation = global_states()
            self.progress.script.note_evaluation(is_running=True)
        self._plain["_maybe_log_save_evaluate"](loss, grad_norm, *args, **kwargs)
        self.progress.generators_before_evaluation = None
        self.progress.script.note_evaluation(is_running=False)
        self._owes_a_save |= is_save_due and self.needs_own_saves
        if not comes_first:
            self._at_boundary()

    def _at_boundary(self) -> None:
        state, control = self._trainer.state, self._trainer.control
        is_last = self.session.is_primary_storage or self.needs_own_saves
        is_last &= state.global_step >= state.max_steps
        is_wanted = is_last or not control.should_training_stop
        if is_wanted and self.progress.is_at_an_epochs_end == self.progress.epoch_has_ended:
            actions = self.session.boundary(state.global_step, may_stop=False)
            if is_last or self._owes_a_save:
                actions, self._owes_a_save = actions._replace(save=True), False
            if actions is not NOTHING:
                self.session.keep(state.global_step, actions)

    def _restore(self, call: dict[str, Any]) -> None:
        trainer, progress, loader = self._trainer, self.progress, call["train_dataloader"]
        if is_loader(loader) and not trainer.args.ignore_data_skip:
            progress.position = Position.of(loader)
            progress.position.can_change_ranks = progress.step_size.has_a_common_order
        put_off = self._resume.restore(
            call["resume_from_checkpoint"],
            self.checkpoints,
            takes_snapshots=self._takes_snapshots,
            loads_late=self._loads_late,
        )
        if self._folder:
            self._folder.can_save_beside = bool(self.session.engine)
        if put_off is None:
            return
        misses_an_epochs_end = False
        if progress.is_at_an_epochs_end and not progress.has_finished:
            misses_an_epochs_end = progress.owes_an_epochs_end
            # What that end brings is among the things put off, and must not be put off again.
            progress.epoch_has_ended, progress.owes_an_epochs_end = True, False
        vars(trainer.control).update(put_off)
        evaluates_last = trainer.args.eval_strategy == "epoch"
        if misses_an_epochs_end and evaluates_last:
            progress.script.end_the_saved_epoch()
        if put_off or trainer.control.should_log:
            self._do_what_is_due(call)
        if misses_an_epochs_end and not evaluates_last:
            progress.script.end_the_saved_epoch()
        self._generators = global_states()

    def _do_what_is_due(self, call: dict[str, Any]) -> None:
        names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
        self._plain["_maybe_log_save_evaluate"](
            self._trainer._tr_loss,  # noqa: SLF001 - the Trainer has no public way
            self.progress.last_step["grad_norm"],
            *map(call.get, names),
            learning_rate=self.progress.last_step["learning_rate"],
        )
