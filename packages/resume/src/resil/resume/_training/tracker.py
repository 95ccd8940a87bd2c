"""Follow the running loops, and give each stack of loops that trains a `Training`."""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from resil.checkpoint import list_checkpoints
from resil.checkpoint.internal import (
    CheckpointError,
    OutageError,
    PeerError,
    TakenOverError,
    UnfitError,
)
from resil.core import NonFiniteError
from resil.core.distributed import has_process_group
from resil.core.hooks.graphs import after_each_training_capture
from resil.core.hooks.joins import after_each_join, open_joins, say_what_a_join_means
from resil.core.hooks.steps import has_hidden_steps
from resil.core.ipc.remarks import log_once, report_unprotected
from resil.core.records.checks import DamagedRecordError
from resil.core.storage import resumable
from resil.core.storage.stores import Location, location, names_in
from resil.core.storage.stores.requests import StoreError
from resil.core.system.gpu import raise_if_failed
from resil.resume._activity import first_settings, note_schedules
from resil.resume._ending import Ending
from resil.resume._inputs import Inputs
from resil.resume._report import WAYS_ON, MisfitError, describe, refuse
from resil.resume._source.loops import RUNNING, Loop
from resil.resume._training.loop_frames import LoopFrame
from resil.resume._training.loop_stack import LoopStack
from resil.resume._training.step_counter import StepCounter
from resil.resume._training.training import Training
from resil.resume._training.warm_up import could_be_a_warm_up, is_warm_up, mark_as_warm_up
from resil.resume._values.feeds import TrackedLoader
from resil.resume._values.scopes import scopes_around
from resil.training.internal import NoUsableStateError, has_own_checkpointer

_STEPS_BETWEEN_TRIES = 50  # A folder that could not be opened is tried again after so many.


class LoopTracker:
    def __init__(self, plan: resumable.ResumePlan, inputs: Inputs, ending: Ending) -> None:
        self._plan, self._inputs, self._ending = plan, inputs, ending
        self._stack, self._counter = LoopStack(), StepCounter()
        self._training: Training | None = None
        self._root_name = ""
        self._is_resuming = False
        homes = location(plan.folder), _home_when_apart(plan)
        inside = (home / name for home in homes for name in names_in(home))
        self._saved = {path for path in inside if path.name.startswith(resumable.LOOP)}
        self.has_found_a_loop = False
        self._stack_trains = False
        self._is_followed = False  # An earlier start has got to a later loop than this one.
        self._unprotected_steps = 0
        self._lost_peer: tuple[int, PeerError] | None = None  # It has the count of steps then.
        # This loop has had a safe point, and nothing unusual has happened since.
        self._steady: LoopFrame | None = None
        self._is_warm_up = False
        self._stack_began = 0, 0.0  # This has the count of steps and the time.
        self._short_loop: Location | None = None  # The latest loop that trained may be a warm-up.
        after_each_training_capture(self._after_capture)
        after_each_join[:] = [self._after_join]
        TrackedLoader.on_use = self._on_use

    @property
    def is_protecting(self) -> bool:
        """Whether the steps that are made now are seen to, or are known not to be."""
        return self._stack_trains or RUNNING.is_muted

    def entered(self, loop: Loop) -> None:
        with self._guarded():
            if loop.parent is None:
                self._begin_stack(loop)
            if self._training:
                self._training.enter(loop)
            elif loop.parent is None or self._stack.levels:
                self._stack.enter(loop)

    def at_top(self, loop: Loop) -> bool:
        level = self._steady
        if level and level.loop is loop and self._training and not open_joins:
            # Nearly all steps take this short way, which leaves out what cannot have changed.
            level.is_taking = False
            if (optimizers := self._counter.take_whole_step(level)) is not None:
                try:
                    self._training.at_safe_point(optimizers)
                except Exception as error:
                    self._give_up_after(error)
            elif has_hidden_steps():  # The script has begun to compile its optimizer's step.
                self._steady = None
            return True
        if level := self._level_of(loop):
            with self._guarded():
                return self._at_top_of(level)
        return True

    def fetch(self, loop: Loop) -> Any:
        levels = self._stack.levels
        if not (levels and (level := levels[-1]).loop is loop):
            return next(loop.iterator)
        level.is_taking = True
        try:
            return next(loop.iterator)
        finally:
            level.is_taking = False

    def ended(self, loop: Loop, broke: bool) -> None:
        if (training := self._training) and loop.parent is None:
            with self._guarded():
                steps, began_at = self._stack_began
                is_short = could_be_a_warm_up(training.step, self._counter.steps - steps, began_at)
                training.at_the_end(broke, self._counter.has_stepped)
                self._short_loop = self._home() / self._root_name if is_short else None

    def left(self, loop: Loop, error: BaseException | None) -> None:
        try:
            if level := self._level_of(loop):
                self._steady = None if level is self._steady else self._steady
                self._stack.leave()
                if self._training and self._training.fast_forward and not error:
                    with self._guarded():
                        self._training.fast_forward.require_it_to_go_on(level, is_leaving=True)
        finally:
            if loop.parent is None:
                self._end_stack(error)
                if self._stack_trains:
                    self._ending.note_end(error, is_followed=self._is_followed)
                self._stack_trains = False

    def on_optimizer(self) -> None:
        *_, newest = first_settings
        self._steady = None
        if self._stack.levels and not self._is_resuming and self._counter.is_new_model(newest):
            level = self._stack.levels[-1]
            is_before_training = level.counts[0] == self._counter.backwards
            level.builds_a_model = level.may_add_to_baseline = is_before_training

    def on_backward(self, loss: Any) -> None:
        self._counter.backwards += 1
        if self._is_resuming:
            return
        if not self._steady:
            for level in self._stack.levels:
                level.may_add_to_baseline = False
            if self._stack.levels and not self._counter.optimizers_have_stepped:
                self._counter.note_loss(loss, self._stack.baseline)
        if self._training and self._training.wants_backward:
            with self._guarded():
                self._training.on_backward(loss)

    def after_step(self, optimizer: Any) -> None:
        if self._stack.levels or self._lost_peer:
            self._counter.count_step(optimizer)
        # If that rank had died, the script's next collective would have failed.
        if self._lost_peer and self._counter.steps > self._lost_peer[0] + 1:
            (_, error), self._lost_peer = self._lost_peer, None
            _report_that_it_is_off(error)

    def _after_join(self) -> None:
        """A rank that had no batch at all must come to the next safe point with the others."""
        if first_settings and self._stack.levels and RUNNING.is_here():
            self._counter.backwards += 1
            self._counter.steps += 1

    def _after_capture(self) -> None:
        folder, self._short_loop = self._short_loop, None
        if folder and not self._training and (_is_apart() or os.environ.get("RANK", "0") == "0"):
            mark_as_warm_up(folder)

    def on_mark(self) -> None:
        self._counter.is_marked, self._steady = True, None
        if self._stack.levels:
            self._stack.levels[-1].is_marked = True
            self._counter.steps += 1

    def stand_down(self) -> None:
        """Something else resumes this script."""
        self.has_found_a_loop = RUNNING.is_muted = True
        self._stack_trains = False
        self._end_stack(None)

    def _at_top_of(self, level: LoopFrame) -> bool:
        goes_on, training, counter, stack = True, self._training, self._counter, self._stack
        stack.begin_pass()
        is_safe_point = False
        if training and training.fast_forward:
            goes_on = training.go_back(level)
            self._is_resuming = bool(training.fast_forward)
            counter.begin_step()
        elif counter.is_safe(level) and self._can_keep(level):
            self._keep_state()
            is_safe_point = True
        elif training:
            training.at_other_top()
        is_outer = level.loop.site.has_inner_training
        if is_outer and goes_on and self._training and not self._is_resuming:
            self._training.record_top()
        if is_outer or not level.loop.index:
            stack.note_carried()
        level.counts = counter.backwards, counter.steps
        if is_safe_point:
            is_usual = counter.sees_plain_steps and not is_outer
            self._steady = level if is_usual else None
        return goes_on

    def _can_keep(self, level: LoopFrame) -> bool:
        self._steady = None
        if open_joins:
            say_what_a_join_means()
            return False
        optimizers = self._counter.stepped
        is_on_all_ranks = not self._training or self._training.can_keep(level, optimizers)
        return is_on_all_ranks and self._stack.note_training()

    def _keep_state(self) -> None:
        if self._is_warm_up:
            self._counter.begin_step()
            return
        if not self._training and has_own_checkpointer():
            log_once("the script has a Checkpointer of its own, so --auto-resume leaves that to it")
            self.stand_down()
            return
        training = self._training or self._try_to_begin_training()
        optimizers = self._counter.stepped
        self._counter.begin_step()
        if training:
            training.at_safe_point(optimizers)

    def _try_to_begin_training(self) -> Training | None:
        """A disk that is full at the first step may have room later. All ranks fail alike."""
        if self._unprotected_steps % _STEPS_BETWEEN_TRIES == 0:
            self._refuse_if_state_is_left_over()
            try:
                training = self._begin_training()
            except (OutageError, PeerError, TakenOverError):
                raise
            except CheckpointError as error:
                report_unprotected(f"auto-resume cannot save yet, and keeps trying: {error}")
            else:
                training.step = self._unprotected_steps
                return training
        self._unprotected_steps += 1
        return None

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._give_up_after(error)

    def _give_up_after(self, error: Exception) -> None:
        """A script must not fail because its state cannot be saved, nor go on half restored."""
        raise_if_failed()
        if isinstance(error, NonFiniteError | OutageError | StoreError):
            raise error  # A restart may mend these, and going on would leave the run unprotected.
        if isinstance(error, TakenOverError):
            refuse(str(error))
        if isinstance(error, PeerError):
            if self._is_resuming:
                raise error
            self._lost_peer = self._counter.steps, error
        elif self._is_resuming:
            refuse(_why_not(error))
        else:
            self.has_found_a_loop = True  # One message is enough.
            _report_that_it_is_off(error)
        self._end_stack(error)

    def _begin_stack(self, loop: Loop) -> None:
        scopes, self._stack = scopes_around(loop.frame, "during"), LoopStack()
        self._stack.note_limits(scopes)
        callers = [scope.name for scope in scopes]
        name = f"{callers} {loop.site.name} {loop.occurrence}"
        self._root_name = f"{resumable.LOOP}{zlib.crc32(name.encode()):08x}"
        self._counter.begin_stack()
        self._stack_began = self._counter.steps, time.monotonic()
        self._unprotected_steps, self._is_followed = 0, False
        note_schedules()
        folder = self._home() / self._root_name
        self._is_warm_up = folder in self._saved and is_warm_up(folder)
        if self._is_warm_up:
            self._saved.remove(folder)
        elif folder in self._saved and not has_own_checkpointer():
            self._saved.remove(folder)
            self._is_resuming = True
            self._is_followed = self._has_later_state_than(folder)
            self._is_resuming = self._begin_training().resume(is_followed=self._is_followed)

    def _begin_training(self) -> Training:
        self.has_found_a_loop = self._stack_trains = True
        self._short_loop = None
        self._ending.note_start()
        folder = self._home() / self._root_name
        self._training = Training(self._stack, folder, self._plan, self._inputs)
        return self._training

    def _end_stack(self, error: BaseException | None) -> None:
        training, self._training = self._training, None
        self._stack = LoopStack()
        self._is_resuming, self._steady = False, None
        self._counter.begin_step()
        try:
            if training:
                training.close(error)
        except TakenOverError as failure:
            if not error:
                refuse(str(failure))
        except CheckpointError as failure:
            if not isinstance(error, Exception):  # Otherwise this may only follow from that.
                report_unprotected(str(failure))

    def _home(self) -> Location:
        return _home_when_apart(self._plan) if _is_apart() else location(self._plan.folder)

    def _refuse_if_state_is_left_over(self) -> None:
        for folder in filter(list_checkpoints, sorted(self._saved, key=str)):
            objects = None
            with suppress(DamagedRecordError):  # It would only make the message more exact.
                objects = resumable.read_record(folder / resumable.OBJECTS, "loop")
            place = objects["loop"] if objects else "another place"
            refuse(f"the run was in the loop at {place}, which is gone or renamed. {WAYS_ON}")

    def _has_later_state_than(self, folder: Location) -> bool:
        """A script with resume code of its own may also have skipped an earlier loop."""
        others = [
            checkpoint.saved_at for other in self._saved for checkpoint in list_checkpoints(other)
        ]
        if not others:
            return False
        return any(checkpoint.saved_at < max(others) for checkpoint in list_checkpoints(folder))

    def _level_of(self, loop: Loop) -> LoopFrame | None:
        levels = self._stack.levels
        return levels[-1] if levels and levels[-1].loop is loop else None

    def _on_use(self, tracked: TrackedLoader, has_given: bool) -> None:
        for level in self._stack.levels:
            if level.is_taking:
                level.note_use(tracked, has_given)


def _report_that_it_is_off(error: Exception) -> None:
    report_unprotected(f"auto-resume is off for this loop: {describe(error)}", error)


def _why_not(error: Exception) -> str:
    if isinstance(error, MisfitError):
        return f"the saved state does not fit the script: {error}. {WAYS_ON}"
    if isinstance(error, NoUsableStateError):
        return str(error)
    if isinstance(error, UnfitError):
        return f"{str(error).removesuffix(UnfitError.ADVICE)}{WAYS_ON}"
    return f"{describe(error)}. --fresh starts anew"


def _is_apart() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and not has_process_group()


def _home_when_apart(plan: resumable.ResumePlan) -> Location:
    """Ranks that have no process group train apart, and each has a folder of its own."""
    return location(plan.folder) / f"rank-{os.environ.get('RANK')}"
