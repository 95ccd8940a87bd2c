"""A stack of loops that trains: what happens at each of its safe points, and when it is resumed."""

from __future__ import annotations

import time
import weakref
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import torch

from resil.checkpoint.internal import CheckpointError, Generators
from resil.core import ExitStatus
from resil.core.hooks.steps import before_each_step
from resil.core.ipc.link import launcher_link
from resil.core.ipc.remarks import log_once, report_unprotected
from resil.core.storage import resumable
from resil.core.storage.stores import Location, Url, write_whole
from resil.core.storage.stores.fence import write_in_passing
from resil.core.text import counted, format_size, short_path
from resil.resume._inputs import Inputs
from resil.resume._report import OVERRIDE, WAYS_ON, refuse, refuse_change
from resil.resume._source.liveness import Moment
from resil.resume._source.loops import RUNNING, Loop, Site, SkipLoop
from resil.resume._training.adapter import LoopAdapter
from resil.resume._training.fast_forward import FastForward
from resil.resume._training.loop_frames import Json, LoopFrame
from resil.resume._training.loop_stack import LoopStack, training_sites
from resil.resume._training.model_use import ModelUse
from resil.resume._training.settings import apply_edits, find_edits, settings_of
from resil.resume._training.weights import Weights
from resil.resume._values.feeds import TrackedLoader
from resil.training.internal import NOTHING, Actions, Restored

_VALIDATION_PATIENCE_S = 1.0  # After a notice, a validation may be cut short after so long.
_MOST_NAMED = 5
_FIRST_STEPS_PROBED = 32  # These show how the gradients come and go, over a whole accumulation.
_WAYS_TO_SAVE = (
    "Make it before the loop, or give what holds it state_dict and load_state_dict and pass that "
    "to resil.resume.track(). If it does not matter, pass it to resil.resume.ignore()"
)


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
        self._resuming = ""  # This line waits for the verdict on the replayed step.
        self._steps_with_weights = 0
        self._kept_step = -1  # The newest snapshot or save is of this step.
        self._known: list[Any] = []  # These optimizers made the last step, and are in the state.
        self._earlier = weakref.WeakValueDictionary[int, Any]()
        self._warned_of: set[str] = set()
        self._step_hook = ExitStack()
        self.wants_backward = False  # A step is being recorded, or a model's use is watched for.
        self._model_use: ModelUse | None = None
        self._noticed_at: float | None = None
        self._must_end_at: int | None = None  # A later loop has gone on from this step's weights.
        self._is_stopping = self._is_over = self._follows_save = self._is_probing = False

    def close(self, error: BaseException | None) -> None:
        TrackedLoader.latest_batches = None
        self._step_hook.close()
        self._stop_watching()
        if self._resuming and not error:
            self._say_resuming("not verified, as no step was left to replay")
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
        self.step, self.fast_forward = restored.step, FastForward(saved, self._stack, self._adapter)
        self._resuming = f"resuming after step {self.step}, from {restored.source.description}"
        if saved["ranks"] != self._adapter.ranks and not self._plan.is_elastic:
            self._refuse_change(
                f"the run had {saved['ranks']} ranks, and has {self._adapter.ranks} now"
            )
        if (lacking := _listed(saved["uncaptured"])) and not self._plan.anyway:
            refuse(f"the state lacks {lacking}. Add --fresh to start anew; {OVERRIDE}")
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
            place = _place_of(self._stack.levels[0].loop.site)
            refuse(
                f"the loop at {place} had ended after step {end} and does not now, but a later "
                f"loop has gone on from there. {WAYS_ON}"
            )

    def enter(self, loop: Loop) -> None:
        if loop.site in training_sites:
            self._stop_watching()
        is_on_the_way = bool(self.fast_forward and self.fast_forward.leads_into(loop))
        level = self._stack.enter(loop, is_known=is_on_the_way)
        if self.fast_forward and is_on_the_way:
            self.fast_forward.entered(level)

    def go_back(self, level: LoopFrame) -> bool:
        """Call this at each top during a fast-forward. It returns whether the loop goes on."""
        assert self.fast_forward
        if not self.fast_forward.at_top(level):
            return True
        saved = self.fast_forward.saved
        self.fast_forward = None
        self._site = level.loop.site
        assert self._adapter.weights
        if saved["were_built_before"] or any(level["builds_a_model"] for level in saved["levels"]):
            edits = find_edits(self._adapter.weights.optimizers, saved["settings"])
            for edit in edits:
                self._refuse_change(edit.describe())
            apply_edits(edits, self._stack.baseline, self._stack.scopes())
        if saved["place"] is None:
            self._is_over = True
            self._say_resuming("that loop had ended")
            if saved["broke"]:
                raise SkipLoop
            return False
        self._steps_with_weights, self._kept_step = 1, self.step
        self._session.listen()
        self.trace.expect(self.step + 1, anyway=self._plan.anyway)
        if saved["ranks"] != self._adapter.ranks:
            self.trace.excuse(f"the run had {saved['ranks']} ranks")
        self._begin_step(follows_snapshot=True, follows_save=True)
        return True

    def record_top(self) -> None:
        """Call this at the top of a loop that has a training loop inside."""
        self._stop_watching()
        self._stack.record_top()
        level, weights = self._stack.levels[-1], self._adapter.weights
        if weights and self._were_built_before():
            self._model_use = ModelUse(weights.module_ids, lambda: self._keep_weights(level))
            self.wants_backward = True

    def _keep_weights(self, level: LoopFrame) -> None:
        assert self._adapter.weights
        level.weights_at_top = self._adapter.weights.copy()
        if level.weights_at_top is None:
            log_once(
                f"the loop at {_place_of(level.loop.site)} uses the model before it trains it, and "
                "that is too large to keep twice. After a resume, that code sees later weights once"
            )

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
        if self._is_stopping:
            self._exit()
        if not optimizers and (link := launcher_link()):
            link.counters.count_step()  # The launcher itself sees only an optimizer's steps.
        weights = self._adapter.weights
        if not weights or optimizers != self._known:
            weights = self._weights_with(optimizers)
        if len(weights.optimizers) > 1:
            weights.note_accumulation(optimizers)

        # The first step with new weights only shows how their gradients come and go.
        is_ready = self._steps_with_weights > 1 or (self.step > 2 and self._adapter.ranks <= 2)
        actions = self._session.boundary(self.step) if is_ready else NOTHING
        if actions is not NOTHING or self.trace.is_recording:
            self._keep(actions)

        if self._steps_with_weights <= _FIRST_STEPS_PROBED or self._session.may_snapshot_next:
            self._is_probing = True
            weights.probe_gradients()
        elif self._is_probing:
            self._is_probing = False
            weights.end_probes()

    def _keep(self, actions: Actions) -> None:
        """A stop comes one step after its save, so that this step is on record for the resume."""
        self._is_stopping = actions.stop
        if self._follows_save:
            self.trace.sync()
        is_taken = self._adapter.keep(self.step, lambda: self._state("top"), actions)
        if is_taken or actions.save:
            self._kept_step = self.step
        self._begin_step(follows_snapshot=is_taken, follows_save=actions.save)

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
        state = self._state("after", quietly=True) | {"broke": broke}
        state |= {"limits": self._stack.limits, **self._inputs.record_of_code()}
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
        trace, self.wants_backward = self.trace, False
        if trace.lacks("loss") and self._stack.levels:
            batches = enumerate(TrackedLoader.latest_batches or ())
            inputs = {"the batch" + " of another loader" * i: batch for i, batch in batches}
            for scope in self._stack.scopes()[::-1]:
                found = scope.variables().items()
                fresh = ((n, v) for n, v in found if type(v) is torch.Tensor and n != "_")
                inputs |= {scope.path_of(n): v for n, v in fresh if self._is_input(v)}
            TrackedLoader.latest_batches = None
            trace.note_backward(inputs, loss)
            self._announce()

    def _before_step(self, optimizer: Any) -> None:
        if self.trace.lacks("rates") and RUNNING.is_here():
            self.trace.note_rates(optimizer)
            self._announce()

    def _is_input(self, tensor: torch.Tensor) -> bool:
        return id(tensor) not in self._stack.baseline.by_id and id(tensor) not in self._earlier

    def _begin_step(self, *, follows_snapshot: bool, follows_save: bool) -> None:
        """A dead tensor is left over from the last step, and is not there after a resume."""
        self.trace.begin(
            self.step + 1, follows_snapshot=follows_snapshot, follows_save=follows_save
        )
        TrackedLoader.latest_batches, self._follows_save = None, follows_save
        self._step_hook.close()
        if follows_snapshot or follows_save:
            self.wants_backward = True
            self._step_hook.callback(before_each_step(self._before_step))
            TrackedLoader.latest_batches = []
            self._earlier = weakref.WeakValueDictionary[int, Any]()
            for scope in self._stack.scopes():
                live = scope.live_variables()
                dead = (value for name, value in scope.variables().items() if name not in live)
                self._earlier.update((id(v), v) for v in dead if type(v) is torch.Tensor)
        self._announce()

    def _announce(self) -> None:
        if self._resuming and self.trace.verdict:
            self._say_resuming(self.trace.verdict)

    def _say_resuming(self, verdict: str) -> None:
        if self._adapter.rank == 0 or self.trace.has_differed:
            log_once(f"{self._resuming}; {verdict}")
        self._resuming = ""

    def _take_up_weights(self, optimizers: list[Any]) -> None:
        stack, adapter, is_first = self._stack, self._adapter, self._site is None
        self._site = self._site or stack.levels[-1].loop.site
        weights = Weights.find(stack.scopes(), stack.baseline)
        if not all(map(weights.has, optimizers)):
            raise CheckpointError(
                "no variable leads to the optimizer; pass it to resil.resume.track()"
            )
        adapter.hold(weights)
        self._session.listen()  # It takes the place of the script's own handler.
        stack.changes.leave_out(weights.contents())
        self._steps_with_weights = 1
        state = self._state("top", quietly=is_first)
        if adapter.rank == 0:
            self._describe(state, weights, is_first)
        self._warn_of(state["uncaptured"])

    def _describe(self, state: Json, weights: Weights, is_first: bool) -> None:
        assert self._site
        changes, sizes = state["changes"], weights.sizes()
        objects = (
            path
            for path, change in changes["objects"].items()
            if change.get("contents", 1) is not None
        )
        others = [*objects, *changes["variables"]]
        place = _place_of(self._site)
        text = resumable.record_text({"loop": place, "weights": sizes, "values": others})
        if isinstance(file := self._adapter.folder / resumable.OBJECTS, Url):
            write_in_passing(file, text)
        else:
            with suppress(OSError):
                write_whole(file, text)
        if is_first:
            named = [
                f"{name} ({format_size(size)})" if size > 0 else name
                for name, size in sizes.items()
            ]
            rest = counted(len(others), "other value") if others else ""
            saved = " and ".join(filter(None, [_listed(named), rest]))
            log_once(f"auto-resume found the loop at {place}, and saves {saved}")

    def _state(self, moment: Moment, *, quietly: bool = False) -> Json:
        adapter = self._adapter
        assert adapter.weights
        state, uncaptured = self._stack.capture(moment)
        if not quietly:
            self._warn_of(uncaptured)
        return state | {
            "weights": list(adapter.weights.objects),
            "per_rank": adapter.per_rank,
            "were_built_before": self._were_built_before(),
            "gradients": adapter.weights.gradients() if moment == "top" else {},
            "trained": adapter.weights.trained(),
            "settings": settings_of(adapter.weights.optimizers),
            **self._inputs.record(),
            "ranks": adapter.ranks,
            "uncaptured": uncaptured,
        }

    def _were_built_before(self) -> bool:
        """Whether the weights are older than the outermost loop."""
        weights, baseline = self._adapter.weights, self._stack.baseline
        return weights is not None and all(
            map(baseline.predates_the_stack, weights.objects.values())
        )

    def _warn_of(self, uncaptured: list[str]) -> None:
        for name in set(uncaptured) - self._warned_of:
            self._warned_of.add(name)
            if len(self._warned_of) <= _MOST_NAMED:
                problem = f"auto-resume cannot save {name}, so this run will not resume"
                report_unprotected(f"{problem}. {_WAYS_TO_SAVE}", is_lasting=True)

    def _refuse_change(self, change: str) -> None:
        refuse_change(change, anyway=self._plan.anyway)

    def _exit(self) -> NoReturn:
        self._is_stopping = True
        raise SystemExit(ExitStatus.STOPPED.value)


def _place_of(site: Site) -> str:
    return f"{short_path(site.file)}:{site.line}"


def _listed(names: list[str]) -> str:
    more = f", {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
