"""Save and restore a run exactly. See docs/guides/checkpoints.md."""

import warnings
from typing import TYPE_CHECKING

from resil.core.lazy import lazy_exports

if TYPE_CHECKING:
    from resil.checkpoint._disk.export import export_checkpoint
    from resil.checkpoint._disk.stored import StoredCheckpoint, list_checkpoints
    from resil.checkpoint._errors import CheckpointError
    from resil.checkpoint._state.data.epochs import Epochs
    from resil.training._checkpointer import Checkpointer

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "Epochs",
    "StoredCheckpoint",
    "export_checkpoint",
    "list_checkpoints",
]

# Listing and verifying checkpoints must work without importing torch.
_HOMES = {
    "_disk.export": "export_checkpoint",
    "_disk.stored": "StoredCheckpoint list_checkpoints",
    "_errors": "CheckpointError",
    "_state.data.epochs": "Epochs",
    ".training._checkpointer": "Checkpointer",  # It is an adapter to the Session, like the others.
}
__getattr__ = lazy_exports(__name__, _HOMES)

# torch 2.8's writer uses what torch itself has deprecated.
warnings.filterwarnings("ignore", "TypedStorage is", module="torch.distributed.checkpoint")
