import os
from pathlib import Path

import torch

from resil.checkpoint._disk.reading import Reader
from resil.checkpoint._disk.stored import StoredCheckpoint
from resil.checkpoint._errors import CheckpointError, DamageError
from resil.checkpoint._state.state import is_ours
from resil.checkpoint._state.tree import TensorSpec, Where, dtype_named, join
from resil.core.system.files import replacing


def export_checkpoint(checkpoint: StoredCheckpoint, file: str | os.PathLike[str]) -> None:
    """Write a checkpoint as one file that `torch.load` can read.

    The file maps each name in the state to its whole `state_dict`, as rank 0 had it. Exporting
    needs no process group, but it needs enough memory for the whole state.
    """
    if damage := checkpoint.damage(verify=True):
        raise DamageError(f"step {checkpoint.step} is damaged: {damage}")
    reader = Reader(checkpoint, 0)
    targets: dict[Where, torch.Tensor] = {}

    def target(where: Where, spec: TensorSpec) -> torch.Tensor:
        targets[where] = torch.empty(spec.shape, dtype=dtype_named(spec.dtype))
        return targets[where]

    state = {
        name: join(structure, (name,), target, portable=True)
        for name, structure in reader.structure().items()
        if not is_ours(name)
    }
    reader.fill(targets)
    try:
        with replacing(Path(file)) as draft, draft.open("wb") as stream:
            torch.save({"step": checkpoint.step, **state}, stream)
    except (OSError, RuntimeError) as error:
        reason = getattr(error.__context__ or error, "strerror", None) or error
        raise CheckpointError(f"cannot write {file} ({reason})") from None
