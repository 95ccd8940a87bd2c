"""When and how a Lightning fit writes its checkpoints."""

import glob
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from resil.core.files import replacing


class SaveTimer:
    """Says when a save is due by rank 0's clock. That takes a collective, so most steps skip it."""

    def __init__(self, interval_s: float, broadcast: Callable[[Any], Any]) -> None:
        self._interval_s = interval_s
        self._broadcast = broadcast
        self.restart()

    def restart(self) -> None:
        self._began, self._calls, self._next_look = time.monotonic(), 0, 1

    def is_due(self) -> bool:
        self._calls += 1
        if self._calls < self._next_look:
            return False
        share: float = self._broadcast((time.monotonic() - self._began) / self._interval_s)
        # Steps can turn slower, so the number of calls at most doubles before the next look.
        self._next_look = int(self._calls / max(share, 0.5))
        return share >= 1


def plain_writer(checkpoint_io: Any) -> Any:
    """Return the TorchCheckpointIO under any wrappers, or None if another class writes."""
    while (inner := getattr(checkpoint_io, "checkpoint_io", None)) is not None:
        checkpoint_io = inner
    return checkpoint_io if type(checkpoint_io).__name__ == "TorchCheckpointIO" else None


def save_atomically(original: Any, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
    """Write beside the target, sync and rename. Lightning syncs nothing, and moves the file from
    the temp folder, which is not atomic across file systems."""
    if "://" in str(path) or storage_options is not None:
        original(checkpoint, path, storage_options=storage_options)
        return
    target = Path(os.path.expanduser(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    for debris in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
        debris.unlink(missing_ok=True)
    with replacing(target) as draft, draft.open("wb") as file:
        torch.save(checkpoint, file)
