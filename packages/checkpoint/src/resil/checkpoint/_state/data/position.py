"""Resume a loader in `iter(loader)`, so that the script's loop needs no change.

A cursor knows how to get back into one pass. This module knows which pass the loop means.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import islice
from typing import Any

import torch.distributed as dist

from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._state.data import wrappers
from resil.checkpoint._state.data.cursor import Cursor
from resil.checkpoint._state.data.iterators import override
from resil.checkpoint._state.data.reachable import Generators
from resil.checkpoint._state.data.resharder import EpochResharder
from resil.checkpoint._state.data.sampler_state import digest_of
from resil.checkpoint._state.data.stateful import StatefulCursor, parts_of
from resil.checkpoint._state.flaws import Flaws
from resil.core.distributed import has_process_group
from resil.core.ipc.remarks import log_once
from resil.core.storage.resumable import ResumePlan

_ATTRIBUTE = "_resil_position"
_CANNOT_BE_DIVIDED = (
    "cannot divide the rest of its epoch among another number of ranks, and would start it again. "
    "Give it a DistributedSampler, or end this epoch on the ranks that it had"
)


class Position:
    """A loader's position in its data. A loader has only one, so get it with `Position.of`."""

    def __init__(self, loader: Any) -> None:
        # With a reference cycle, the loader's processes would be stopped late, at 5 s for each.
        self._loader_ref = weakref.ref(loader)
        self._plain_iter = type(loader).__iter__
        base = wrappers.base_of(loader)
        self.flaws = Flaws(f"the loader of {type(base.dataset).__name__}")
        self.flaws.is_in_mid_pass = partial(_is_in_mid_pass, weakref.ref(self))
        if base.num_workers and not getattr(base, "in_order", True):
            base.in_order = True  # This is one of the orders that the script allows.
            log_once(f"{self.flaws.name} gives its batches in order, so that it can be resumed")
        self._is_torchdata = wrappers.is_torchdata(loader)
        keeps_state = self._is_torchdata and not wrappers.lacks_a_whole_state(loader.dataset)
        self._cursor = (StatefulCursor if keeps_state else Cursor)(
            loader, self._plain_iter, self.flaws
        )
        self._seeds = digest_of(self._cursor.own_generator_states())
        self._counts_its_epochs = wrappers.kind_of(loader) is not None
        self._division = EpochResharder(loader)
        self._pending: dict[str, Any] | None = None  # A restored state waits here for `iter`.
        self._epoch_offset = 0
        self.passes = 0
        self.loop_resumes_its_epoch = False  # If so, a restored pass may rightly be empty.
        self.awaits_its_loop = False  # If so, a restored pass is kept for a later `iter`.
        self.can_change_ranks: bool | None = None  # A Trainer may divide the samples by itself.
        self.before_pass: Callable[[], None] = lambda: None  # It may call `load_state_dict`.

    @classmethod
    def of(cls, loader: Any) -> Position:
        if _ATTRIBUTE not in vars(loader):
            vars(loader)[_ATTRIBUTE] = cls(loader)
            override(loader, "__iter__", vars(loader)[_ATTRIBUTE].iterate)
        position: Position = vars(loader)[_ATTRIBUTE]
        return position

    @property
    def _loader(self) -> Any:
        return self._loader_ref()

    @property
    def pass_is_over(self) -> bool:
        return bool(self._pending["is_over"]) if self._pending else self._cursor.is_over

    @property
    def is_in_a_pass(self) -> bool:
        return bool(self._pending or self._cursor.is_in_a_pass or self._is_torchdata)

    @property
    def is_restored(self) -> bool:
        """Whether a restored pass is still waiting for the loop."""
        return bool(self._pending)

    @property
    def is_left(self) -> bool:
        """Whether the script has let go of the latest pass's iterator."""
        return not self._pending and self._cursor.is_left

    @property
    def open_passes(self) -> int:
        """Count the unfinished iterators that the script holds."""
        return self._cursor.open_passes

    @property
    def has_nested_pass(self) -> bool:
        """Whether a new pass would run inside one that the script goes on with afterwards."""
        return self._cursor.is_in_a_pass

    @property
    def has_unfinished_pass(self) -> bool:
        """Whether a new pass would take the place of one that has batches left."""
        return bool(self.batches_done) and not (self._cursor.is_in_a_pass or self.is_at_the_end)

    @property
    def batches_done(self) -> int:
        return self._cursor.batches_done

    @property
    def is_at_the_end(self) -> bool:
        """The loop need not have asked for a batch beyond the last."""
        with suppress(TypeError, NotImplementedError):  # A stream may have no length.
            return self.pass_is_over or self.batches_done >= len(self._loader)
        return self.pass_is_over

    @property
    def is_in_mid_pass(self) -> bool:
        return self._loader is not None and self.batches_done > 0 and not self.is_at_the_end

    def expect_unused_batch(self) -> bool:
        """Return whether `state_dict` can leave out a batch that was taken ahead of its turn."""
        return self._cursor.expect_unused_batch()

    def keeping_to_this_pass(self) -> AbstractContextManager[None]:
        """A pass that begins in this block, as a validation's, does not move the position."""
        cursor = self._cursor
        return cursor.keeping_to_this_pass() if isinstance(cursor, Cursor) else nullcontext()

    def set_epoch(self, epoch: int) -> None:
        for part in self._parts():
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def state_dict(self, *, end_the_pass: bool = False, unused: int = 0) -> dict[str, Any]:
        self.flaws.repeat_refusal()
        if self._pending:
            return {**self._pending, "is_over": end_the_pass or self._pending["is_over"]}
        state = {"is_over": False, **self._cursor.state(is_ending=end_the_pass, unused=unused)}
        is_in_mid_pass = not state["is_over"] and (bool(unused) or not self.is_at_the_end)
        order = self._division.order(_ranks())
        if is_in_mid_pass and self._cursor.batches_done:
            self._tell_an_elastic_job(has_an_order=bool(order))
        return {
            **state,
            "flaws": self.flaws.to_save(is_in_mid_pass=is_in_mid_pass),
            "passes": self.passes,
            "epoch": self._epoch(),
            "ranks": _ranks(),
            "done": self._cursor.batches_done - unused,
            "order": order,
            "is_a_rest": bool(self._division.rest),
            "is_at_the_end": not is_in_mid_pass,
            "seeds": self._seeds,
        }

    def load_state_dict(self, state: dict[str, Any], *, same_world: bool = True) -> None:
        state = self._upgraded(state)
        self.flaws.refuse_saved(state.get("flaws", ()))
        self._division.narrow_to(None)
        is_same_world = same_world and state["ranks"] == _ranks()
        if not is_same_world or self._division.has_other_batch_size(state, _ranks()):
            state = self._for_other_ranks(state)
        elif state["loader"] and not self._fits(state):
            raise CheckpointError(
                "it was saved from another kind of loader, DataLoader or StatefulDataLoader"
            )
        self._cursor.load(state)
        self.passes = state["passes"]
        self._pending = state if state["loader"] or state["is_a_rest"] else None
        if state["epoch"] is not None:
            self.set_epoch(state["epoch"])

    def end_restored_pass(self) -> None:
        self._pending = self._pending and self.state_dict(end_the_pass=True)

    def iterate(self, loader: Any) -> Iterator[Any]:
        self.flaws.repeat_refusal()
        self.before_pass()
        if not (saved := self._pending):
            return self._begin_pass(loader)
        if self.awaits_its_loop:
            return self._glance(loader)
        if saved["is_over"]:  # This is not lazy, since `zip` draws all its loaders' seeds first.
            return self._next_pass(loader, *self._rebuild(loader, saved)[1:])
        return self._resume(loader, saved)

    def _tell_an_elastic_job(self, *, has_an_order: bool) -> None:
        plan = ResumePlan.of_this_worker()
        can_change = has_an_order if self.can_change_ranks is None else self.can_change_ranks
        if plan and plan.is_elastic and not can_change:
            log_once(
                "a resume on another number of ranks will be refused in the middle of a pass, as "
                f"{self.flaws.name} cannot divide the rest anew. --resume-anyway goes on regardless"
            )

    def _glance(self, loader: Any) -> Iterator[Any]:
        """Give batches that leave no trace, for a script that looks at some before its loop."""
        generators = Generators({"loader": wrappers.base_of(loader)})
        with generators.preserved():
            batches = iter(copy.copy(loader))
        while True:
            with generators.preserved():
                batch = list(islice(batches, 1))
            if not batch:
                return
            yield batch[0]

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        """Version 1 of the checkpoints knew only torchdata's loaders."""
        if "ranks" in state:
            return state
        saved = state["loader"] or {}
        is_over = bool(saved.get("_iterator_finished"))
        return {**state, "ranks": _ranks(), "is_over": is_over, "order": None, "is_a_rest": False}

    def _fits(self, state: dict[str, Any]) -> bool:
        is_stateful = "generators_at_start" in state
        if is_stateful and self._is_torchdata and isinstance(self._cursor, Cursor):
            # An earlier release has trusted torchdata with this stream.
            self._cursor = StatefulCursor(self._loader, self._plain_iter, self.flaws)
        return is_stateful == isinstance(self._cursor, StatefulCursor)

    def _for_other_ranks(self, state: dict[str, Any]) -> dict[str, Any]:
        is_under_way = (state["loader"] or state["is_a_rest"]) and not state["is_over"]
        rest = self._division.rest_after(state, _ranks()) if is_under_way else None
        is_spent = bool(is_under_way and state.get("is_at_the_end"))
        if is_under_way and not (rest or is_spent) and state.get("done", 1):
            self.flaws.refuse(_CANNOT_BE_DIVIDED)
        if counts := (state["loader"] or {}).get("counts"):
            wrappers.set_count(self._loader, counts[bool(state["is_over"])])
        changes: dict[str, Any] = {"loader": None, "ranks": _ranks(), "done": 0}
        is_new_rank = has_process_group() and dist.get_rank() >= state["ranks"]
        if is_new_rank and state.get("seeds", self._seeds) != self._seeds:
            # The script seeds each rank's loader differently, and this is another rank's state.
            changes["generators"] = self._cursor.own_generator_states()
        return {**state, **changes, "order": rest, "is_a_rest": bool(rest) or is_spent}

    def _begin_pass(self, loader: Any) -> Iterator[Any]:
        self._division.narrow_to(None)
        if self._epoch_offset:
            self.set_epoch((self._epoch() or 0) + self._epoch_offset)
        if not self._cursor.is_in_a_pass:
            self.passes += 1
            self.flaws.begin_pass()
        return self._cursor.begin(loader)

    def _resume(self, loader: Any, saved: dict[str, Any]) -> Iterator[Any]:
        """Finish the saved pass. This is lazy, so a new pass draws random numbers no earlier."""
        saved = self._pending or saved
        rest, offset, loops_epoch = self._rebuild(loader, saved)
        if not saved["is_over"]:
            for batch in rest:
                self._epoch_offset = offset  # The loop may count its epochs from 0 again.
                yield batch
                yield from rest
                return
            if offset > 0 or (offset == 0 and self._loop_shows_its_epoch(saved)):
                self._epoch_offset = offset
                return
        del rest
        yield from self._next_pass(loader, offset, loops_epoch)

    def _rebuild(self, loader: Any, saved: dict[str, Any]) -> tuple[Iterator[Any], int, int | None]:
        """Return the rest of the pass, how many epochs it is ahead of the loop, and the loop's."""
        self._pending, loops_epoch = None, self._epoch()
        if saved["epoch"] is not None:
            self.set_epoch(saved["epoch"])
        self._division.narrow_to(saved["order"] if saved["is_a_rest"] else None)
        if saved["loader"]:
            rest = self._cursor.rebuild(loader, saved)
        else:
            has_samples_left = saved["order"] and not saved["is_over"]
            rest = self._cursor.begin(loader) if has_samples_left else iter(())
        offset = (saved["epoch"] or 0) - (loops_epoch or 0)
        return iter(()) if saved["is_over"] else rest, offset, loops_epoch

    def _next_pass(self, loader: Any, offset: int, loops_epoch: int | None) -> Iterator[Any]:
        if offset > 0:
            self._epoch_offset = offset + 1
        if loops_epoch is not None:
            self.set_epoch(loops_epoch)
        return self._begin_pass(loader)

    def _loop_shows_its_epoch(self, saved: dict[str, Any]) -> bool:
        """Return whether the loop is known to be still in the saved epoch, with no batch left.

        An unchanged epoch number shows that only if the loop ever calls `set_epoch`.
        """
        shuffles = any(getattr(part, "shuffle", False) is True for part in self._parts())
        first_of_many = saved["epoch"] == 0 and saved["passes"] == 1 and shuffles
        return bool(self.loop_resumes_its_epoch or saved["epoch"] or first_of_many)

    def _parts(self) -> list[Any]:
        return [] if self._counts_its_epochs else parts_of(self._loader)

    def _epoch(self) -> int | None:
        epochs = (getattr(p, "epoch", None) for p in self._parts() if hasattr(p, "set_epoch"))
        return next((epoch for epoch in epochs if isinstance(epoch, int)), None)


def _is_in_mid_pass(reference: Callable[[], Position | None]) -> bool:
    position = reference()
    return bool(position and position.is_in_mid_pass)


def _ranks() -> int:
    return dist.get_world_size() if has_process_group() else 1
