"""The script's own state under a Trainer: all that it can reach and the Trainer leaves out."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from resil.core.distributed import has_process_group
from resil.core.ipc.remarks import report_unprotected
from resil.core.storage.resumable import ResumePlan
from resil.core.system.gpu import raise_if_failed
from resil.core.text import counted
from resil.integrations.script_state import Parts
from resil.resume._report import WAYS_ON, MisfitError, describe, refuse
from resil.resume._script_state import Restoration, ScriptState, require_a_whole_state
from resil.resume._source.modules import source_digests
from resil.resume._trainers.optimizers import TrainerOptimizers
from resil.resume._trainers.replay import TrainerReplay
from resil.resume._trainers.weights import TrainerWeights, persistent_buffers
from resil.resume._values import memory
from resil.resume._values.baseline import other_roots, variables_in
from resil.resume._values.decoding import Terms
from resil.resume._values.reach import Existing
from resil.resume._values.records import Record
from resil.resume._values.scopes import scopes_around
from resil.resume._values.walk import Elsewhere

_VERSION = 1
_FAILED = "the script's own objects, which resil has failed to read"


class TrainerState:
    def __init__(self, plan: ResumePlan, parts: Parts) -> None:
        self._anyway, self._parts = plan.anyway, parts
        self._scopes = scopes_around(sys._getframe(), "during")
        self._state = ScriptState()
        self._optimizers = TrainerOptimizers(parts)
        self._state.roots = {**parts.roots, **self._optimizers.roots()}
        self._state.elsewhere = self._elsewhere
        self._keys = _names_in(parts.model)
        self.weights: TrainerWeights | None = None
        self._replay = TrainerReplay(parts, _rank()) if parts.is_whole else None
        self._excuse: str | None = None
        self._made_before: Existing | None = None
        self._restoration: Restoration | None = None
        self._moves_iterators = True
        self._has_failed = False
        self._state.baseline.pin()
        with self._guarded():
            self.weights = TrainerWeights(parts, anyway=plan.anyway) if parts.is_whole else None
            roots = {**self._state.roots, **other_roots(self._scopes)}
            self._state.baseline.add(0, variables_in(self._scopes), roots)
        self._optimizers.watch_loads()

    def close(self) -> None:
        self._optimizers.release_loads(are_needed=False)
        if self._replay:
            self._replay.close()

    def note_start(self) -> None:
        with self._guarded():
            roots = variables_in(self._scopes) | other_roots(self._scopes) | self._state.roots
            self._made_before = Existing(roots.values())

    def excuse(self, reason: str) -> None:
        self._excuse = reason

    def read(self) -> dict[str, Any]:
        saved = {"version": _VERSION, "unsaved": [_FAILED], "ranks": _ranks()}
        with self._guarded():
            saved |= {} if self._has_failed else self._take()
            if self._replay:
                self._replay.record_the_next_step()
        return saved

    def _take(self) -> dict[str, Any]:
        taken = self._state.take(self._scopes, with_checks=True)
        # Until the first step begins, there is nothing that a resume would not make again.
        made, before = taken.not_reconstructible.items(), self._made_before
        unsaved = [
            *taken.uncapturable,
            *(n for i, n in made if before is not None and i not in before),
        ]
        for key in sorted(self._keys ^ _names_in(self._parts.model))[:1]:
            unsaved.append(f"{key} (a part that the model has gained or lost in training)")
        unsaved += self._optimizers.unsaved()
        self._state.say_what_is_unsaved(unsaved)
        record, sources = taken.record.copied({}), source_digests()
        saved = {"unsaved": unsaved, "text": record.text, "blobs": record.blobs}
        return saved | {"sources": sources, "walks_optimizers": True}

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Training must not fail because its state cannot be read."""
        try:
            yield
        except Exception as error:
            raise_if_failed()
            self._has_failed = True
            problem = f"auto-resume cannot save the script's own objects: {describe(error)}"
            report_unprotected(f"{problem}. This run will not resume", error, is_lasting=True)

    def write(self, saved: dict[str, Any] | None, *, is_last: bool) -> None:
        baseline = self._state.baseline
        if baseline.pinned is None:
            return
        self._optimizers.release_loads(are_needed=not (saved and saved.get("walks_optimizers")))
        if saved:
            if saved["version"] > _VERSION:
                refuse("a newer resil has saved this run; upgrade to resume it")
            require_a_whole_state(saved["unsaved"], anyway=self._anyway)
        if saved and "text" in saved:
            try:
                self._restore(saved, is_last)
            except MisfitError as error:
                refuse(f"the saved state does not fit the script: {error}. {WAYS_ON}")
        if is_last:
            self._restoration = None
            baseline.unpin()

    def _restore(self, saved: dict[str, Any], is_last: bool) -> None:
        if not self._restoration:
            now = source_digests()
            is_same_code = all(now.get(name, was) == was for name, was in saved["sources"].items())
            # Lightning may have loaded its checkpoint onto a GPU.
            record = Record(saved["text"].cpu(), {k: v.cpu() for k, v in saved["blobs"].items()})
            is_new_rank = _ranks() > 1 and torch.distributed.get_rank() >= saved["ranks"]
            terms = Terms(saved["ranks"] == _ranks(), is_same_code, is_new_rank)
            if not terms.is_same_world:
                self.excuse(f"the run had {counted(saved['ranks'], 'rank')}")
            elif not is_same_code:
                self.excuse("the script has been edited")
            self._restoration = Restoration(self._state, record.read, terms)
        moves_iterators, self._moves_iterators = self._moves_iterators, False
        # Until the last time, a hook may yet make what is missing.
        self._restoration.apply(
            self._scopes, moves_iterators=moves_iterators, is_lenient=not is_last
        )
        if is_last:
            passed = self._restoration.check(self._scopes, anyway=self._anyway)
            if self._replay:
                self._replay.expect(passed, excuse=self._excuse, anyway=self._anyway)

    def _elsewhere(self) -> Elsewhere:
        model = self._parts.model
        # A checkpoint has the first rank's buffers, which DDP normally hands to the others.
        has_own_buffers = _rank() and not getattr(self._parts.wrapper, "broadcast_buffers", True)
        buffers = () if has_own_buffers else persistent_buffers(model).values()
        weights = [*model.parameters(), *buffers]
        elsewhere = Elsewhere(
            weights=set(map(id, weights)),
            addresses=set(map(memory.address_of, weights)) - {0},
            has_a_trainer=True,
        )
        self._optimizers.mark_what_is_loaded(elsewhere)
        return elsewhere


def _names_in(model: torch.nn.Module) -> set[str]:
    return {name for name, _ in model.named_parameters()}


def _rank() -> int:
    return torch.distributed.get_rank() if has_process_group() else 0


def _ranks() -> int:
    return torch.distributed.get_world_size() if has_process_group() else 1
