"""Where a script keeps state of its own during a fit, and which of its hooks a save may precede."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torchmetrics import Metric

from resil.core.storage.stores import Location
from resil.integrations.lightning._internals.connector import Checkpoint
from resil.integrations.lightning._internals.loops import Loops
from resil.integrations.lightning._saves import drop_inner_schedulers
from resil.integrations.script_state import (
    Follower,
    NoScriptState,
    Parts,
    ScriptState,
    Stored,
    callbacks_by_name,
    has_own_hook,
)


class FitScript:
    """Until `begin`, and without `--auto-resume`, it does nothing."""

    def __init__(self, trainer: Any, loops: Loops) -> None:
        self._trainer, self._loops = trainer, loops
        self.state: ScriptState = NoScriptState()
        self._before_validation: Any = None

    def begin(self, folder: Location, *, is_whole: bool) -> None:
        self.state = Follower.begin(_parts_of(self._trainer, self._loops, folder, is_whole))

    def note_validation_start(self) -> None:
        if not self._trainer.sanity_checking:
            self._before_validation = self.state.read()

    def read(self, *, redoes_validation: bool) -> Any:
        return self._before_validation if redoes_validation else self.state.read()

    def weights_beside(self, checkpoint: Checkpoint, *, is_a_snapshot: bool) -> Any:
        """A snapshot has the module's own `state_dict`, and over that what the hooks have made."""
        if not self.state.weights:
            return None
        if is_a_snapshot:
            checkpoint["lr_schedulers"] = list(map(dict, checkpoint.get("lr_schedulers", ())))
            drop_inner_schedulers(checkpoint["lr_schedulers"])
        own = self._trainer.lightning_module.state_dict() if is_a_snapshot else {}
        # `WeightAveraging` keeps the model's own weights under a key of its own.
        others = (part for part in checkpoint.values() if isinstance(part, Mapping))
        stored = Stored.among({**own, **checkpoint.get("state_dict", {})}, *others)
        return self.state.weights.record(stored, with_checksums=not is_a_snapshot)

    def mend(self, record: Any, scheduler_states: list[dict[str, Any]]) -> None:
        if self.state.weights and record:
            self.state.weights.restore(record)
            drop_inner_schedulers(scheduler_states)  # The script may have allowed their pickles.

    def repeating(self, hook: str, *owners: object) -> AbstractContextManager[None]:
        """The saved state already has what this hook did the first time."""
        if self.state.weights and has_own_hook(hook, *owners):
            return self.state.weights.preserved()
        return nullcontext()


def _parts_of(trainer: Any, loops: Loops, folder: Location, is_whole: bool) -> Parts:
    module = trainer.lightning_module

    def saved_by_lightning() -> list[object]:
        schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
        metrics = (part for part in module.modules() if isinstance(part, Metric))
        return [*trainer.optimizers, *schedulers, *metrics]

    roots = {"module": module, "datamodule": trainer.datamodule, "trainer": trainer}
    roots |= callbacks_by_name(trainer.callbacks)
    # Lightning would store an object that a scheduler holds as a pickle, which resil never loads.
    for index, config in enumerate(trainer.lr_scheduler_configs):
        held = config.scheduler.state_dict().items()
        roots |= {f"scheduler {index}.{n}": one for n, one in held if hasattr(one, "__dict__")}
    named = {f"the {name}": root for name, root in roots.items()}
    return Parts(
        module,
        named,
        saved_by_lightning,
        lambda: loops.step,
        folder,
        is_whole,
        trainer.strategy.model,
    )


def misses_a_hook(trainer: Any, position: dict[str, Any]) -> bool:
    """A `ModelCheckpoint` saves before these hooks of the module, and a resume calls neither."""
    hook = "on_validation_end" if position["validated"] else "on_train_batch_end"
    return bool(position["iteration_is_open"]) and has_own_hook(hook, trainer.lightning_module)
