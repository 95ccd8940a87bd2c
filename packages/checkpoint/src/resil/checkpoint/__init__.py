"""Save and restore a run exactly. See docs/checkpoints.md."""

from typing import TYPE_CHECKING

from resil.core.lazy import lazy_exports

if TYPE_CHECKING:
    from resil.checkpoint._checkpointer import Checkpointer
    from resil.checkpoint._disk.export import export_checkpoint
    from resil.checkpoint._disk.stored import StoredCheckpoint, list_checkpoints
    from resil.checkpoint._errors import CheckpointError
    from resil.checkpoint._state.epochs import Epochs

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "Epochs",
    "StoredCheckpoint",
    "export_checkpoint",
    "list_checkpoints",
]

# Listing and verifying need no torch.
__getattr__ = lazy_exports(
    __name__,
    {
        "CheckpointError": "_errors",
        "Checkpointer": "_checkpointer",
        "Epochs": "_state.epochs",
        "StoredCheckpoint": "_disk.stored",
        "export_checkpoint": "_disk.export",
        "list_checkpoints": "_disk.stored",
    },
)
