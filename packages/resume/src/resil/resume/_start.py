"""Set a worker up for `--auto-resume`, before any of the script has run."""

from __future__ import annotations

import functools
import importlib
import json
import os
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from resil.core._errors import SettingsChangedError
from resil.core.ipc.remarks import report_unprotected
from resil.core.storage.resumable import ResumePlan
from resil.resume import _activity, _clock, _entropy, _frameworks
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
_NO_LATER_LOOP = (
    "auto-resume has found no loop for the steps that the script makes now, so a restart makes "
    "them again. It follows `for` and `while` loops in the script's own files and main thread, "
    "unless they lie in a loop that also runs a Trainer"
)
_MOST_STEPS_IN_A_PASS = 200


class AutoResume:
    """It stands in for the `LoopTracker` until that is needed, which imports much of torch."""

    def __init__(self, plan: str, package: str | None) -> None:
        self._plan = ResumePlan(*json.loads(plan))
        self._plan.adopt()
        _clock.STARTED.update(_clock.readings())
        self._place = [os.environ.get(name) for name in ("GROUP_RANK", "LOCAL_RANK")]
        self._inputs, self._ending = Inputs(self._plan), Ending()
        self._tracker: LoopTracker | None = None
        self._steps = self._later_steps = 0
        self._has_pointed_out = False
        HINTS.are_heard, HINTS.on_mark = True, self._on_mark
        RUNNING.get_tracker = self._tracker_if_needed
        modules.mark_imports(package)
        _activity.listen(self)
        _frameworks.add_callbacks(self._plan, self._while_a_trainer_runs)

    mark_script = staticmethod(modules.mark_script)

    def seed_generators(self) -> None:
        """A script that sets no seed must split and shuffle its data alike at each start."""
        seed = zlib.crc32(repr([self._plan.seed, self._place]).encode())
        _entropy.seed_generators(seed)

    def import_the_rest(self) -> None:
        importlib.import_module("resil.resume._training.tracker")

    @contextmanager
    def running(self) -> Iterator[None]:
        """The imports are done, and this process may be a fork of the one that made them."""
        if RUNNING.thread is None:
            RUNNING.thread, self._tracker = threading.get_ident(), None
        _entropy.adopt_this_process()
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
        from resil.integrations.script_state import Follower
        from resil.resume._trainers.state import TrainerState
        from resil.training.internal import NoUsableStateError

        Follower.begin = functools.partial(TrainerState, self._plan)
        was_muted = RUNNING.is_muted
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
        finally:
            RUNNING.is_muted = was_muted  # A loop of the script's own may follow.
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

    def on_gradient(self) -> bool:
        """A functional loop has no `backward` and no optimizer. Return whether this may be one."""
        if _activity.first_settings or self._has_found_a_loop:
            return False
        self._steps += 1
        self._point_out_if(self._steps >= _MOST_STEPS_IN_A_PASS)
        return not self._has_pointed_out

    def after_step(self, optimizer: Any) -> None:
        tracker = self._tracker
        if tracker and RUNNING.is_here():
            tracker.after_step(optimizer)
        if not (tracker and tracker.has_found_a_loop):
            self._count_step()
        elif not tracker.is_protecting:
            self._count_unprotected_step()

    def _count_unprotected_step(self) -> None:
        """An earlier loop was found, so the user takes this one for protected too."""
        self._later_steps += 1
        if self._later_steps == _MOST_STEPS_IN_A_PASS:
            report_unprotected(_NO_LATER_LOOP)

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
