"""Choose what Lightning loads and when, and see what it saves."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from resil.integrations.lightning._internals.loops import callbacks_of
from resil.integrations.lightning._internals.patches import Patches
from resil.integrations.lightning._saves import load_as_data, plain_writer

Checkpoint = dict[str, Any]


class Connector(Patches):
    """Patches one Trainer's checkpoint connector for one `fit`."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer = trainer
        self.may_run_stored_code = False

    def resume_from(self, path: str | None) -> None:
        """Load a checkpoint of the run's own, if there is one, in place of `fit`'s ckpt_path."""

        def resume_start(original: Any, given: Any = None, weights_only: Any = None) -> None:
            self.may_run_stored_code = weights_only is False  # Only the script can ask for that.
            patches, writer = (
                Patches(),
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

        self.wrap_once(self._trainer._checkpoint_connector, "resume_start", resume_start)

    def once_all_is_built(self, callback: Callable[[], None]) -> None:
        """Call back when the optimizers exist, just before they and the loops are restored."""

        def restore_training_state(original: Any) -> None:
            callback()
            original()

        connector = self._trainer._checkpoint_connector
        self.wrap_once(connector, "restore_training_state", restore_training_state)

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

    def load_again(self) -> None:
        self.load_instead(self._trainer._checkpoint_connector._loaded_checkpoint)

    def leave_the_model_unloaded(self) -> None:
        """Either `load_instead` or `load_again` must follow."""
        self.wrap_once(self._trainer._checkpoint_connector, "restore_model", lambda _: None)

    def around_each_tuner(self, wrapper: Callable[[Callable[[], None]], None]) -> None:
        """A tuner loads a checkpoint of its own, and Lightning would then forget the fit's."""
        connector = self._trainer._checkpoint_connector

        def on_fit_start(original: Any, *args: Any) -> None:
            loaded = connector._ckpt_path, connector._loaded_checkpoint
            wrapper(partial(original, *args))
            connector._ckpt_path, connector._loaded_checkpoint = loaded

        for name in ("LearningRateFinder", "BatchSizeFinder"):
            for tuner in callbacks_of(self._trainer, name):
                self.wrap(tuner, "on_fit_start", on_fit_start)

    def after_each_dump(self, callback: Callable[[Checkpoint], None]) -> None:
        """Call back after the module's `on_save_checkpoint`, which follows that of any callback."""

        def dump_checkpoint(original: Any, *args: Any, **kwargs: Any) -> Any:
            callback(checkpoint := original(*args, **kwargs))
            return checkpoint

        self.wrap(self._trainer._checkpoint_connector, "dump_checkpoint", dump_checkpoint)

    def dump(self, *, with_weights: bool) -> tuple[Checkpoint, dict[str, Any]]:
        """Return a checkpoint, and the module's state as it was before any hook saw it."""
        trainer, patches = self._trainer, Patches()
        weights = trainer.strategy.lightning_module_state_dict() if with_weights else {}
        patches.wrap(trainer.strategy, "lightning_module_state_dict", lambda _: weights.copy())
        if not with_weights:
            patches.wrap(trainer.strategy, "optimizer_state", lambda *_: None)
        try:
            return trainer._checkpoint_connector.dump_checkpoint(False), weights
        finally:
            patches.restore()


def fit_loop_state(checkpoint: Checkpoint) -> Any:
    """Return the dict in which Lightning keeps the loaders' states, under "combined_loader"."""
    return checkpoint["loops"]["fit_loop"]["state_dict"]
