"""What the user has changed since a fit's checkpoint was saved, and what the resume makes of it."""

from __future__ import annotations

import logging
from typing import Any

from resil.core._errors import SettingsChangedError
from resil.core.ipc.remarks import log_once
from resil.core.storage.stores import Location
from resil.integrations import _settings
from resil.integrations.lightning._data_files import DataFiles
from resil.integrations.lightning._internals.connector import Checkpoint, Connector
from resil.integrations.lightning._settings import (
    apply_scheduler_edits,
    groups_of,
    scheduler_settings,
    settings_of,
)
from resil.training.internal import way_to_start

_log = logging.getLogger("resil.signals")


class FitEdits:
    def __init__(self, trainer: Any, run_home: Location, data_files: DataFiles) -> None:
        self._trainer, self._run_home, self._data_files = trainer, run_home, data_files
        self._settings: dict[str, float] = {}
        self._scheduler_settings: list[dict[str, int]] = []
        self._edits: list[_settings.Edit] = []
        self.excuse: str | None = None  # This is why the next step may be another.

    def read_settings(self) -> None:
        """Call this once the optimizers are built, and before a checkpoint is loaded into them."""
        self._settings = settings_of(self._trainer)
        self._scheduler_settings = scheduler_settings(self._trainer)

    def record(self) -> Checkpoint:
        record: Checkpoint = {"settings": self._settings, "schedulers": self._scheduler_settings}
        if self._trainer.is_global_zero:
            record["data_files"] = self._data_files.record()
        return record

    def take_up(self, ours: Checkpoint, connector: Connector) -> None:
        """Compare with what `record` gave for the checkpoint. It may raise SettingsChangedError."""
        is_done = bool(ours.get("stopped_early")) or connector.loaded_is_finished
        saved = ours.get("settings", {})
        self._edits = _settings.compare(saved, self._settings, self._run_home, is_done=is_done)
        self._apply_to_schedulers(ours, connector.loaded_scheduler_states)
        is_rank_0 = self._trainer.is_global_zero
        changed = self._data_files.changed_since(ours.get("data_files", {})) if is_rank_0 else []
        if changed := self._trainer.strategy.broadcast(changed):
            if is_done:
                raise SettingsChangedError(
                    f"{changed[0]} has changed since this run finished; "
                    f"undo that, or to start afresh, {way_to_start(self._run_home)}"
                )
            self.excuse = f"{changed[0]} has changed"
            log_once(f"{changed[0]} has changed since the run began; it goes on with the new one")

    def apply_to_optimizers(self) -> None:
        """Call this once Lightning has restored them."""
        for name, group in groups_of(self._trainer).items():
            _settings.apply_edits(self._edits, name, group)

    def _apply_to_schedulers(self, ours: Checkpoint, states: list[dict[str, Any]]) -> None:
        trainer = self._trainer
        if ours.get("settings", {}).get("ranks") != trainer.world_size:
            return  # Its rates may be scaled by the number of ranks, and the optimizer's are old.
        edited = apply_scheduler_edits(trainer, ours.get("schedulers", []), states)
        if edited and trainer.is_global_zero:
            _log.warning("the scheduler goes on with its new %s", ", ".join(edited))
