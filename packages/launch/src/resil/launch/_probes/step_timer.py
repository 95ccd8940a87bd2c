"""Time a rank's own work in a step, from the end of one update to the last of its gradients.

All ranks' steps take equally long, as the quick ones wait for the slow one. DDP does that waiting
after the last gradient. One step a second is timed, and on a GPU its times are read a step later.
"""

import time
from collections import deque
from contextlib import ExitStack
from itertools import islice
from typing import TYPE_CHECKING, Any

from resil.core.hooks.graphs import current_capture
from resil.core.ipc.counters import Counters
from resil.core.ipc.remarks import optional_work
from resil.core.stragglers import Pace
from resil.core.system.gpu import mark_stream

if TYPE_CHECKING:
    from torch.optim import Optimizer

GAP_S = 1.0
_SAMPLES = 12


class StepTimer:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)
        self._hooks = ExitStack()
        self._began: Any = None
        self._worked: Any = None
        self._waiting: tuple[Any, Any, Any] | None = None
        self._due_at = time.monotonic() + GAP_S

    def end_step(self, optimizer: "Optimizer") -> None:
        if self._began is None and time.monotonic() < self._due_at:
            return
        with optional_work("cannot time this optimizer's steps, so a slow rank will not be named"):
            if self._began is None:
                self._begin(optimizer)
            else:
                self._finish()

    def _begin(self, optimizer: "Optimizer") -> None:
        self._due_at = time.monotonic() + GAP_S
        self._take_in_the_last()
        self._began, self._worked = _now(), None
        for group in optimizer.param_groups:  # The first layers get their gradients last.
            for first in islice((weight for weight in group["params"] if weight.requires_grad), 1):
                hook = first.register_post_accumulate_grad_hook(self._record_gradient)
                self._hooks.callback(hook.remove)

    def _record_gradient(self, parameter: object) -> None:
        if not current_capture():
            self._worked = _now()

    def _finish(self) -> None:
        self._hooks.close()
        began, self._began = self._began, None
        self._waiting = (began, self._worked, _now()) if self._worked else None

    def _take_in_the_last(self) -> None:
        marks, self._waiting = self._waiting, None
        if marks and (isinstance(marks[0], float) or marks[2].query()):
            self._samples.append((_between(marks[0], marks[1]), _between(marks[0], marks[2])))
        if len(self._samples) == _SAMPLES:
            work, steps = map(sorted, zip(*self._samples, strict=True))
            quarter = _SAMPLES // 4
            self._counters.record_pace(
                Pace(work[quarter], work[-1 - quarter], steps[_SAMPLES // 2])
            )


def _now() -> Any:
    return mark_stream(with_time=True) or time.monotonic()


def _between(start: Any, end: Any) -> float:
    return float(end - start if isinstance(start, float) else start.elapsed_time(end) / 1000)
