"""resil's use of Lightning's internals, which tests/integrations/lightning/test_lightning.py pins.

Lightning has no hook that can choose the checkpoint, none at the end of an iteration, and no
way to leave signals alone. Its loops also resume wrongly in ways that lose or repeat data.
"""

import inspect
import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch

from resil.checkpoint.internal import has_workers_waiting, start_workers
from resil.integrations.lightning._loaders import Loaders
from resil.integrations.lightning._saves import load_as_data, plain_writer

_log = logging.getLogger("resil.signals")

Checkpoint = dict[str, Any]
OnArrival = Callable[[bool], None]  # It is told whether this stage is the last.
Guard = Callable[[], AbstractContextManager[None]]

_LONGEST_ACCUMULATION = 64  # After this many batches, assume an optimizer that Lightning can't see.


class Loops:
    """Patches one Trainer's loops for one `fit`, until `restore` undoes the patches."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._fit = trainer.fit_loop
        self._epoch = trainer.fit_loop.epoch_loop
        self._undo = ExitStack()
        self.last_step = 0
        self._batches_since_a_step = 0
        self._loaders = Loaders([], has_length=True)
        self._has_loaded = self._had_validation_workers = self._is_placed = False
        self._is_inexact = False
        self.loaders_are_back = True
        self.may_run_stored_code = False

    def restore(self) -> None:
        self._undo.close()

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a method by `wrapper`, which gets the original method before the arguments."""
        original = getattr(owner, name)
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, original)
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, partial(wrapper, original))

    def _wrap_once(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        def once(original: Any, *args: Any, **kwargs: Any) -> Any:
            setattr(owner, name, original)
            return wrapper(original, *args, **kwargs)

        self.wrap(owner, name, once)

    def keep_lightnings_handlers_out(self) -> None:
        self.wrap(self._trainer._signal_connector, "register_signal_handlers", lambda _: None)

    def on_metrics(self, callback: Callable[[int, dict[str, Any]], None]) -> None:
        """Call back with what goes to the loggers. One of our own would change the log folders."""

        def log_metrics(original: Any, metrics: dict[str, Any], step: int | None = None) -> None:
            original(metrics, step=step)
            if metrics:
                callback(self._trainer.global_step, metrics)

        self.wrap(self._trainer._logger_connector, "log_metrics", log_metrics)

    def track_loaders(self) -> None:
        """Lightning sets its loaders up once, or anew in some epochs."""

        def load_states(original: Any) -> None:
            combined = self._fit._combined_loader
            has_length = all(map(_has_length, combined.flattened))
            self._loaders = Loaders(combined.flattened, has_length=has_length)
            patches.restore()  # This lets go of the last epoch's loaders.
            patches.wrap(combined, "_state_dicts", lambda _: self.loader_states())
            patches.wrap(combined, "_load_state_dicts", lambda _, saved: self._load_states(saved))
            original()

        patches = Loops(self._trainer)
        self._undo.callback(patches.restore)
        self.wrap(self._fit, "_load_combined_loader_states", load_states)

    def resume_from(self, path: str | None) -> None:
        """Load a checkpoint of the run's own, if there is one, in place of `fit`'s ckpt_path."""

        def resume_start(original: Any, given: Any = None, weights_only: Any = None) -> None:
            self.may_run_stored_code = weights_only is False  # Only the script can ask for that.
            patches, writer = (
                Loops(self._trainer),
                plain_writer(self._trainer.strategy.checkpoint_io),
            )
            if path and not self.may_run_stored_code:
                weights_only = True
                if writer is not None:
                    patches.wrap(writer, "load_checkpoint", lambda *_, **__: load_as_data(path))
            has_choice = "weights_only" in inspect.signature(original).parameters  # 2.5 has none.
            try:
                original(path or given, **{"weights_only": weights_only} if has_choice else {})
            finally:
                patches.restore()

        self._wrap_once(self._trainer._checkpoint_connector, "resume_start", resume_start)

    def once_all_is_built(self, callback: Callable[[], None]) -> None:
        """Call back when the optimizers exist, just before they and the loops are restored."""

        def restore_training_state(original: Any) -> None:
            callback()
            original()

        connector = self._trainer._checkpoint_connector
        self._wrap_once(connector, "restore_training_state", restore_training_state)

    @property
    def loaded_step(self) -> int:
        return int(self._trainer._checkpoint_connector._loaded_checkpoint.get("global_step", 0))

    @property
    def loaded_is_finished(self) -> bool:
        trainer, checkpoint = self._trainer, self._trainer._checkpoint_connector._loaded_checkpoint
        epochs = checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]["processed"]
        return bool(
            0 <= trainer.max_steps <= self.loaded_step or 0 <= (trainer.max_epochs or -1) <= epochs
        )

    @property
    def loaded_scheduler_states(self) -> list[dict[str, Any]]:
        return list(self._trainer._checkpoint_connector._loaded_checkpoint.get("lr_schedulers", ()))

    def load_instead(self, checkpoint: Checkpoint) -> None:
        """Call this from `once_all_is_built`. It redoes what Lightning has restored until then."""
        connector = self._trainer._checkpoint_connector
        connector._loaded_checkpoint = checkpoint
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()

    def leave_the_model_unloaded(self) -> None:
        """Either `load_instead` or `load_again` must follow."""
        self._wrap_once(self._trainer._checkpoint_connector, "restore_model", lambda _: None)

    def around_each_tuner(self, wrapper: Callable[[Callable[[], None]], None]) -> None:
        """A tuner loads a checkpoint of its own, and Lightning would then forget the fit's."""
        connector = self._trainer._checkpoint_connector

        def on_fit_start(original: Any, *args: Any) -> None:
            loaded = connector._ckpt_path, connector._loaded_checkpoint
            wrapper(partial(original, *args))
            connector._ckpt_path, connector._loaded_checkpoint = loaded

        for name in ("LearningRateFinder", "BatchSizeFinder"):
            for tuner in self._callbacks_of(name):
                self.wrap(tuner, "on_fit_start", on_fit_start)

    def before_the_first_batch(self, callback: Callable[[], None]) -> None:
        def advance(original: Any, *args: Any) -> None:
            callback()
            original(*args)

        self._wrap_once(self._epoch, "advance", advance)

    def load_again(self) -> None:
        self.load_instead(self._trainer._checkpoint_connector._loaded_checkpoint)

    def after_each_dump(self, callback: Callable[[Checkpoint], None]) -> None:
        """Call back after the module's `on_save_checkpoint`, which follows that of any callback."""

        def dump_checkpoint(original: Any, *args: Any, **kwargs: Any) -> Any:
            callback(checkpoint := original(*args, **kwargs))
            return checkpoint

        self.wrap(self._trainer._checkpoint_connector, "dump_checkpoint", dump_checkpoint)

    def around_the_first_hooks(self, wrapper: Callable[[Callable[[], None]], None]) -> None:
        """The wrapper gets a function that calls each `on_train_start`."""
        self.wrap(self._fit, "on_run_start", wrapper)

    def dump(self, *, with_weights: bool) -> tuple[Checkpoint, dict[str, Any]]:
        """Return a checkpoint, and the module's state as it was before any hook saw it."""
        trainer, patches = self._trainer, Loops(self._trainer)
        weights = trainer.strategy.lightning_module_state_dict() if with_weights else {}
        patches.wrap(trainer.strategy, "lightning_module_state_dict", lambda _: weights.copy())
        if not with_weights:
            patches.wrap(trainer.strategy, "optimizer_state", lambda *_: None)
        try:
            return trainer._checkpoint_connector.dump_checkpoint(False), weights
        finally:
            patches.restore()

    def after_each_iteration(self, callback: Callable[[], None]) -> None:
        """Call back after the module's own hooks, the logging, and any validation."""

        def on_advance_end(original: Any, *args: Any) -> None:
            original(*args)
            callback()

        self.wrap(self._epoch, "on_advance_end", on_advance_end)

    def after_the_last_hooks(self, callback: Callable[[], None]) -> None:
        """Call back after the module's `on_train_end`, which comes after that of any callback."""

        def on_run_end(original: Any) -> None:
            original()
            callback()

        self.wrap(self._fit, "on_run_end", on_run_end)

    def before_each_epoch(self, callback: Callable[[], None]) -> None:
        """Call back before any `on_train_epoch_start` hook, so that a resume repeats none."""

        def on_advance_start(original: Any) -> None:
            if not self._fit.restarted_mid_epoch:
                self._loaders.end_restored_passes()
                callback()
            original()

        self.wrap(self._fit, "on_advance_start", on_advance_start)

    def before_each_validation(self, callback: Callable[[], None]) -> None:
        """Call back before the validation loader draws its seed."""

        def run(original: Any) -> Any:
            if self._had_validation_workers:
                self._epoch.val_loop.setup_data()
                for loader in self._validation_loaders():
                    start_workers(loader)
            callback()
            with self._loaders.validating():
                outputs = original()
            self._had_validation_workers = any(map(has_workers_waiting, self._validation_loaders()))
            return outputs

        self.wrap(self._epoch.val_loop, "run", run)

    def _validation_loaders(self) -> list[Any]:
        combined = self._epoch.val_loop._combined_loader
        is_kept = combined is not None and not self._trainer.reload_dataloaders_every_n_epochs
        return list(combined.flattened) if is_kept else []

    def position(self, *, redo_validation: bool) -> dict[str, Any]:
        """Return what `carry_on_from` needs beyond Lightning's own counters."""
        batches = self._epoch.batch_progress.total
        in_batch_hooks = batches.completed < batches.processed
        validating = self._trainer.validating
        return {
            "iteration_is_open": in_batch_hooks or validating,
            "validation_was_cut": validating and redo_validation,
            "validated": validating and not redo_validation,
            "had_validation_workers": self._had_validation_workers
            or (validating and not redo_validation),
            "loaders_made_in": max(self._fit._last_train_dl_reload_epoch, -1),
            "metrics": {},  # Earlier releases need this key.
            "lacks_gradients": (in_batch_hooks or validating) and self.is_accumulating,
        }

    def carry_on_from(
        self, position: dict[str, Any], on_arrival: OnArrival, repeating: Guard
    ) -> None:
        """Put the loops back where they were. Call `on_arrival` after each stage of that.

        This replaces Lightning's own restart logic, which can skip an epoch, a validation or a
        plateau scheduler, or shuffle as for epoch 0. `repeating` goes around the module's
        `on_train_epoch_start`, if that is called again.
        """
        max_steps = self._epoch.max_steps
        self._had_validation_workers = position.get("had_validation_workers", False)
        self._is_inexact = is_inexact(position)
        if position.get("lacks_gradients") and self._trainer.is_global_zero:
            _log.warning(
                "the checkpoint is from the middle of gradient accumulation, so the next step "
                "lacks some gradients; validate at a multiple of accumulate_grad_batches"
            )
        if position.get("skips_a_batch") and self._trainer.is_global_zero:
            _log.warning(
                "Lightning had fetched a batch ahead when it saved, and that batch is skipped; "
                "a plain DataLoader would go back to it"
            )
        if self._callbacks_of("ModelPruning") and self._trainer.is_global_zero:
            _log.warning("ModelPruning does not save its masks, so pruned weights may grow again")

        def load_loaders(original: Any) -> None:
            if not self._has_loaded:  # A replay of the data compares its generators with these.
                on_arrival(False)
            self._load_loaders(original)

        def run(original: Any) -> None:
            on_arrival(False)
            if position["iteration_is_open"] and 0 <= max_steps <= self._trainer.global_step:
                # Lightning would skip the loop, and so the epoch's end. Entering it undoes this.
                self._epoch.max_steps = self._trainer.global_step + 1
            if self._fit._combined_loader is not None and not self._fit._should_reload_train_dl:
                # `estimated_stepping_batches` has set the loaders up before their states were read.
                self._fit._data_fetcher.teardown()
                self._fit._load_combined_loader_states()
                iter(self._fit._data_fetcher)
            original()
            if not self._is_placed:  # The fit had finished.
                on_arrival(True)

        def reset(original: Any) -> None:
            torch.set_grad_enabled(True)
            saved = position["metrics"]  # Earlier releases saved no other metrics.
            metrics = {name: torch.tensor(value) for name, value in saved.items()}
            self._trainer.callback_metrics.update(metrics)  # A scheduler may watch one of these.
            self._place_loops(position, max_steps, on_arrival, repeating)

        self.wrap(self._fit, "_load_combined_loader_states", load_loaders)
        self._wrap_once(self._fit, "reset", reset)
        self._wrap_once(self._fit, "run", run)

    @property
    def excuse(self) -> str | None:
        """Return why the step after a resume is known to differ, which a warning has explained."""
        is_exact = not self._is_inexact and (self.loaders_are_back or not self.batches_done)
        return None if is_exact else "the checkpoint lacks a part of the state"

    @property
    def is_accumulating(self) -> bool:
        if self._trainer.lightning_module.automatic_optimization:
            return bool(self._fit._should_accumulate())
        return self.seems_to_accumulate  # A module that steps by itself has no schedule to read.

    @property
    def is_finishing(self) -> bool:
        trainer = self._trainer
        out_of_steps = 0 <= trainer.max_steps <= trainer.global_step
        return bool(out_of_steps or (trainer.should_stop and self._fit._can_stop_early))

    @property
    def is_mid_batch(self) -> bool:
        batches = self._epoch.batch_progress.total
        return bool(batches.ready > batches.processed)

    def note_batch(self) -> None:
        step = self._epoch.global_step
        has_stepped, self.last_step = step != self.last_step, step
        self._batches_since_a_step = 0 if has_stepped else self._batches_since_a_step + 1

    @property
    def has_uncounted_steps(self) -> bool:
        """This is true once, in a fit whose module steps its optimizers past Lightning."""
        if self._batches_since_a_step != _LONGEST_ACCUMULATION or self.last_step:
            return False
        return not self._trainer.lightning_module.automatic_optimization

    @property
    def seems_to_accumulate(self) -> bool:
        """Whether the last batch has made no optimizer step, in a fit that does make them."""
        return 0 < self._batches_since_a_step < _LONGEST_ACCUMULATION

    @property
    def can_stop_here(self) -> bool:
        """An epoch's last hooks should still see its metrics, so they come before a stop."""
        return not (self.is_accumulating or self.is_last_batch or self.is_finishing)

    @property
    def is_last_batch(self) -> bool:
        return bool(self._epoch._num_ready_batches_reached())

    @property
    def batches_done(self) -> int:
        """How many batches of the current epoch are done."""
        return 0 if self.is_last_batch else int(self._epoch.batch_progress.current.processed)

    @property
    def loaders_are_resumable(self) -> bool:
        return self._loaders.are_resumable

    @property
    def loader_runs_ahead(self) -> bool:
        """Lightning fetches one batch early from a loader that has no length."""
        return bool(self._unused_batches and self._loaders.are_resumable) and (
            not self._loaders.can_go_back
        )

    def loader_states(self) -> Any:
        epochs = self._fit.epoch_progress.total
        is_over = self.is_last_batch or epochs.started == epochs.processed
        return self._loaders.states(unused=self._unused_batches, epoch_is_over=is_over)

    @property
    def _unused_batches(self) -> int:
        return len(getattr(self._fit._data_fetcher, "batches", ()))

    def _load_states(self, states: list[Any]) -> None:
        self.loaders_are_back = self._loaders.load(states)

    @property
    def own_children(self) -> list[Any]:
        """The ranks that Lightning started from this process."""
        return list(getattr(self._trainer.strategy.launcher, "procs", ()))

    def _load_loaders(self, original: Any) -> None:
        for loader in self._fit._combined_loader.flattened:
            for owner in (loader, getattr(loader, "batch_sampler", None)):
                sampler: Any = getattr(owner, "sampler", None)
                if hasattr(sampler, "set_epoch"):  # Lightning does this only after iter().
                    sampler.set_epoch(self._fit.epoch_progress.current.processed)
        if self._fit._combined_loader_states_to_load:
            self._fit._restarting = True
        is_first, self._has_loaded = not self._has_loaded, True
        self.loaders_are_back &= not is_first
        original()
        epochs = self._fit.epoch_progress.total
        if is_first and (
            epochs.started == epochs.processed or self._epoch.batch_progress.is_last_batch
        ):
            self._loaders.hold(True)  # The next pass must begin only once the generators are back.

    def _place_loops(
        self, position: dict[str, Any], max_steps: int, on_arrival: OnArrival, repeating: Guard
    ) -> None:
        fit, epoch, self._is_placed = self._fit, self._epoch, True
        for loop in (fit, epoch, epoch.val_loop):
            loop.on_iteration_done()  # This clears Lightning's own marks of a restart.
        self.last_step = self._trainer.global_step
        if position.get("loaders_made_in", -1) >= 0:
            fit._last_train_dl_reload_epoch = position["loaders_made_in"]
        for saver in self._trainer.checkpoint_callbacks:
            interval = getattr(saver, "_every_n_train_steps", 0)
            if interval and self.last_step % interval == 0:
                saver._last_global_step_saved = self.last_step  # It would save at the next batch.
        epochs = fit.epoch_progress.total
        mid_epoch = epochs.started > epochs.processed
        if epochs.processed > epochs.completed and self.is_last_batch:
            epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        for counts in (epochs, fit.epoch_progress.current):
            counts.completed = counts.processed
            counts.ready = counts.started = counts.processed + mid_epoch
        for counts in (epoch.batch_progress.total, epoch.batch_progress.current):
            counts.ready = counts.started = counts.completed = counts.processed

        def on_advance_start(original: Any) -> None:
            on_arrival(True)
            original()

        if mid_epoch:
            fit._restart_stage = sys.modules[type(fit).__module__].RestartStage.RESTARTED_MID_EPOCH
            self._wrap_once(epoch, "reset", lambda _: None)
        else:
            self._wrap_once(fit, "on_advance_start", on_advance_start)

        def on_run_start(original: Any, fetcher: Any) -> None:
            # At an epoch's end a loader with a length needs a new iterator. One without has run
            # out, so the first iterator is already the next epoch's.
            self._loaders.hold(False)
            epoch._restarting = mid_epoch or bool(getattr(fetcher, "batches", None))
            original(fetcher)
            epoch._restarting = False
            epoch.max_steps = max_steps
            if mid_epoch:
                self._restore_what_the_epochs_start_sets(repeating)
                on_arrival(True)
            if mid_epoch and position["iteration_is_open"]:
                epoch._skip_next_val = position["validated"]
                epoch.on_advance_end(fetcher)

        self._wrap_once(epoch, "on_run_start", on_run_start)

    def _restore_what_the_epochs_start_sets(self, repeating: Guard) -> None:
        """Redo the hooks whose effects no checkpoint holds. Other callbacks must not run twice."""
        trainer, module = self._trainer, self._trainer.lightning_module
        for callback in self._callbacks_of("GradientAccumulationScheduler"):
            callback.on_train_epoch_start(trainer, module)
        for callback in self._callbacks_of("StochasticWeightAveraging"):
            # It installs its scheduler, which sets a rate, and in the last epoch resets BatchNorm.
            (optimizer,) = trainer.optimizers
            rates = [group["lr"] for group in optimizer.param_groups]
            weights = {key: tensor.clone() for key, tensor in module.state_dict().items()}
            callback.on_train_epoch_start(trainer, module)
            module.load_state_dict(weights)
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
        module._current_fx_name = "on_train_epoch_start"  # This lets the hook call self.log.
        with repeating():
            module.on_train_epoch_start()
        module._current_fx_name = None
        if self.is_last_batch or self.is_finishing:
            self._wrap_once(module, "on_train_epoch_end", _warn_if_it_fails)

    def _callbacks_of(self, kind: str) -> list[Any]:
        """It goes by name, as Lightning has each class in two packages."""
        callbacks = self._trainer.callbacks
        return [
            callback
            for callback in callbacks
            if kind in (k.__name__ for k in type(callback).__mro__)
        ]


def is_inexact(position: dict[str, Any]) -> bool:
    return bool(position.get("lacks_gradients") or position.get("skips_a_batch"))


def _has_length(loader: Any) -> bool:
    try:
        return len(loader) >= 0
    except (TypeError, NotImplementedError):
        return False


def _warn_if_it_fails(hook: Callable[[], None]) -> None:
    """Run a hook that may average outputs lost with the last process. It must not fail a resume."""
    try:
        hook()
    except (ArithmeticError, LookupError, RuntimeError, ValueError) as error:
        _log.warning("on_train_epoch_end saw no batch since the resume, and raised %r", error)


def fit_loop_state(checkpoint: Checkpoint) -> Any:
    """Return the dict in which Lightning keeps the loaders' states, under "combined_loader"."""
    return checkpoint["loops"]["fit_loop"]["state_dict"]
