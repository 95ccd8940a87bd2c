"""Resume any loader. Skip by index if each batch is one of a plain loader's, and else replay."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from resil.checkpoint._errors import ResumeError
from resil.checkpoint._state import generators
from resil.checkpoint._state.data import passes, wrappers
from resil.checkpoint._state.data.iterators import Shape, Tracker, load_once_more
from resil.checkpoint._state.data.replay import Replay
from resil.checkpoint._state.data.sampler_state import SamplerState, digest_of
from resil.checkpoint._state.data.sources import Sources
from resil.checkpoint._state.flaws import Flaws
from resil.checkpoint._state.packing import as_bytes, as_tensor, pack, unpack
from resil.core.ipc.remarks import log_once

OLD_ITERATOR = (
    "is read through an iterator from before restore(), which would start its data again. Call "
    "iter(loader) after restore()"
)
_KEPT_ITERATOR = (
    "keeps one iterator for all its epochs, so it cannot be resumed after the first. Use a plain "
    "DataLoader with persistent_workers=True"
)


@dataclass
class _Progress:
    """One pass as the loop sees it. A subclass may give other batches than torch has loaded."""

    count: int | None  # This is a wrapper's own count of its passes, as it was before this one.
    done: int = 0
    is_over: bool = False
    start: torch.Tensor | None = None
    first_digest: int | None = None
    base: passes.Pass | None = None
    before_last: Any = None  # These generators went into the batch that is waiting for its turn.


class Cursor:
    def __init__(
        self, loader: Any, plain_iter: Callable[[Any], Iterator[Any]], flaws: Flaws
    ) -> None:
        self._loader_ref, self._flaws = weakref.ref(loader), flaws
        self._plain_iter = plain_iter
        self._wrapper = wrappers.kind_of(loader)
        base = wrappers.base_of(loader)
        self._sampler_state = SamplerState(base, flaws)
        self._tracker = Tracker(base, self._sampler_state) if Tracker.can_track(base) else None
        self._is_stream = isinstance(base.dataset, IterableDataset)
        is_plain = plain_iter is DataLoader.__iter__ or wrappers.keeps_batches(loader)
        self._can_skip = bool(self._tracker and is_plain and not self._is_stream)
        self._is_persistent = bool(base.persistent_workers and self._tracker)
        # A subclass may load in a thread, and what that changes would be charged to the loop.
        self.sources = Sources(_sources_in(base) if is_plain or self._wrapper else {}, flaws)
        if self._tracker:
            self._tracker.after_skipping = self.sources.put_back
        self._progress: _Progress | None = None
        self._main: _Progress | None = None  # While this is set, a later pass does not count.
        self._live: list[weakref.ref[_Batches]] = []
        self._outlines = self._sampler_state.outlines()
        self._is_first_pass, self.replays_ahead = True, False
        self._keeps_its_iterator = False
        self._differing: dict[str, int | None] = {}  # These fingerprints failed at the restore.
        self._restored_indices: torch.Tensor | None = None
        if self._wrapper and self._wrapper.loads_ahead:
            self.expect_unused_batch()

    @property
    def _loader(self) -> Any:
        return self._loader_ref()

    @property
    def _base(self) -> Any:
        return wrappers.base_of(self._loader)

    def own_generator_states(self) -> dict[str, Any]:
        return self._sampler_state.generators.own_states()

    def expect_unused_batch(self) -> bool:
        """Prepare for `state(unused=1)`, and return whether that can be done."""
        self.replays_ahead = not (self._can_skip or self._base.num_workers)
        if self._tracker:
            self._tracker.loads_ahead = self._can_skip
        return True

    @property
    def is_over(self) -> bool:
        return bool((progress := self._current()) and progress.is_over)

    @property
    def is_left(self) -> bool:
        """Whether nothing refers to the latest pass's iterator any more."""
        return all(progress is not self._progress for progress in self._open_passes())

    @property
    def is_in_a_pass(self) -> bool:
        return not self._is_persistent and next(self._open_passes(), None) is not None

    @property
    def open_passes(self) -> int:
        return len(list(self._open_passes()))

    @property
    def batches_done(self) -> int:
        return progress.done if (progress := self._current()) else 0

    def state(self, *, is_ending: bool, unused: int) -> dict[str, Any]:
        sampler_state = self._sampler_state
        if sampler_state.generators.has_gained_a_generator():
            sampler_state.generators.search()
        state: dict[str, Any] = {
            "loader": None,
            "generators": self.own_generator_states(),
        }
        progress = self._current()
        is_in_mid_pass = bool(progress and not (is_ending or (progress.is_over and not unused)))
        sources = self.sources.state(self.batches_done, is_in_mid_pass=is_in_mid_pass)
        if sources is not None:
            state["sources"] = sources
        if not progress:
            return state
        base, done = progress.base, progress.done - unused
        is_over = not is_in_mid_pass
        if self._keeps_its_iterator and (is_over or not self._is_first_pass):
            self._flaws.note(_KEPT_ITERATOR)
        # Nothing of a spent pass has to be drawn again, as what it has left behind is known.
        is_spent = is_over and not (self._is_persistent and base and base.in_flight)
        at = base and (base.latest.done if is_spent else done if self._can_skip else 0)
        loader = {
            "done": done,
            "unused": 0 if self._can_skip else unused,
            "is_first_pass": self._is_first_pass,
            "counts": [progress.count, wrappers.count_of(self._loader)],
            "start": progress.start,
            "before_last": progress.before_last,
            "first_digest": progress.first_digest,
            "base": self._tracker.state(base, at or 0) if self._tracker and base else None,
            "shape": list(self._tracker.shape) if self._tracker else None,
            "last_indices": self._last_indices(progress),
            "has_changed_data_set": sampler_state.has_changed_data_set_scalars,
            "attributes": as_tensor(pack(sampler_state.changes())) if is_spent else None,
            "fingerprints": sampler_state.fingerprints() if is_spent else {},
        }
        return {**state, "loader": loader, "is_over": is_over}

    def load(self, state: dict[str, Any]) -> None:
        sampler_state, saved = self._sampler_state, state["loader"]
        if self._tracker:
            self._tracker.end_workers(self._base)
        for batches in filter(None, (reference() for reference in self._live)):
            batches.prepare = partial(self._flaws.refuse, OLD_ITERATOR)
        self._progress, self._live, self._differing = None, [], {}
        self.sources.load(state.get("sources"))
        sampler_state.generators.search()
        if isinstance(state["generators"], dict):
            if saved:
                self._load_the_last_batch_again(saved, state["generators"].keys())
            sampler_state.generators.set_own_states(state["generators"])
        if saved:
            wrappers.set_count(self._loader, saved["counts"][1])
            if saved["attributes"] is not None:
                sampler_state.set_attributes(unpack(as_bytes(saved["attributes"])))
                # Another entry may yet restore these, so they count only when a pass begins.
                self._differing = sampler_state.differing(saved.get("fingerprints", {}))
        self._outlines = sampler_state.outlines()

    def _last_indices(self, progress: _Progress) -> torch.Tensor | None:
        if self._is_stream or self._base.num_workers or not progress.base:
            return None
        if (indices := progress.base.latest.indices) is None:
            return self._restored_indices
        return None if digest_of(indices) is None else as_tensor(pack(indices))

    def _load_the_last_batch_again(self, saved: dict[str, Any], paths: Set[str]) -> None:
        """That makes the generators which are made on first use. It also fills a cache, so that a
        restored number such as that of the open shard does not stand there alone."""
        reachable = self._sampler_state.generators
        self._restored_indices = indices = saved.get("last_indices")
        is_needed = saved.get("has_changed_data_set") or paths - reachable.own.keys()
        if is_needed and indices is not None and not self._base.num_workers:
            rows = self._sampler_state.row_outlines()
            with reachable.preserved():
                load_once_more(self._base, unpack(as_bytes(indices)))
            self._sampler_state.note_caches(rows)
            reachable.search()

    def begin(self, loader: Any) -> Iterator[Any]:
        self._is_first_pass &= self._progress is None
        if self._tracker and self._tracker.has_former_shape:
            self._tracker.end_workers(self._base)
        return self._iterate(loader, _Progress(wrappers.count_of(loader)))

    def rebuild(self, loader: Any, state: dict[str, Any]) -> Iterator[Any]:
        """Return the rest of the saved pass. The generators are left as they were."""
        saved, sampler_state = state["loader"], self._sampler_state
        sampler_state.refuse_other_values(sampler_state.differing(self._differing))
        is_spent, count = saved["attributes"] is not None, saved["counts"][0]
        self._is_first_pass = saved["is_first_pass"]
        if is_spent or not self._is_first_pass:
            wrappers.drop_early_iterator(self._base)
        self._progress = progress = _Progress(count, start=saved["start"], is_over=is_spent)
        if is_spent and not self._is_persistent:
            return iter(())
        set_by_script = sampler_state.changes_by_the_script(self._outlines)
        loops_count, shape = wrappers.count_of(loader), self._former_shape(state)

        def prepare() -> None:
            if self._tracker and saved["base"]:
                self._tracker.end_workers(self._base)
                self._tracker.resume_next(saved["base"], is_spent=is_spent, shape=shape)

        def begin_again() -> tuple[Iterator[Any], _Progress]:
            prepare()
            if saved["done"] or saved["unused"]:
                self.sources.rewind()
            wrappers.set_count(loader, count)
            again = _Progress(count, start=saved["start"])
            return self._iterate(loader, again), again

        with sampler_state.generators.preserved():
            if state["is_over"] and (is_spent or self._can_skip):
                prepare()
                DataLoader.__iter__(self._base)  # Persistent workers go on into the next pass.
                rest: Iterator[Any] = iter(())
            elif self._can_skip:
                rest, progress = begin_again()
            else:
                is_in_process = self._is_stream and not (shape or Shape.of(self._base)).workers
                rest = Replay(saved, begin_again, sampler_state).rest(is_in_process=is_in_process)
                self.sources.put_back()
        if self._can_skip:
            progress.done = saved["done"]
        if state["is_over"]:
            wrappers.set_count(loader, loops_count)
        sampler_state.set_attributes(set_by_script)
        return rest

    def _iterate(self, loader: Any, progress: _Progress) -> Iterator[Any]:
        def before_loading() -> None:
            self.sources.begin_pass()
            if progress.start is not None:
                self._sampler_state.go_back_to(passes.decompressed(progress.start))
            elif not self._can_skip:
                self._sampler_state.generators.search()
                progress.start = passes.compressed(self._sampler_state.moment())
            if self._tracker:
                self._tracker.newest = None

        is_lazy = inspect.isgeneratorfunction(inspect.unwrap(self._plain_iter))
        if not is_lazy:
            before_loading()
        batches = _Batches(
            self._plain_iter(loader), self, progress, before_loading if is_lazy else None
        )
        progress.base = self._tracker.newest if self._tracker and not is_lazy else None
        self._progress = progress
        self._live = [reference for reference in self._live if reference()] + [weakref.ref(batches)]
        return batches

    def end_if_empty(self, progress: _Progress) -> None:
        """An older accelerate gives None for a pass with no batch, as the rest of one may be."""
        self._find_base(progress)
        base, is_shard = progress.base, self._wrapper == wrappers.ACCELERATE_SHARD
        if is_shard and base and base.latest.done == base.first.done:
            self._loader.end()
            raise StopIteration

    def note_batch(self, progress: _Progress, batch: object) -> None:
        if progress.base is None:
            self._find_base(progress)
        if not (progress.done or self._can_skip):
            progress.first_digest = digest_of(batch)
            if progress.base is None and self._tracker and _holds_an_iterator(self._loader):
                self._keeps_its_iterator = True
                self._flaws.object_to(_KEPT_ITERATOR)
        self._progress, progress.done = progress, progress.done + 1

    def note_end(self, progress: _Progress) -> None:
        self._find_base(progress)
        progress.is_over = True
        if progress.count is not None:  # accelerate does not count a pass that it finds empty.
            wrappers.set_count(self._loader, progress.count + 1)

    @contextmanager
    def keeping_to_this_pass(self) -> Iterator[None]:
        """Persistent workers have only one pass, and a new one replaces it."""
        self._main = None if self._is_persistent else self._current()
        try:
            yield
        finally:
            self._progress, self._main = self._main or self._progress, None

    def _find_base(self, progress: _Progress) -> None:
        if progress.base is None and self._tracker:
            progress.base = self._tracker.newest

    def _current(self) -> _Progress | None:
        """In mid-epoch, a loop may go through its loader once more, or look at its first batch."""
        if self._main:
            return self._main
        if self._progress and not self._is_persistent and (self._progress.is_over or self.is_left):
            return next(self._open_passes(), self._progress)
        return self._progress

    def _open_passes(self) -> Iterator[_Progress]:
        live = (reference() for reference in reversed(self._live))
        return (
            live_pass.progress for live_pass in live if live_pass and not live_pass.progress.is_over
        )

    def _former_shape(self, state: dict[str, Any]) -> Shape | None:
        """A replay finds its place only with the workers and the batch size that the pass had."""
        saved, now = state["loader"], Shape.of(self._base)
        if not saved["base"]:
            return None
        before = Shape(*(saved.get("shape") or (len(saved["base"]["workers"]), now.batch_size)))
        if before != now and not (self._can_skip or state["is_over"]):
            log_once(
                f"{self._flaws.name} ends this pass as it began it, with {before.workers} workers "
                f"and a batch size of {before.batch_size}. The new settings hold from the next"
            )
            return before
        if before.workers != now.workers:
            log_once(
                f"{self._flaws.name} had {before.workers} workers and has {now.workers} now, so "
                "it draws other random numbers from here on"
            )
        return None


class _Batches:
    """The loader's own iterator, counted."""

    def __init__(
        self,
        source: Iterator[Any],
        cursor: Cursor,
        progress: _Progress,
        prepare: Callable[[], None] | None,
    ) -> None:
        self._source, self._cursor, self.prepare = source, cursor, prepare
        self.progress = progress

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        if self.prepare:
            self.prepare()  # If this refuses, it does so again at the next call.
            self.prepare = None
        if self._cursor.replays_ahead:
            self.progress.before_last = generators.global_states()
        sources, done = self._cursor.sources, self.progress.done
        if is_watched := not sources.is_empty:
            sources.before_batch(done)
        try:
            batch = next(self._source)
            if batch is None:
                self._cursor.end_if_empty(self.progress)
        except StopIteration:
            if is_watched:
                sources.after_batch(done)
            self._cursor.note_end(self.progress)
            raise
        except ResumeError:
            raise
        except Exception:
            self._cursor.note_batch(self.progress, None)
            raise
        if is_watched:
            sources.after_batch(done + 1)
        self._cursor.note_batch(self.progress, batch)
        return batch

    def __len__(self) -> int:
        return len(self._source)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True


def _sources_in(loader: Any) -> dict[str, object]:
    if not isinstance(loader.dataset, IterableDataset):
        inner = getattr(loader.batch_sampler, "sampler", None)
        return {
            "sampler": loader.sampler,
            "batch_sampler": loader.batch_sampler,
            "its sampler": inner,
        }
    # Persistent workers keep the stream that they were started with.
    return {} if loader.persistent_workers else {"dataset": loader.dataset}


def _holds_an_iterator(loader: Any) -> bool:
    kept = (value for name, value in vars(loader).items() if name != "_iterator")
    return any(isinstance(value, Iterator) for value in kept)
