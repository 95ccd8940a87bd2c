"""Turn a notice to any rank into one stop that all ranks agree on. See docs/guides/preemption.md.

The framework callbacks are in `resil.signals.lightning` and `resil.signals.transformers`.
"""

from resil.core import all_gather_item, get_device
from resil.signals._agreement import AgreementError
from resil.signals._handler import DistributedSignalHandler

__all__ = ["AgreementError", "DistributedSignalHandler", "all_gather_item", "get_device"]
