"""One run's protection. Plain loops, the Checkpointer and the frameworks are adapters to this."""

from __future__ import annotations

import logging
import math
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple

import torch.distributed as dist

from resil.checkpoint.internal import (
    CheckpointError,
    DamageError,
    Engine,
    Found,
    Peers,
    Source,
    State,
    act_on_new_flaws,
)
from resil.core._errors import exit_details
from resil.core.distributed import has_process_group
from resil.core.hooks.finite import finite_watch
from resil.core.hooks.joins import open_joins, say_what_a_join_means, watch_joins
from resil.core.ipc.link import launcher_link, record_event, start_up_phase, wait_for_turn
from resil.core.ipc.remarks import log_once, report_unprotected
from resil.core.storage.resumable import ResumePlan
from resil.core.storage.stores import Location, Url
from resil.core.system.gpu import wait_for_the_step
from resil.core.text import short_path
from resil.signals import DistributedSignalHandler
from resil.signals.internal import Signals
from resil.timers import section
from resil.training._pacer import Pacer
from resil.training._policy import Actions, Fresh, Refuse, choose_source, on_save_error
from resil.training._protection import Protection, chosen_snapshot_steps
from resil.training._skipped_steps import BufferGuard

_log = logging.getLogger("resil.checkpoint")

NOTHING = Actions()
_FIRST_UPLOAD_S = 60.0  # This shows early whether a save to a store fits into a notice.
# Until then a run has little to lose, and whoever started it is probably still watching.
_FIRST_STEPS, _FIRST_STEPS_S = 10, 600.0

watch_joins()


class NoUsableStateError(CheckpointError):
    """The run has had a state, and none of it can be used. Starting again would hide that."""


class Restored(NamedTuple):
    step: int = 0
    source: Source | None = None  # It is None for a run that begins.
    lacks_its_save: bool = False  # A rank had begun to save this step, but not all had.


class Session:
    """All ranks make the same calls. See docs/design/session.md.

    Until `bind` it holds no state, and only keeps the time for a framework's own saves.
    """

    def __init__(
        self,
        folder: Location,
        protection: Protection,
        *,
        way_to_start: str,
        native_save: Callable[[], None] | None = None,
    ) -> None:
        """`native_save` writes the framework's own checkpoint, which then serves for a save."""
        self.folder, self._protection, self._way_to_start = folder, protection, way_to_start
        self._native_save = native_save
        self._opened_at = time.monotonic()
        self.engine: Engine | None = None
        self.handler: DistributedSignalHandler | None = None
        first_save_s = _FIRST_UPLOAD_S if isinstance(folder, Url) else math.inf
        self.pacer = Pacer(protection.overhead, protection.save_every_s, first_save_s)
        self._chosen_steps = chosen_snapshot_steps()
        self._counters = link.counters if (link := launcher_link()) else None
        self._watch, self._buffers = finite_watch(), BufferGuard()
        self._has_trained = self._owes_a_snapshot = False
        self._went_back_to: int | None = None
        self.is_primary_storage = True  # It is not if a framework has lasting checkpoints too.
        self.owns_folder = False  # This is set as it closes.
        self._undo = ExitStack()
        if protection.nonfinite:
            self._undo.callback(self._watch.act_by(protection.nonfinite))

    @property
    def rank(self) -> int:
        return dist.get_rank() if has_process_group() else 0

    @property
    def takes_snapshots(self) -> bool:
        return bool(self.engine and self.engine.takes_snapshots)

    @cached_property
    def peers(self) -> Peers:
        peers = Peers(self._protection.timeout_s)
        self._undo.callback(peers.close)
        return peers

    def bind(self, state: State) -> None:
        """Name what is to be kept. The first call opens the folder."""
        if self.engine:
            self._settle_last_save(was_asked_for=False)
            self.engine.bind(state)
        else:
            wait_for_turn("restores its state")
            keep, wants = self._protection.keep, bool(self._protection.overhead)
            with start_up_phase("restore"):
                self.engine = Engine(
                    self.folder, state, self.peers, keep=keep, wants_snapshots=wants
                )
            self._undo.callback(self.engine.close)
            self._watch.skip(self.engine.directives.skips)
        self.pacer.start_again(self.engine.directives)

    def listen(self, sig: Signals = signal.SIGTERM) -> None:
        """From now on, a notice to any rank makes `boundary` say stop on all of them."""
        if not self.handler:
            self.handler = self._undo.enter_context(DistributedSignalHandler(sig))

    def resume(
        self,
        native: Sequence[Source] = (),
        *,
        before_step: int | None = None,
        prefer_step: int | None = None,
        is_final: bool = True,
    ) -> Restored:
        """Choose the state to go on from, and load it unless it is one of the `native` ones.

        States on disk from `before_step` on do not count. An adapter that finds its objects in
        stages calls this for each stage, and only the last `is_final`.
        """
        began, engine = time.monotonic(), self.engine
        if engine:
            self._settle_last_save(was_asked_for=not self._protection.save_every_s)
        with section("restore", self._protection.timeout_s), start_up_phase("restore"):
            found = engine.find(prefer_step) if engine else Found([], -1, [])
            limit = math.inf if before_step is None else before_step
            ours = [one for one in found.sources if one.kind == "memory" or one.step < limit]
            saved_step = found.saved_step if before_step is None else -1
            source = self._load_the_best([*ours, *native], saved_step, is_final)
            if engine and not (source and source.kind == "memory"):
                if not source:
                    engine.require_savable()  # The script should hear of this now.
                engine.go_on_from_disk(source.step if source else -1)
        self._went_back_to = None
        self._arrive(source, began if is_final else None)
        if not source:
            return Restored()
        is_on_disk = any(one.kind == "disk" and one.step == source.step for one in found.sources)
        is_cut_off = source.kind == "memory" and source.step in found.begun_saves
        return Restored(source.step, source, lacks_its_save=is_cut_off and not is_on_disk)

    def step_to_go_back_to(self) -> int | None:
        """An earlier attempt may have begun by going back, and failed before its first step."""
        assert self.engine
        ledger = self.engine.memory.ledger
        ours = None if ledger.chosen_in_attempt == ledger.attempt else ledger.chosen_step
        steps: list[int] = self.peers.agree(lambda: ours, lambda all_: [*set(all_) - {None}])
        return max(steps, default=None)

    def go_back_to(self, step: int) -> Restored:
        """Load that checkpoint, even if it is not finite.

        Later states stay until training goes on, as the script may only want to evaluate it.
        """
        assert self.engine
        began = time.monotonic()
        self.engine.wait()
        with self.engine.memory.recording() as ledger:
            if not (ledger.owns_folder or self.engine.memory.steps):
                ledger.chosen_step, ledger.chosen_in_attempt = step, ledger.attempt
        with section("restore", self._protection.timeout_s), start_up_phase("restore"):
            sources = self.engine.checkpoints()
            if not (chosen := [source for source in sources if source.step == step]):
                steps = ", ".join(str(source.step) for source in sources[-10:])
                choice = f"choose from {steps}" if steps else "it has no checkpoint at all"
                raise CheckpointError(f"{short_path(self.folder)} has no step {step}; {choice}")
            self.engine.load(chosen[-1], is_final=True, must_be_finite=False)
        self._went_back_to = step
        self._arrive(chosen[-1]._replace(is_suspect=False), began)
        return Restored(step, chosen[-1])

    def announce(self, restored: Restored, remark: str = "") -> None:
        if restored.source and self.rank == 0:
            text = (
                f"resuming after step {restored.step}, from {restored.source.description}{remark}"
            )
            if ResumePlan.of_this_worker():  # The launcher says it, as it does for a plain loop.
                log_once(text)
            else:
                _log.warning("%s", text)

    def boundary(
        self,
        step: int,
        *,
        can_snapshot: bool = True,
        may_stop: bool = True,
        is_wanted: bool = False,
    ) -> Actions:
        """The loop is between two steps. Return what is due, to be passed to `keep`.

        This runs at every step, and mostly only counts. If a snapshot `is_wanted`, it is due
        whatever the pace.
        """
        if open_joins:
            say_what_a_join_means()
            return NOTHING
        pacer = self.pacer
        pacer.steps += 1
        if self._counters:
            self._counters.record_snapshot_step(step)
        self._reach(step)
        if may_stop and self.handler and self.handler.should_stop():
            return Actions(can_snapshot, save=bool(self._protection.save_every_s), stop=True)
        is_chosen = is_wanted or step in self._chosen_steps
        if pacer.steps < pacer.next_plan and not (is_chosen or self._owes_a_snapshot):
            return NOTHING
        return self._plan(is_chosen, can_snapshot)

    @property
    def may_snapshot_next(self) -> bool:
        """Whether the next boundary may bring a snapshot, for an adapter that must prepare."""
        is_near = self.pacer.steps + 1 >= self.pacer.next_plan
        return is_near or self._owes_a_snapshot or bool(self._chosen_steps)

    def keep(self, step: int, actions: Actions) -> bool:
        """Take the snapshot and make the save that are due. Return whether a snapshot was taken."""
        began = time.monotonic()
        is_taken = bool(actions.snapshot and self.engine and self.engine.snapshot(step))
        if actions.snapshot:
            self.pacer.record_snapshot(began)
        if actions.save:
            self.save(step, was_asked_for=actions.stop)
        return is_taken

    def save(self, step: int, *, was_asked_for: bool) -> None:
        """resil's own save is written in the background, and a later call hears of a failure."""
        with section("save", self._protection.timeout_s):
            wait_for_the_step()
        began = time.monotonic()
        self.pacer.record_save()
        try:
            if self._native_save:
                self._native_save()
            elif self.engine:
                # The failure of a save on the timer must not keep a stop's save from trying.
                is_timed = bool(self._protection.save_every_s)
                self._settle_last_save(was_asked_for=was_asked_for and not is_timed)
                self._reach(step)
                # A script may call its own save at another moment on each rank.
                self.engine.save(step, began, ranks_are_together=is_timed)
        except CheckpointError as error:
            if on_save_error(error, was_asked_for=was_asked_for) == "raise":
                raise
            self.pacer.retry_save_soon()
            if self.rank == 0:
                report_unprotected(f"{error}; training goes on", error)

    def save_snapshot_before(self, step: int) -> None:
        assert self.engine
        self._settle_last_save(was_asked_for=False)
        self.engine.save_snapshot_before(step)

    def wait(self) -> None:
        """Wait until the last save is stored. Raises CheckpointError if it failed."""
        if self.engine:
            self.engine.wait()

    def take_ownership(self) -> None:
        """The checkpoints in the folder are this run's, though it has restored none of them."""
        assert self.engine
        with self.engine.memory.recording() as ledger:
            ledger.owns_folder = True

    def native_saved(self, step: int) -> None:
        """The framework has written a checkpoint that a resume will find."""
        if self.engine:
            with self.engine.memory.recording() as ledger:
                ledger.saved_step, ledger.save_at_end = step, False

    def finish(self, *, save_last_snapshot: bool) -> None:
        """Say whether the launcher is to write the newest snapshot even if the job exits 0."""
        if self.engine:
            with self.engine.memory.recording() as ledger:
                ledger.save_at_end = save_last_snapshot

    def close(self, error: BaseException | None = None) -> None:
        """Wait for the last save. Its failure does not hide an `error` that ends the script."""
        details = exit_details(error)
        if self.engine and not self.engine.can_wait_after(error):
            if self.handler:
                self.handler.__exit__(*details)
            return  # The writer thread still needs the memory and the lock.
        failure = None
        try:
            self.wait()  # After a Ctrl-C here, too, the writer needs those.
        except CheckpointError as failed:
            failure = failed
        self.owns_folder = bool(self.engine and self.engine.memory.ledger.owns_folder)
        self.engine = None
        self._undo.__exit__(*details)
        if not failure or on_save_error(failure, was_asked_for=self.is_primary_storage) == "retry":
            return  # The writer has reported it.
        if error is None or isinstance(error, SystemExit):
            raise failure
        _log.warning("%s", failure)

    def _settle_last_save(self, *, was_asked_for: bool) -> None:
        """Wait for the save that is being written, unless an outage holds it up."""
        assert self.engine
        try:
            with section("save", self._protection.timeout_s):
                self.engine.saver.make_way()
        except CheckpointError as error:  # The writer has reported it already.
            if on_save_error(error, was_asked_for=was_asked_for) == "raise":
                raise

    def _plan(self, is_chosen: bool, can_snapshot: bool) -> Actions:
        engine, actions = self.engine, NOTHING
        if self.pacer.steps >= self.pacer.next_plan:
            is_wanted = self.takes_snapshots and not self._owes_a_snapshot
            cost_s = engine.snapshot_cost_s if engine and is_wanted else None
            has_failed = bool(engine and engine.saver.has_failed)
            actions = self.pacer.plan(self.peers, cost_s, has_failed_save=has_failed)
        is_due = actions.snapshot or is_chosen or self._owes_a_snapshot
        self._owes_a_snapshot = is_due and not can_snapshot
        if is_due and can_snapshot and not actions.snapshot:
            self.pacer.next_plan = self.pacer.steps + 1  # The plan did not count on this one.
        return actions._replace(snapshot=is_due and can_snapshot)

    def _reach(self, step: int) -> None:
        """The script has come to the end of a step."""
        self._watch.mark(step)
        if engine := self.engine:
            for checker in engine.state.loader_checkers:
                checker.check_end_of_step()
        act_on_new_flaws(may_refuse=step <= _FIRST_STEPS and self._may_refuse_early())
        if not engine:
            return
        if not self._has_trained:
            self._go_on(engine)
        if engine.directives.skips:
            self._buffers.after_step(step, engine.state)

    def _may_refuse_early(self) -> bool:
        """Under --auto-resume a script knows nothing of resil, and must run as it does without."""
        is_early = time.monotonic() - self._opened_at < _FIRST_STEPS_S
        return is_early and not ResumePlan.of_this_worker()

    def _go_on(self, engine: Engine) -> None:
        """This is the first step since the restore."""
        self._has_trained = True
        if (step := self._went_back_to) is not None:
            self._went_back_to = None
            engine.go_on_from_disk(step)
            engine.set_aside_after(step)
        with engine.memory.recording() as ledger:
            ledger.chosen_step = None
            ledger.save_at_end &= self._watch.has_found

    def _load_the_best(
        self, sources: list[Source], saved_step: int, is_final: bool
    ) -> Source | None:
        """Most damage shows only while a checkpoint is read, and the choice is then made again."""
        engine, folder = self.engine, short_path(self.folder)
        distrust = bool(engine and engine.directives.distrust)
        is_half_loaded = False
        while True:
            choice = choose_source(sources, folder, saved_step=saved_step, distrust=distrust)
            if isinstance(choice, Refuse):
                raise NoUsableStateError(
                    f"{choice.reason}; put a good copy back, or to start from zero, "
                    f"{self._way_to_start}"
                )
            source = None if isinstance(choice, Fresh) else choice.source
            if source and source.kind == "native" and is_half_loaded:
                flaw = "a damaged checkpoint has been loaded over it"
                sources[sources.index(source)] = source._replace(flaw=flaw)
                continue
            try:
                if engine and source and source.kind != "native":
                    engine.load(source, is_final=is_final)
            except DamageError as error:
                assert source
                sources[sources.index(source)] = source._replace(flaw=str(error))
                # A store's files are checked one by one, as they are loaded.
                is_half_loaded = isinstance(self.folder, Url)
                continue
            self._name_what_is_passed_over(sources, source)
            return source

    def _name_what_is_passed_over(self, sources: list[Source], chosen: Source | None) -> None:
        if self.rank:
            return
        for source in reversed(sources):
            is_as_new = source is not chosen and source.step >= (chosen.step if chosen else 0)
            if is_as_new and source.flaw:
                _log.warning("passing over step %d: %s", source.step, source.flaw)
            elif is_as_new and source.is_suspect and source.step != (chosen and chosen.step):
                reason = "which may hold the cause of the exception"
                _log.warning("passing over step %d, %s", source.step, reason)

    def _arrive(self, source: Source | None, began: float | None) -> None:
        """Record a restore. One that `began` is complete, and gets an event."""
        step, kind = (source.step, source.kind) if source else (0, "nothing")
        self._has_trained = self._watch.has_found = self._owes_a_snapshot = False
        self._watch.mark(step)
        if engine := self.engine:
            with engine.memory.recording() as ledger:
                # If the script finds no step left to make, it never comes to the save it missed.
                ledger.owns_folder, ledger.save_at_end = True, kind == "memory"
                ledger.chosen_step = None if self._went_back_to is None else ledger.chosen_step
            self._buffers.after_step(step, engine.state)
            self.pacer.start_again(engine.directives)
        # The launcher distrusts the snapshots if one exception comes twice after the same step.
        if self._counters and source and (kind == "memory" or source.is_suspect):
            self._counters.record_snapshot_step(step)
        if began is not None and self.rank == 0:
            place = "disk" if kind == "native" else kind
            record_event("restore", step=step, source=place, seconds=time.monotonic() - began)
