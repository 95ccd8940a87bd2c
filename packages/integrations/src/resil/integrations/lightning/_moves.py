"""A `ModelCheckpoint` remembers absolute paths, which a move of the project leaves behind."""

import os
from pathlib import Path
from typing import Any


def follow_move(state: dict[str, Any], old_project: str | None, project: Path) -> None:
    """Rewrite the paths in its state, if its folder was in the project and has come along."""

    def moved(value: Any) -> Any:
        if isinstance(value, str) and old_project and Path(value).is_relative_to(old_project):
            return str(project / Path(value).relative_to(old_project))
        if isinstance(value, dict):  # The best scores go by path.
            return {moved(path): score for path, score in value.items()}
        return value

    if os.path.isdir(moved(state["dirpath"])):
        state.update({key: moved(value) for key, value in state.items()})
