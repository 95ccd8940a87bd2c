"""Preemption and automatic resume for Lightning. See docs/guides/lightning.md."""

from resil.integrations.lightning import PreemptionCallback

__all__ = ["PreemptionCallback"]
