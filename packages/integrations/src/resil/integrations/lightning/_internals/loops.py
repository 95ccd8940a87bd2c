"""Hook into the loops of a fit, and tell where they are."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from resil.checkpoint.internal import global_states, has_workers_waiting, start_workers
from resil.core.hooks.steps import after_each_step
from resil.integrations.lightning._internals.patches import Patches
from resil.integrations.lightning._loaders import Loaders

_LONGEST_ACCUMULATION = 64  # After this many batches, assume an optimizer that Lightning can't see.


class _BeforeTheFetch(NamedTuple):
    """With these, a resume fetches again the batch that Lightning had taken ahead of its turn."""

    loaders: bytes  # A `state_dict` may be a live dict, and a pickle is the quickest copy of it.
    generators: Any


class Loops(Patches):
    """Patches one Trainer's loops for one `fit`, until `restore` undoes the patches."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer = trainer
        self._fit = trainer.fit_loop
        self._epoch = trainer.fit_loop.epoch_loop
        self.last_step = self.uncounted_steps = 0
        self._has_stepped = False
        self._batches_since_a_step = 0
        self.loaders = Loaders([], has_length=True)
        self.had_validation_workers = False
        self.loaders_are_back = True
        self._before_the_fetch: _BeforeTheFetch | None = None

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

        def track() -> None:
            combined, self.loaders = self._fit._combined_loader, training_loaders(self._fit)
            patches.restore()  # This lets go of the last epoch's loaders.
            patches.wrap(combined, "_state_dicts", lambda _: self.loader_states())
            patches.wrap(combined, "_load_state_dicts", lambda _, saved: self._load_states(saved))

        def load_states(original: Any) -> None:
            track()
            original()

        def advance(original: Any, *args: Any) -> None:
            self._before_the_fetch = None
            if self._loader_runs_ahead:
                states = pickle.dumps(self.loader_states())
                self._before_the_fetch = _BeforeTheFetch(states, global_states())
            original(*args)

        patches = Patches()
        self._undo.callback(patches.restore)
        self.wrap(self._epoch, "advance", advance)
        self.wrap(self._fit, "_load_combined_loader_states", load_states)
        if self._fit._combined_loader is not None:
            track()

    def track_loaders_on_trial(self) -> None:
        """The fit may go on with a tuner's loaders. The tuner's own checkpoint stays as it is."""

        def load_states(original: Any) -> None:
            training_loaders(self._fit)
            original()

        self.wrap(self._fit, "_load_combined_loader_states", load_states)

    def watch_optimizers(self) -> None:
        """A module that steps by itself may do so past Lightning, which then counts nothing."""

        def note_step(_: object) -> None:
            self._has_stepped = True

        if self.is_manual:
            self._undo.callback(after_each_step(note_step))

    def before_the_first_batch(self, callback: Callable[[], None]) -> None:
        def advance(original: Any, *args: Any) -> None:
            callback()
            original(*args)

        self.wrap_once(self._epoch, "advance", advance)

    def around_the_first_hooks(self, wrapper: Callable[[Callable[[], None]], None]) -> None:
        """The wrapper gets a function that calls each `on_train_start`."""
        self.wrap(self._fit, "on_run_start", wrapper)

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
                self.loaders.end_restored_passes()
                callback()
            original()

        self.wrap(self._fit, "on_advance_start", on_advance_start)

    def before_each_validation(self, callback: Callable[[], None]) -> None:
        """Call back before the validation loader draws its seed."""

        def run(original: Any) -> Any:
            if self.had_validation_workers:
                self._epoch.val_loop.setup_data()
                for loader in self._validation_loaders():
                    start_workers(loader)
            callback()
            with self.loaders.validating():
                outputs = original()
            self.had_validation_workers = any(map(has_workers_waiting, self._validation_loaders()))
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
            "had_validation_workers": self.had_validation_workers
            or (validating and not redo_validation),
            "loaders_made_in": max(self._fit._last_train_dl_reload_epoch, -1),
            "metrics": {},  # Earlier releases need this key.
            "lacks_gradients": (in_batch_hooks or validating)
            and self.is_accumulating
            and not self.is_manual,
            "skips_a_batch": self._loader_runs_ahead and not self._before_the_fetch,
            "ends_in_mid_epoch": self.is_finishing and bool(self.batches_done),
            "uncounted_steps": self.uncounted_steps,
        }

    @property
    def is_accumulating(self) -> bool:
        if not self.is_manual:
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

    @property
    def is_manual(self) -> bool:
        return not self._trainer.lightning_module.automatic_optimization

    @property
    def step(self) -> int:
        """It is `global_step`, but for a module that trains past Lightning."""
        return int(self._epoch.global_step) + self.uncounted_steps

    def note_batch(self) -> None:
        is_counted = self.step != self.last_step
        has_stepped, self._has_stepped = is_counted or self._has_stepped, False
        self._batches_since_a_step = 0 if has_stepped else self._batches_since_a_step + 1
        if not is_counted and self.is_manual and not self.seems_to_accumulate:
            self.uncounted_steps += 1
        self.last_step = self.step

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
        return self.loaders.are_resumable

    @property
    def _loader_runs_ahead(self) -> bool:
        """Lightning fetches one batch early from a loader that has no length."""
        return bool(self._unused_batches and self.loaders.are_resumable) and (
            not self.loaders.can_go_back
        )

    @property
    def generators_before_the_fetch(self) -> Any:
        before = self._before_the_fetch
        return before.generators if before and self._loader_runs_ahead else None

    def loader_states(self) -> Any:
        if self._before_the_fetch and self._loader_runs_ahead:
            return pickle.loads(self._before_the_fetch.loaders)
        epochs = self._fit.epoch_progress.total
        is_over = self.is_last_batch or epochs.started == epochs.processed
        return self.loaders.states(unused=self._unused_batches, epoch_is_over=is_over)

    @property
    def _unused_batches(self) -> int:
        return len(getattr(self._fit._data_fetcher, "batches", ()))

    def _load_states(self, states: list[Any]) -> None:
        if states:
            self._before_the_fetch = _BeforeTheFetch(pickle.dumps(states), global_states())
        self.loaders_are_back = self.loaders.load(states)

    @property
    def own_children(self) -> list[Any]:
        """The ranks that Lightning started from this process."""
        return list(getattr(self._trainer.strategy.launcher, "procs", ()))


def training_loaders(fit_loop: Any) -> Loaders:
    """They are followed from their next pass on."""
    loaders = fit_loop._combined_loader.flattened
    return Loaders(loaders, has_length=all(map(_has_length, loaders)))


def _has_length(loader: Any) -> bool:
    try:
        return len(loader) >= 0
    except (TypeError, NotImplementedError):
        return False


def callbacks_of(trainer: Any, kind: str) -> list[Any]:
    """It goes by name, as Lightning has each class in two packages."""
    return [
        callback
        for callback in trainer.callbacks
        if kind in (base.__name__ for base in type(callback).__mro__)
    ]
