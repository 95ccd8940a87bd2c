"""Save and restore a run exactly. See docs/checkpoints.md."""

from typing import TYPE_CHECKING

from resil.core._lazy import lazy_exports

if TYPE_CHECKING:
    from resil.checkpoint._checkpointer import Checkpointer
    from resil.checkpoint._epochs import Epochs
    from resil.checkpoint._errors import CheckpointError
    from resil.checkpoint._export import export_checkpoint
    from resil.checkpoint._stored import StoredCheckpoint, list_checkpoints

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
        "Epochs": "_epochs",
        "StoredCheckpoint": "_stored",
        "export_checkpoint": "_export",
        "list_checkpoints": "_stored",
    },
)
