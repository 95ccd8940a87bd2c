"""Notice that the code between two loops uses a model, as a validation or a rollout does.

A resume runs that code again, and must give it the weights that it had the first time. A hook on
the model would change its pickle and its compiled graph, so Python's profiler looks on instead.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType

from resil.resume._torch import never_compile

_USES = frozenset({"forward", "state_dict", "parameters", "named_parameters", "__getstate__"})
_MOST_EVENTS = 100_000  # The profiler slows Python down, and so does not stay for long.


class ModelUse:
    def __init__(self, modules: set[int], on_use: Callable[[], None]) -> None:
        self._modules, self._on_use, self._events = modules, on_use, 0
        if sys.getprofile() is None:
            sys.setprofile(self.on_event)

    def end(self) -> None:
        if sys.getprofile() == self.on_event:
            sys.setprofile(None)

    def on_event(self, frame: FrameType, event: str, argument: object) -> None:
        self._events += 1
        code = frame.f_code
        is_call = event == "call" and code.co_name in _USES and code.co_argcount
        is_use = is_call and id(frame.f_locals.get(code.co_varnames[0])) in self._modules
        if is_use or self._events > _MOST_EVENTS:
            self.end()
        if is_use:
            self._on_use()


never_compile(ModelUse.on_event)
