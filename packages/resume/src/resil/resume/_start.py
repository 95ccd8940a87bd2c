"""Set a worker up for `--auto-resume`, before any of the script has run."""

from __future__ import annotations

import importlib
import json
import os
import random
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from resil.core._errors import SettingsChangedError
from resil.core.hooks.after_import import after_import
from resil.core.ipc.remarks import report_unprotected
from resil.core.storage.resumable import ResumePlan
from resil.resume import _activity, _frameworks
from resil.resume._ending import Ending
from resil.resume._hints import HINTS
from resil.resume._inputs import Inputs
from resil.resume._report import refuse
from resil.resume._source import modules
from resil.resume._source.loops import RUNNING

if TYPE_CHECKING:
    from resil.resume._training.tracker import LoopTracker

_NO_LOOP = (
    "auto-resume has found no training loop, so a restart begins again. It follows `for` and "
    "`while` loops in the script's own files and main thread; call resil.resume.mark_loop() in one"
)
_MOST_STEPS_IN_A_PASS = 200


class AutoResume:
    """It stands in for the `LoopTracker` until that is needed, which imports much of torch."""

    def __init__(self, plan: str, package: str | None) -> None:
        self._plan = ResumePlan(*json.loads(plan))
        self._plan.adopt()
        self._place = [os.environ.get(name) for name in ("GROUP_RANK", "LOCAL_RANK")]
        self._inputs, self._ending = Inputs(self._plan), Ending()
        self._tracker: LoopTracker | None = None
        self._steps, self._has_pointed_out = 0, False
        HINTS.are_heard, HINTS.on_mark = True, self._on_mark
        RUNNING.get_tracker = self._tracker_if_needed
        modules.mark_imports(package)
        _activity.listen(self)
        _frameworks.add_callbacks(self._plan, self._while_a_trainer_runs)

    mark_script = staticmethod(modules.mark_script)

    def seed_generators(self) -> None:
        """A script that sets no seed must split and shuffle its data alike at each start."""
        seed = zlib.crc32(repr([self._plan.seed, self._place]).encode())
        random.seed(seed)
        after_import("numpy.random", lambda module: module.seed(seed))
        after_import("torch", lambda torch: torch.manual_seed(seed))

    def import_the_rest(self) -> None:
        importlib.import_module("resil.resume._training.tracker")

    @contextmanager
    def running(self) -> Iterator[None]:
        """The imports are done, and this process may be a fork of the one that made them."""
        if RUNNING.thread is None:
            RUNNING.thread, self._tracker = threading.get_ident(), None
        try:
            yield
        except SystemExit as end:
            if not end.code:
                self._end_with_status_0()
            raise
        self._end_with_status_0()

    def _end_with_status_0(self) -> None:
        if RUNNING.thread is None:  # This is a child that the script has forked.
            return
        self._point_out_if(True)
        self._ending.object_to_status_0()

    @contextmanager
    def _while_a_trainer_runs(self) -> Iterator[None]:
        from resil.training.internal import NoUsableStateError

        self._made_tracker().stand_down()
        if os.environ.get("RANK") == "0":
            self._inputs.require_the_same(self._plan)
        self._ending.note_start()
        try:
            yield
        except (SettingsChangedError, NoUsableStateError) as error:
            refuse(str(error))
        except BaseException as error:
            self._ending.note_end(error)
            raise
        self._ending.note_end(None)

    @property
    def _has_found_a_loop(self) -> bool:
        return bool(self._tracker and self._tracker.has_found_a_loop)

    def on_optimizer(self) -> None:
        if self._tracker and RUNNING.is_here():
            self._tracker.on_optimizer()

    def on_backward(self, loss: Any) -> None:
        tracker = self._tracker
        if tracker and RUNNING.is_here():
            tracker.on_backward(loss)
        if not (tracker and tracker.has_found_a_loop) and not _activity.first_settings:
            self._count_step()

    def after_step(self, optimizer: Any) -> None:
        tracker = self._tracker
        if tracker and RUNNING.is_here():
            tracker.after_step(optimizer)
        if not (tracker and tracker.has_found_a_loop):
            self._count_step()

    def _count_step(self) -> None:
        """Inside a marked loop, many steps may yet end in a safe point."""
        self._steps += 1
        self._point_out_if(self._steps >= (_MOST_STEPS_IN_A_PASS if RUNNING.top else 3))

    def _point_out_if(self, is_time: bool) -> None:
        if is_time and not (self._has_found_a_loop or self._has_pointed_out):
            self._has_pointed_out = True
            report_unprotected(_NO_LOOP)

    def _on_mark(self) -> None:
        if self._tracker and RUNNING.is_here():
            self._tracker.on_mark()

    def _tracker_if_needed(self) -> LoopTracker | None:
        return self._made_tracker() if "torch.optim" in sys.modules else None

    def _made_tracker(self) -> LoopTracker:
        if not self._tracker:
            from resil.resume._training.tracker import LoopTracker

            self._tracker = LoopTracker(self._plan, self._inputs, self._ending)
        return self._tracker
