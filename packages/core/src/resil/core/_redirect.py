"""Under `resil drill`, resil's own savers keep away from the user's real checkpoints."""

import os
from pathlib import Path

SAVE_DIR_VARIABLE = "RESIL_SAVE_DIR"


def redirected(folder: Path) -> Path:
    """`folder` is absolute. One that is in the trial's run folder already stays."""
    if not (home := os.environ.get(SAVE_DIR_VARIABLE)) or folder.is_relative_to(Path(home).parent):
        return folder
    return Path(home, *folder.parts[1:])
