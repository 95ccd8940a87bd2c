"""The adapter of the Trainer of transformers."""

from resil.integrations.transformers._callback import PreemptionCallback, join_the_run
from resil.integrations.transformers._checkpoints import last_checkpoint

__all__ = ["PreemptionCallback", "join_the_run", "last_checkpoint"]
