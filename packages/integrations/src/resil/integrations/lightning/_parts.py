"""What the saves and the resume of one fit both work with."""

from pathlib import Path
from typing import Any

from resil.checkpoint.internal import (
    ModuleSettings,
)
from resil.core.storage.stores import Location
from resil.integrations.lightning._data_files import DataFiles
from resil.integrations.lightning._edits import FitEdits
from resil.integrations.lightning._internals.connector import Connector
from resil.integrations.lightning._internals.loops import Loops
from resil.integrations.lightning._listed_saves import ListedSaves
from resil.integrations.lightning._metrics import Metrics
from resil.integrations.lightning._script import FitScript
from resil.integrations.lightning._state import FitState

CHECKPOINT_KEY = "resil"  # A checkpoint of Lightning's has resil's additions under this key.


class FitParts:
    def __init__(
        self,
        trainer: Any,
        callback: object,
        run_home: Location,
        project: Path,
        data_files: DataFiles,
    ) -> None:
        self.trainer, self.run_home, self.project = trainer, run_home, project
        self.loops, self.connector = Loops(trainer), Connector(trainer)
        self.state = FitState(trainer, self.loops, self.connector, callback)
        self.saves = ListedSaves(trainer, self.loops)
        self.edits = FitEdits(trainer, run_home, data_files)
        self.metrics, self.script = Metrics(trainer), FitScript(trainer, self.loops)
        self.modules: ModuleSettings | None = None  # It is set once the model is built.
