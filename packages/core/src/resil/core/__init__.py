"""What resil's packages share. Only the names in `__all__` are public. It does not import torch."""

from typing import TYPE_CHECKING

from resil.core._errors import ExitStatus, NonFiniteError, ResilError, UsageError
from resil.core._signature import signature
from resil.core.distributed import all_gather_item, get_device
from resil.core.lazy import lazy_exports
from resil.core.text import parse_duration

if TYPE_CHECKING:
    from resil.core.metrics import log_metrics
    from resil.core.records.event_files import read_events

__all__ = [
    "ExitStatus",
    "NonFiniteError",
    "ResilError",
    "UsageError",
    "all_gather_item",
    "get_device",
    "log_metrics",
    "parse_duration",
    "read_events",
    "signature",
]

# Events need msgspec, which a worker's interpreter (PYTHON_EXEC) may not have.
__getattr__ = lazy_exports(
    __name__, {"records.event_files": "read_events", "metrics": "log_metrics"}
)
