"""The one audit hook, through which resil learns of the files and sockets that a script uses.

Python cannot remove such a hook, and calls it even for `id`, which torch uses in every step. So
there is only one, and it is a plain function: a bound method costs four times as much to call.
"""

import sys
from collections.abc import Callable, Collection
from functools import cache
from types import FrameType
from typing import Any

Listener = Callable[[str, tuple[Any, ...]], None]  # It gets the event's name and its details.

# The tuples are replaced and never changed, since any thread may be going through one.
_listeners: dict[str, tuple[Listener, ...]] = {}


def on_audit_events(events: Collection[str], listener: Listener) -> Callable[[], None]:
    """Return a function that ends the calls."""
    _install()
    for event in events:
        _listeners[event] = (*_listeners.get(event, ()), listener)

    def end() -> None:
        for event in events:
            _listeners[event] = tuple(other for other in _listeners[event] if other != listener)

    return end


def audited_frame() -> FrameType:
    """A listener may ask for the frame that has caused its event."""
    frame: Any = sys._getframe(1)
    while frame.f_code is not _hook.__code__:
        frame = frame.f_back
    caller: FrameType = frame.f_back
    return caller


@cache
def _install() -> None:
    sys.addaudithook(_hook)


def _hook(event: str, details: tuple[Any, ...]) -> None:
    if event in _listeners:
        for listener in _listeners[event]:
            listener(event, details)
