"""The adapter of the Trainer of transformers."""

from resil.integrations.transformers._callback import PreemptionCallback
from resil.integrations.transformers._checkpoints import last_checkpoint

__all__ = ["PreemptionCallback", "last_checkpoint"]
