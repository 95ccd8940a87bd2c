"""Put the loops of a fit back where they were at a save."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from resil.checkpoint.internal import override
from resil.integrations._trainer_session import end_an_epoch_without_batches
from resil.integrations.lightning._internals.loops import Loops, callbacks_of

OnArrival = Callable[[bool], None]  # It is told whether this stage is the last.
Guard = Callable[[], AbstractContextManager[None]]


class Restart:
    def __init__(self, trainer: Any, loops: Loops) -> None:
        self._trainer, self._loops = trainer, loops
        self._fit = trainer.fit_loop
        self._epoch = trainer.fit_loop.epoch_loop
        self._has_loaded = self._is_placed = self._is_inexact = self._is_holding = False

    def carry_on_from(
        self, position: dict[str, Any], on_arrival: OnArrival, repeating: Guard
    ) -> None:
        """Put the loops back where they were. Call `on_arrival` after each stage of that.

        This replaces Lightning's own restart logic, which can skip an epoch, a validation or a
        plateau scheduler, or shuffle as for epoch 0. `repeating` goes around the module's
        `on_train_epoch_start`, if that is called again.
        """
        max_steps = self._epoch.max_steps
        self._loops.had_validation_workers = position.get("had_validation_workers", False)
        self._loops.uncounted_steps = position.get("uncounted_steps", 0)
        self._is_inexact = is_inexact(position)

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

        self._loops.wrap(self._fit, "_load_combined_loader_states", load_loaders)
        self._loops.wrap_once(self._fit, "reset", reset)
        self._loops.wrap_once(self._fit, "run", run)

    @property
    def excuse(self) -> str | None:
        """Return why the step after a resume is known to differ, which the user has allowed."""
        is_exact = not self._is_inexact and (
            self._loops.loaders_are_back or not self._loops.batches_done
        )
        return None if is_exact else "the checkpoint lacks a part of the state"

    def _load_loaders(self, original: Any) -> None:
        for loader in self._fit._combined_loader.flattened:
            for owner in (loader, getattr(loader, "batch_sampler", None)):
                sampler: Any = getattr(owner, "sampler", None)
                if hasattr(sampler, "set_epoch"):  # Lightning does this only after iter().
                    sampler.set_epoch(self._fit.epoch_progress.current.processed)
        if self._fit._combined_loader_states_to_load:
            self._fit._restarting = True
        is_first, self._has_loaded = not self._has_loaded, True
        self._loops.loaders_are_back &= not is_first
        original()
        epochs = self._fit.epoch_progress.total
        if is_first and (
            epochs.started == epochs.processed or self._epoch.batch_progress.is_last_batch
        ):
            self._hold_the_loaders()

    def _hold_the_loaders(self) -> None:
        """Lightning begins a pass as it sets them up. That must wait until the state is back."""
        combined = self._fit._combined_loader
        self._is_holding = True
        plain_iter = type(combined).__iter__

        def iterate(combined: Any) -> Any:
            loaders = combined._flattened
            if self._is_holding:
                combined._flattened = list(map(_Held, loaders))
            try:
                return plain_iter(combined)
            finally:
                combined._flattened = loaders

        override(combined, "__iter__", iterate)

    def _place_loops(
        self, position: dict[str, Any], max_steps: int, on_arrival: OnArrival, repeating: Guard
    ) -> None:
        fit, epoch, self._is_placed = self._fit, self._epoch, True
        for loop in (fit, epoch, epoch.val_loop):
            loop.on_iteration_done()  # This clears Lightning's own marks of a restart.
        self._loops.last_step, step = self._loops.step, self._trainer.global_step
        if position.get("loaders_made_in", -1) >= 0:
            fit._last_train_dl_reload_epoch = position["loaders_made_in"]
        for saver in self._trainer.checkpoint_callbacks:
            interval = getattr(saver, "_every_n_train_steps", 0)
            if interval and step % interval == 0:
                saver._last_global_step_saved = step  # It would save at the next batch.
        epochs = fit.epoch_progress.total
        mid_epoch = epochs.started > epochs.processed
        owes_plateaus = epochs.processed > epochs.completed and self._loops.is_last_batch
        for counts in (epochs, fit.epoch_progress.current):
            counts.completed = counts.processed
            counts.ready = counts.started = counts.processed + mid_epoch
        for counts in (epoch.batch_progress.total, epoch.batch_progress.current):
            counts.ready = counts.started = counts.completed = counts.processed

        def on_advance_start(original: Any) -> None:
            on_arrival(True)
            if owes_plateaus:  # An arrival may set the rates again, so this comes after the last.
                epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            original()

        if mid_epoch:
            fit._restart_stage = sys.modules[type(fit).__module__].RestartStage.RESTARTED_MID_EPOCH
            self._loops.wrap_once(epoch, "reset", lambda _: None)
        else:
            self._loops.wrap_once(fit, "on_advance_start", on_advance_start)

        def on_run_start(original: Any, fetcher: Any) -> None:
            # At an epoch's end a loader with a length needs a new iterator. One without has run
            # out, so the first iterator is already the next epoch's.
            self._is_holding = False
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

        self._loops.wrap_once(epoch, "on_run_start", on_run_start)

    def _restore_what_the_epochs_start_sets(self, repeating: Guard) -> None:
        """Redo the hooks whose effects no checkpoint holds. Other callbacks must not run twice."""
        trainer, module = self._trainer, self._trainer.lightning_module
        for callback in callbacks_of(self._trainer, "GradientAccumulationScheduler"):
            callback.on_train_epoch_start(trainer, module)
        for callback in callbacks_of(self._trainer, "StochasticWeightAveraging"):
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
        if self._loops.is_last_batch or self._loops.is_finishing:
            self._loops.wrap_once(module, "on_train_epoch_end", end_an_epoch_without_batches)


class _Held:
    """It has a loader's length, and none of its batches."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return len(self._loader)


def is_inexact(position: dict[str, Any]) -> bool:
    return bool(position.get("lacks_gradients") or position.get("skips_a_batch"))
