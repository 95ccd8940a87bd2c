"""What the adapters in other packages may use of this one."""

from resil.training._checkpointer import is_any_in_use as has_own_checkpointer
from resil.training._edits import move_setting, moved
from resil.training._identity import home_for, stable_arguments, way_to_start
from resil.training._policy import Actions
from resil.training._protection import DEFAULT_SAVE_EVERY_S, Protection
from resil.training._session import NOTHING, NoUsableStateError, Restored, Session

__all__ = [
    "DEFAULT_SAVE_EVERY_S",
    "NOTHING",
    "Actions",
    "NoUsableStateError",
    "Protection",
    "Restored",
    "Session",
    "has_own_checkpointer",
    "home_for",
    "move_setting",
    "moved",
    "stable_arguments",
    "way_to_start",
]
