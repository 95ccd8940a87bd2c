"""What resil's other packages may use of this one, besides its public names."""

from resil.signals._children import guard as guard_children
from resil.signals._handler import ChainingHandler, Signals, entered_handlers, has_had_notice

__all__ = [
    "ChainingHandler",
    "Signals",
    "entered_handlers",
    "guard_children",
    "has_had_notice",
]
