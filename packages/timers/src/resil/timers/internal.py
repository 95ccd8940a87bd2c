"""What resil's other packages may use of this one, beyond its public names."""

from resil.timers._client import TIMER_FILE_VARIABLE
from resil.timers._fifo import Fifo, PipeInUseError

__all__ = ["TIMER_FILE_VARIABLE", "Fifo", "PipeInUseError"]
