"""Write Lightning's checkpoints so that a crash leaves the old one or the whole new one."""

import glob
import os
from pathlib import Path
from typing import Any

import torch

from resil.core.files import replacing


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
