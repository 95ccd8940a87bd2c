"""What resil's packages agree on. Importing this does not import torch."""

from resil.core._collectives import all_gather_item, get_device
from resil.core._durations import parse_duration
from resil.core._errors import ResilError, UsageError
from resil.core._events import read_events
from resil.core._exit_status import ExitStatus
from resil.core._signature import signature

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
