"""Where runs are kept when nobody names a folder for them."""

import json
import logging
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from resil.core.records.checks import verify
from resil.core.system.files import hide_from_git, replacing
from resil.core.text import short_path

_log = logging.getLogger("resil.core")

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
    file = folder / "run.json"
    try:
        data = file.read_bytes()
        verify(data, must_have_check=False)
        value = json.loads(data).get(name)
    except OSError:
        return None
    except (ValueError, AttributeError, RecursionError):
        _name_as_damaged(file)
        return None
    return None if value is None else str(value)


@cache
def _name_as_damaged(file: Path) -> None:
    _log.warning("%s is damaged, so that launch's id is lost; no resume needs it", short_path(file))
