"""The numbers that a fit is set up with, read before a checkpoint puts its own back."""

import zlib
from collections.abc import Mapping
from typing import Any

from resil.integrations._settings import numbers_in, optimizer_settings

_INNER = "_schedulers"  # SequentialLR and ChainedScheduler have the states of theirs here.


def groups_of(trainer: Any) -> dict[str, dict[str, Any]]:
    return {
        f"{number}, group {index}": group
        for number, optimizer in enumerate(trainer.optimizers)
        for index, group in enumerate(optimizer.param_groups)
    }


def settings_of(trainer: Any) -> dict[str, float]:
    owners = {"model": trainer.lightning_module, "data": trainer.datamodule}
    hyperparameters = {name: getattr(owner, "hparams", {}) for name, owner in owners.items()}
    found = optimizer_settings(groups_of(trainer)) | dict(numbers_in(hyperparameters))
    return found | {"ranks": trainer.world_size}


def scheduler_settings(trainer: Any) -> list[dict[str, int]]:
    """Return a digest of the numbers under each key of each scheduler's first state."""
    return [
        {key: _digest(value) for key, value in state.items() if key != _INNER}
        for state in _scheduler_states(trainer)
    ]


def apply_scheduler_edits(
    trainer: Any, saved_settings: list[dict[str, int]], saved_states: list[dict[str, Any]]
) -> list[str]:
    """A scheduler's state has its settings in it, and would put the old ones back. So this puts
    the edited ones into the saved states, and returns their names."""
    edited = []
    schedulers = saved_settings, _with_inner(saved_states), _scheduler_states(trainer)
    for digests, saved, fresh in zip(*schedulers, strict=False):
        for key in sorted(digests.keys() & fresh.keys()):
            if digests[key] != _digest(fresh[key]):
                saved[key] = fresh[key]
                edited.append(key)
    return edited


def _scheduler_states(trainer: Any) -> list[dict[str, Any]]:
    return _with_inner([config.scheduler.state_dict() for config in trainer.lr_scheduler_configs])


def _with_inner(states: list[dict[str, Any]]) -> list[dict[str, Any]]:
    flat = []
    for state in states:
        flat += [state, *_with_inner(state.get(_INNER, []))]
    return flat


def _digest(value: object) -> int:
    return zlib.crc32(repr(_plain(value)).encode())


def _plain(value: object) -> object:
    """Keep only numbers, because the text of any other object may have its address in it."""
    if isinstance(value, Mapping):  # MultiStepLR has its milestones as keys.
        return [_plain(pair) for pair in value.items()]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, int | float) else None
