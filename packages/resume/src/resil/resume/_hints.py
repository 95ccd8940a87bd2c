"""What a script says about itself."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from resil.core import UsageError

Thing = TypeVar("Thing")


@dataclass
class Hints:
    are_heard: bool = False
    tracked: dict[str, Any] = field(default_factory=dict)
    ignored: dict[int, Any] = field(default_factory=dict)  # The objects keep their ids in use.
    on_mark: Callable[[], None] = lambda: None


HINTS = Hints()


def track(name: str, obj: Thing) -> Thing:
    """Save an object that resil would not find, or could not take apart. Returns the object.

    Call this before the training loop. If the object has `state_dict` and `load_state_dict`, resil
    uses those and does not look inside it.
    """
    if not isinstance(name, str) or not name:
        raise UsageError(f"track takes a name and then the object, not {type(name).__name__} first")
    if HINTS.are_heard:
        HINTS.tracked[name] = obj
    return obj


def ignore(obj: Thing) -> Thing:
    """Leave an object out of the state, so that a resume finds it as built. Returns the object."""
    if HINTS.are_heard:
        HINTS.ignored[id(obj)] = obj
    return obj


def mark_loop() -> None:
    """Call this in the body of the training loop, if resil finds no loop or the wrong one.

    Each pass in which it is called counts as one step, whether or not an optimizer steps in it.
    """
    HINTS.on_mark()
