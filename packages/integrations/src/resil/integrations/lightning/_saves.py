"""Write Lightning's checkpoints so that a crash leaves no half file, and read them as data."""

import glob
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import fsspec
import torch
from torch.optim.lr_scheduler import LRScheduler

from resil.core import ResilError
from resil.core.system.files import replacing
from resil.integrations import _archives

# `fit` does not restore these, so it does no harm if they have objects that are not loaded.
NOT_FOR_RESUMING = ("hyper_parameters", "datamodule_hyper_parameters")
_NOT_READ = (*NOT_FOR_RESUMING, "hparams_type", "datamodule_hparams_type")
_DRAFT_IS_DEAD_S = 3600.0  # A younger one may be that of another run, which saves under this name.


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
        with suppress(FileNotFoundError):
            if time.time() - debris.stat().st_mtime > _DRAFT_IS_DEAD_S:
                debris.unlink()
    with replacing(target) as draft, draft.open("wb") as file:
        torch.save(checkpoint, file)


def drop_inner_schedulers(states: Iterable[dict[str, Any]]) -> None:
    """A scheduler may hold the one that follows it. Its pickle has a copy of the optimizer."""
    for state in states:
        for name in [n for n in state if isinstance(state[n], LRScheduler | _archives.Unloaded)]:
            del state[name]


def load_as_data(path: str) -> Any:
    with fsspec.open(path, "rb", expand=False) as file:
        return read_as_data(file, path, map_location="cpu")


def read_as_data(file: IO[bytes], source: str, **options: Any) -> Any:
    checkpoint = _archives.load(file, **options)
    if checkpoint.get("resil", {}).get("weights"):  # Then the script's own state has these objects.
        drop_inner_schedulers(checkpoint.get("lr_schedulers", ()))
    needed = {key: value for key, value in checkpoint.items() if key not in _NOT_READ}
    if names := _archives.unloaded_in(needed):
        raise ResilError(
            f"loading {source} would run {', '.join(names)}; if you trust that, pass it to "
            "torch.serialization.add_safe_globals before fit"
        )
    return checkpoint
