"""What resil's packages agree on. Importing this does not import torch."""

from resil.core._durations import parse_duration
from resil.core._errors import ResilError, UsageError
from resil.core._events import read_events
from resil.core._exit_status import ExitStatus

__all__ = ["ExitStatus", "ResilError", "UsageError", "parse_duration", "read_events"]
