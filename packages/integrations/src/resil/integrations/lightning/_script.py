"""Where a script keeps state of its own during a fit, and which of its hooks a save may precede."""

from __future__ import annotations

from typing import Any

from torchmetrics import Metric

from resil.integrations.script_state import Parts, callbacks_by_name, has_own_hook


def parts_of(trainer: Any) -> Parts:
    module = trainer.lightning_module

    def saved_by_lightning() -> list[object]:
        schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
        metrics = (part for part in module.modules() if isinstance(part, Metric))
        return [*trainer.optimizers, *schedulers, *metrics]

    roots = {"module": module, "datamodule": trainer.datamodule, "trainer": trainer}
    roots |= callbacks_by_name(trainer.callbacks)
    return Parts(module, {f"the {name}": root for name, root in roots.items()}, saved_by_lightning)


def misses_a_hook(trainer: Any, position: dict[str, Any]) -> bool:
    """A `ModelCheckpoint` saves before these hooks of the module, and a resume calls neither."""
    hook = "on_validation_end" if position["validated"] else "on_train_batch_end"
    return bool(position["iteration_is_open"]) and has_own_hook(hook, trainer.lightning_module)
