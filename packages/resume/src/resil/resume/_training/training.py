"""A stack of loops that trains: what happens at each of its safe points, and when it is resumed."""

from __future__ import annotations

import time
from typing import Any, NoReturn

import torch

from resil.checkpoint.internal import CheckpointError, Generators
from resil.core import ExitStatus
from resil.core.ipc.link import launcher_link
from resil.core.ipc.remarks import log_once
from resil.core.storage import resumable
from resil.core.storage.stores import Location
from resil.core.text import counted
from resil.resume._inputs import Inputs
from resil.resume._report import WAYS_ON, refuse, refuse_change
from resil.resume._script_state import require_a_whole_state
from resil.resume._source.liveness import Moment
from resil.resume._source.loops import Loop, Site, SkipLoop
from resil.resume._training.adapter import LoopAdapter
from resil.resume._training.description import place_of, say_what_is_saved, write_description
from resil.resume._training.fast_forward import FastForward
from resil.resume._training.loop_frames import Json, LoopFrame
from resil.resume._training.loop_stack import LoopStack, training_sites
from resil.resume._training.model_use import ModelUse
from resil.resume._training.replay import StepWatch
from resil.resume._training.settings import (
    apply_edits,
    changed_schedules,
    find_edits,
    schedules_in,
    settings_of,
)
from resil.resume._training.weights import Weights
from resil.resume._values.decoding import Terms
from resil.training.internal import NOTHING, Actions, Restored

_VALIDATION_PATIENCE_S = 1.0  # After a notice, a validation may be cut short after so long.
_FIRST_STEPS_PROBED = 32  # These show how the gradients come and go, over a whole accumulation.


class Training:
    def __init__(
        self, stack: LoopStack, folder: Location, plan: resumable.ResumePlan, inputs: Inputs
    ) -> None:
        self._stack, self._plan, self._inputs = stack, plan, inputs
        self._adapter = LoopAdapter(folder, plan)
        self._session, self.trace = self._adapter.session, self._adapter.trace
        self._session.pacer.pass_length = lambda: self._stack.levels[-1].pass_length()
        self.step = 0
        self.fast_forward: FastForward | None = None
        self._site: Site | None = None  # The first safe point was in this loop.
        self._watch = StepWatch(self.trace, stack, is_first_rank=self._adapter.rank == 0)
        self._owed = NOTHING  # This is due, and waits for a pass whose top is on record.
        self._steps_with_weights = 0
        self._kept_step = -1  # The newest snapshot or save is of this step.
        self._known: list[Any] = []  # These optimizers made the last step, and are in the state.
        self.wants_backward = False  # A step is being recorded, or a model's use is watched for.
        self._model_use: ModelUse | None = None
        self._noticed_at: float | None = None
        self._must_end_at: int | None = None  # A later loop has gone on from this step's weights.
        self._is_stopping = self._is_over = self._follows_save = self._is_probing = False

    def close(self, error: BaseException | None) -> None:
        self._watch.close()
        self._stop_watching()
        if not error:
            self._watch.say_resuming(self.trace.last_verdict())
        if not self._is_over:
            self._session.finish(save_last_snapshot=True)
        self._adapter.close(error)

    def resume(self, *, is_followed: bool) -> bool:
        """Call this as the outermost loop is entered. It returns whether there is a state.

        It `is_followed` if a later loop has state too.
        """
        adapter = self._adapter
        with Generators({}).preserved():
            restored, saved = adapter.look()
            if not saved:
                log_once(
                    "a loop has trained before and has no state to go on from, so it begins again"
                )
                return False
            if adapter.rank == 0:
                for change in self._inputs.changes_since(saved):
                    self._refuse_change(change)
            if saved["place"] is None and self._may_be_longer_now(saved):
                self._must_end_at = restored.step if is_followed else None
                restored, saved = self._look_before_the_end(restored.step)
        assert restored.source
        is_same_code = "version" in saved and not self._inputs.may_have_been_edited(saved)
        terms = Terms(saved["ranks"] == adapter.ranks, is_same_code, adapter.rank >= saved["ranks"])
        self.step = restored.step
        self.fast_forward = FastForward(
            saved, self._stack, adapter, terms, anyway=self._plan.anyway
        )
        self._watch.resuming = (
            f"resuming after step {self.step}, from {restored.source.description}"
        )
        if saved["ranks"] != self._adapter.ranks and not self._plan.is_elastic:
            self._refuse_change(
                f"the run had {counted(saved['ranks'], 'rank')}, and has {self._adapter.ranks} now"
            )
        require_a_whole_state(saved["uncaptured"], anyway=self._plan.anyway)
        return True

    def _may_be_longer_now(self, saved: Json) -> bool:
        is_edited = self._adapter.rank == 0 and (
            saved.get("limits") != self._stack.limits or self._inputs.may_have_been_edited(saved)
        )
        return self._adapter.is_true_anywhere(is_edited)

    def _look_before_the_end(self, end: int) -> tuple[Restored, Json]:
        """From its last safe point, the script itself shows whether the loop goes on."""
        restored, saved = self._adapter.look(before_step=end)
        while saved and saved["place"] is None:
            restored, saved = self._adapter.look(before_step=restored.step)
        if saved:
            return restored, saved
        log_once(
            f"a loop had ended after step {end}, and no earlier state of it is left. If you have "
            "made it longer, only --fresh trains the rest"
        )
        return self._adapter.look()

    def _require_the_same_end(self, *, has_ended: bool) -> None:
        end = self._must_end_at
        if end is not None and (self.step > end or (has_ended and self.step < end)):
            place = place_of(self._stack.levels[0].loop.site)
            refuse(
                f"the loop at {place} had ended after step {end} and does not now, but a later "
                f"loop has gone on from there. {WAYS_ON}"
            )

    def enter(self, loop: Loop) -> None:
        if loop.site in training_sites:
            self._stop_watching()
        saved = self.fast_forward and self.fast_forward.saved_level_for(loop)
        had_a_baseline = saved.get("has_a_baseline", True) if saved else None
        level = self._stack.enter(loop, had_a_baseline=had_a_baseline)
        if self.fast_forward and saved:
            self.fast_forward.entered(level)

    def go_back(self, level: LoopFrame) -> bool:
        """Call this at each top during a fast-forward. It returns whether the loop goes on."""
        assert self.fast_forward
        if not self.fast_forward.at_top(level):
            return True
        saved, checks_passed = self.fast_forward.saved, self.fast_forward.checks_passed
        self.fast_forward = None
        self._site = level.loop.site
        weights, baseline = self._adapter.weights, self._stack.baseline
        assert weights
        # An optimizer that the restore has made says nothing about the script's settings.
        built = {name: one for name, one in weights.optimizers.items() if baseline.node_of(one)}
        edits = find_edits(built, saved["settings"])
        for edit in edits:
            self._refuse_change(edit.describe())
        for change in changed_schedules(baseline, saved.get("schedules", {})):
            self._refuse_change(change)
        apply_edits(edits, baseline, self._stack.scopes())
        baseline.unpin()
        self._adapter.forget_what_was_restored()
        if saved["place"] is None:
            self._is_over = True
            checked = f", and has the same {' and '.join(checks_passed)}" if checks_passed else ""
            self._watch.say_resuming(f"that loop had ended{checked}")
            if saved["broke"]:
                raise SkipLoop
            return False
        self._steps_with_weights, self._kept_step = 1, self.step
        self._session.listen()
        before = checks_passed if "version" in saved else None
        self.trace.expect(self.step + 1, weights.parameters, before, anyway=self._plan.anyway)
        if saved["ranks"] != self._adapter.ranks:
            self.trace.excuse(f"the run had {counted(saved['ranks'], 'rank')}")
        self._begin_step(follows_snapshot=True, follows_save=True)
        return True

    def record_top(self) -> None:
        """Call this at the top of a loop that has a training loop inside."""
        self._stop_watching()
        is_needed = self._owed is not NOTHING or self._session.may_snapshot_next
        is_recorded = self._stack.record_top(is_needed=is_needed)
        level, weights = self._stack.levels[-1], self._adapter.weights
        self._stack.state.say_what_is_unsaved(level.uncapturable)
        if is_recorded and weights and self._were_built_before():
            self._model_use = ModelUse(weights.module_ids, lambda: self._keep_weights(level))
            self.wants_backward = True

    def _keep_weights(self, level: LoopFrame) -> None:
        assert self._adapter.weights
        with self._stack.budgets[level.loop.site].charged():
            level.weights_at_top = self._adapter.weights.copy()

    def _stop_watching(self) -> None:
        if self._model_use:
            self._model_use.end()

    def can_keep(self, level: LoopFrame, optimizers: list[Any]) -> bool:
        """One rank alone may train something else, as a linear probe, and must not wait there."""
        weights = self._adapter.weights
        if not weights or self._adapter.ranks == 1 or self._site is level.loop.site:
            return True
        return all(map(weights.has, optimizers))

    def at_safe_point(self, optimizers: list[Any]) -> None:
        """This runs after every step. Most of the time it only counts."""
        self.step += 1
        self._steps_with_weights += 1
        if self._must_end_at is not None:
            self._require_the_same_end(has_ended=False)
        weights = self._adapter.weights
        if self.trace.is_recording:
            self._watch.at_the_end_of_the_step(optimizers)
        if self._is_stopping:
            self._exit()
        if not optimizers and (link := launcher_link()):
            link.counters.count_step()  # The launcher itself sees only an optimizer's steps.
        if not weights or optimizers != self._known:
            weights = self._weights_with(optimizers)
        if len(weights.optimizers) > 1:
            weights.gradients.note_accumulation(optimizers)

        # The first step with new weights only shows how their gradients come and go.
        is_ready = self._steps_with_weights > 1 or (self.step > 2 and self._adapter.ranks <= 2)
        actions = self._session.boundary(self.step) if is_ready else NOTHING
        if actions is not NOTHING or self._owed is not NOTHING or self.trace.is_recording:
            weights = self._keep(actions)

        if self._steps_with_weights <= _FIRST_STEPS_PROBED or self._session.may_snapshot_next:
            self._is_probing = True
            weights.gradients.probe()
        elif self._is_probing:
            self._is_probing = False
            weights.gradients.end_probes()

    def _keep(self, actions: Actions) -> Weights:
        """A stop comes one step after its save, so that this step is on record for the resume."""
        actions, self._owed = Actions(*map(max, actions, self._owed)), NOTHING
        if any(actions) and self._adapter.is_true_anywhere(not self._stack.has_all_tops):
            actions, self._owed = NOTHING, actions
        if any(actions):
            self._bring_the_weights_up_to_date("top")
        self._is_stopping = actions.stop
        if self._follows_save:
            self.trace.sync()
        is_taken = self._adapter.keep(self.step, lambda: self._state("top"), actions)
        if is_taken or actions.save:
            self._kept_step = self.step
        self._begin_step(follows_snapshot=is_taken, follows_save=actions.save)
        assert self._adapter.weights
        return self._adapter.weights

    def _bring_the_weights_up_to_date(self, moment: Moment) -> None:
        weights, stack = self._adapter.weights, self._stack
        assert weights
        if self._adapter.is_true_anywhere(
            not weights.are_current(stack.scopes(moment), stack.baseline)
        ):
            self._hold(Weights.find(stack.scopes(moment), stack.baseline))
            self._known = []
        else:
            weights.note_contents()

    def _weights_with(self, optimizers: list[Any]) -> Weights:
        weights = self._adapter.weights
        if not (weights and all(map(weights.has, optimizers))):
            self._take_up_weights(optimizers)
        self._known = optimizers
        assert self._adapter.weights
        return self._adapter.weights

    def at_other_top(self) -> None:
        """A notice cuts a validation short if that loses nothing. Otherwise the stop waits for
        the next safe point, for as long as the launcher's grace allows."""
        is_kept = self._is_stopping or self._kept_step == self.step
        has_notice = self._is_stopping or self._adapter.has_had_notice
        if is_kept and has_notice and not torch.is_grad_enabled():
            self._noticed_at = self._noticed_at or time.monotonic()
            if time.monotonic() > self._noticed_at + _VALIDATION_PATIENCE_S:
                self._exit()

    def at_the_end(self, broke: bool, has_stepped: bool) -> None:
        """A resume then skips the loop, unless only the loop could make what it has left."""
        if self._is_stopping:
            self._exit()
        self._stop_watching()
        if self._is_over or self.fast_forward:
            return
        # The script may have heard the notice in a way of its own, and cut its loop short.
        if self._adapter.is_true_anywhere(broke and self._adapter.has_had_notice):
            self._exit()
        if not self._were_built_before():
            return
        self._stack.baseline.drop_from(1)  # A resume makes no pass, and so builds none of that.
        self._bring_the_weights_up_to_date("after")
        state = self._state("after", quietly=True) | {"broke": broke, "limits": self._stack.limits}
        if self._adapter.is_true_anywhere(bool(state["uncaptured"])):
            return
        self.step += has_stepped
        self._require_the_same_end(has_ended=True)
        # The state at a loop's end cannot be trained on, should the loop be made longer.
        self._session.save_snapshot_before(self.step)
        self._adapter.keep(self.step, lambda: state, Actions(save=True))
        self._is_over = True
        if self._adapter.should_stop():
            self._exit()

    def on_backward(self, loss: Any) -> None:
        self._stop_watching()
        self.wants_backward = False
        self._watch.on_backward(loss)

    def _begin_step(self, *, follows_snapshot: bool, follows_save: bool) -> None:
        self._follows_save = follows_save
        self.wants_backward |= follows_snapshot or follows_save
        assert self._adapter.weights
        self._watch.begin(
            self.step + 1,
            self._adapter.weights,
            len(self._known),
            follows_snapshot=follows_snapshot,
            follows_save=follows_save,
        )

    def _take_up_weights(self, optimizers: list[Any]) -> None:
        stack, is_first = self._stack, self._site is None
        self._site = self._site or stack.levels[-1].loop.site
        weights = Weights.find(stack.scopes(), stack.baseline)
        if not all(map(weights.has, optimizers)):
            raise CheckpointError(
                "no variable leads to the optimizer; pass it to resil.resume.track()"
            )
        self._hold(weights)
        self._session.listen()  # It takes the place of the script's own handler.
        self._steps_with_weights = 1
        _, others, uncaptured = stack.capture("top")
        if self._adapter.rank == 0:
            write_description(self._adapter.folder, self._site, weights.sizes(), others)
            if is_first:
                say_what_is_saved(self._site, weights.sizes(), others)
        stack.state.say_what_is_unsaved(uncaptured)

    def _hold(self, weights: Weights) -> None:
        self._adapter.hold(weights)
        assert self._adapter.weights
        self._stack.held = self._adapter.weights.held

    def _state(self, moment: Moment, *, quietly: bool = False) -> Json:
        adapter, weights = self._adapter, self._adapter.weights
        assert weights
        state, _, uncaptured = self._stack.capture(moment)
        if not quietly:
            self._stack.state.say_what_is_unsaved(uncaptured)
        return state | {
            "weights": list(weights.objects),
            "optimizers": list(weights.optimizers),
            "per_rank": adapter.per_rank,
            "gradients": {name: [] for name in sorted(weights.gradients.carried)},
            "all_gradients": weights.gradients.state(is_at_the_end=moment == "after"),
            "trained": weights.trained(),
            "settings": settings_of(weights.optimizers),
            "schedules": schedules_in(self._stack.baseline),
            **self._inputs.record(),
            **self._inputs.record_of_code(),
            "ranks": adapter.ranks,
            "uncaptured": uncaptured,
        }

    def _were_built_before(self) -> bool:
        """Whether the weights are older than the outermost loop."""
        weights, baseline = self._adapter.weights, self._stack.baseline
        return weights is not None and all(
            map(baseline.predates_the_stack, weights.objects.values())
        )

    def _refuse_change(self, change: str) -> None:
        refuse_change(change, anyway=self._plan.anyway)

    def _exit(self) -> NoReturn:
        self._is_stopping = True
        raise SystemExit(ExitStatus.STOPPED.value)
