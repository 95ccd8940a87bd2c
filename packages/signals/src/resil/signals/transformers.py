"""Preemption for Hugging Face's `Trainer`. See docs/guides/transformers.md."""

from resil.integrations.transformers import PreemptionCallback, last_checkpoint

__all__ = ["PreemptionCallback", "last_checkpoint"]
