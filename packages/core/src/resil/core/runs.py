"""Where runs are kept when nobody names a folder for them."""

import json
import os
from contextlib import suppress
from pathlib import Path

from resil.core.files import hide_from_git, replacing

DEFAULT_PARENT = Path(".resil", "runs")
LATEST = DEFAULT_PARENT / "latest"


def mark_as_latest(folder: Path) -> None:
    """The commands that look at a run take this one by default."""
    with suppress(OSError):
        DEFAULT_PARENT.mkdir(parents=True, exist_ok=True)
        hide_from_git(DEFAULT_PARENT.parent)
        with replacing(LATEST) as draft:
            draft.symlink_to(os.path.relpath(folder.resolve(), DEFAULT_PARENT.resolve()))


def stored_field(folder: Path, name: str) -> str | None:
    """Read a field of the folder's `run.json`."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        value = json.loads((folder / "run.json").read_text())[name]
        return None if value is None else str(value)
    return None
