"""What resil's packages agree on. Importing this does not import torch."""

from resil.core._errors import ExitStatus, ResilError, UsageError
from resil.core._signature import signature
from resil.core.distributed import all_gather_item, get_device
from resil.core.events import read_events
from resil.core.text import parse_duration

__all__ = [
    "ExitStatus",
    "ResilError",
    "UsageError",
    "all_gather_item",
    "get_device",
    "parse_duration",
    "read_events",
    "signature",
]
