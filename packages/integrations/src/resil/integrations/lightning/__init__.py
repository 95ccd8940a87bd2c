"""The adapter of Lightning's Trainer."""

from resil.integrations.lightning._callback import PreemptionCallback

__all__ = ["PreemptionCallback"]
