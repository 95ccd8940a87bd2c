"""Resume any loader. Skip by index if each batch is one of a plain loader's, and else replay."""

from __future__ import annotations

import inspect
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._state import generators
from resil.checkpoint._state.data import passes, wrappers
from resil.checkpoint._state.data.iterators import Tracker
from resil.checkpoint._state.data.sampler_state import SamplerState, digest_of, warn_once
from resil.checkpoint._state.packing import as_bytes, as_tensor, pack, unpack
from resil.core.distributed import has_process_group
from resil.timers import heartbeat

_BAR_DELAY_S = 1.0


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
    def __init__(self, loader: Any, plain_iter: Callable[[Any], Iterator[Any]]) -> None:
        self._loader_ref = weakref.ref(loader)
        self._plain_iter = plain_iter
        self._wrapper = wrappers.kind_of(loader)
        base = wrappers.base_of(loader)
        self._sampler_state = SamplerState(base)
        self._tracker = Tracker(base, self._sampler_state) if Tracker.can_track(base) else None
        self._is_stream = isinstance(base.dataset, IterableDataset)
        is_plain = plain_iter is DataLoader.__iter__ or wrappers.keeps_batches(loader)
        self._can_skip = bool(self._tracker and is_plain and not self._is_stream)
        self._is_persistent = bool(base.persistent_workers and self._tracker)
        self._progress: _Progress | None = None
        self._live: list[weakref.ref[_Batches]] = []
        self._outlines = self._sampler_state.outlines()
        self._is_first_pass, self.replays_ahead = True, False
        if self._wrapper and self._wrapper.loads_ahead:
            self.expect_unused_batch()
        if base.num_workers and not getattr(base, "in_order", True):
            warn_once(
                "a loader with in_order=False cannot say which batches are done, so a resume may "
                "repeat a few and leave out others"
            )

    @property
    def _loader(self) -> Any:
        return self._loader_ref()

    @property
    def _base(self) -> Any:
        return wrappers.base_of(self._loader)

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
    def batches_done(self) -> int:
        return progress.done if (progress := self._current()) else 0

    def state(self, *, is_ending: bool, unused: int) -> dict[str, Any]:
        state = {"loader": None, "generators": self._sampler_state.generators.own_states()}
        if not (progress := self._current()):
            return state
        base, done = progress.base, progress.done - unused
        is_over = is_ending or (progress.is_over and not unused)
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
            "base": base and base.state(at or 0),
            "attributes": as_tensor(pack(self._sampler_state.changes())) if is_spent else None,
            "fingerprints": self._sampler_state.fingerprints(thoroughly=False) if is_spent else {},
        }
        return {**state, "loader": loader, "is_over": is_over}

    def load(self, state: dict[str, Any]) -> bool:
        """Return whether an iterator from before is still in use."""
        if self._tracker:
            self._tracker.end_workers(self._base)
        is_in_use = any(reference() for reference in self._live)
        self._progress, self._live = None, []
        self._sampler_state.generators.search()
        if isinstance(state["generators"], dict):
            self._sampler_state.generators.set_own_states(state["generators"])
        if saved := state["loader"]:
            wrappers.set_count(self._loader, saved["counts"][1])
            if saved["attributes"] is not None:
                self._sampler_state.set_attributes(unpack(as_bytes(saved["attributes"])))
                self._sampler_state.compare(saved.get("fingerprints", {}), thoroughly=False)
        self._outlines = self._sampler_state.outlines()
        return is_in_use

    def begin(self, loader: Any) -> Iterator[Any]:
        self._is_first_pass &= self._progress is None
        return self._iterate(loader, _Progress(wrappers.count_of(loader)))

    def rebuild(self, loader: Any, state: dict[str, Any]) -> Iterator[Any]:
        """Return the rest of the saved pass. The generators are left as they were."""
        saved, sampler_state = state["loader"], self._sampler_state
        is_spent, count = saved["attributes"] is not None, saved["counts"][0]
        self._is_first_pass = saved["is_first_pass"]
        if is_spent or not self._is_first_pass:
            wrappers.drop_early_iterator(self._base)
        self._progress = progress = _Progress(count, start=saved["start"], is_over=is_spent)
        if is_spent and not self._is_persistent:
            return iter(())
        set_by_script, loops_count = (
            sampler_state.changes(self._outlines),
            wrappers.count_of(loader),
        )
        if self._tracker and saved["base"]:
            self._tracker.resume_next(saved["base"], is_spent=is_spent)
            self._check_workers(saved)
        with sampler_state.generators.preserved():
            if state["is_over"] and (is_spent or self._can_skip):
                DataLoader.__iter__(self._base)  # Persistent workers go on into the next pass.
                rest: Iterator[Any] = iter(())
            else:
                wrappers.set_count(loader, count)
                rest = self._iterate(loader, progress) if self._can_skip else self._replay(saved)
        if self._can_skip:
            progress.done = saved["done"]
        if state["is_over"]:
            wrappers.set_count(loader, loops_count)
        sampler_state.set_attributes(set_by_script)
        return rest

    def _iterate(self, loader: Any, progress: _Progress) -> Iterator[Any]:
        def before_loading() -> None:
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
            if progress.base is None and self._base.num_workers and self._tracker:
                warn_once(
                    f"{type(self._loader).__name__} keeps an iterator from one epoch to the next, "
                    "so a resume after its first epoch gives other batches; use a DataLoader "
                    "with persistent_workers=True"
                )
        self._progress, progress.done = progress, progress.done + 1

    def note_end(self, progress: _Progress) -> None:
        self._find_base(progress)
        progress.is_over = True
        if progress.count is not None:  # accelerate does not count a pass that it finds empty.
            wrappers.set_count(self._loader, progress.count + 1)

    def _find_base(self, progress: _Progress) -> None:
        if progress.base is None and self._tracker:
            progress.base = self._tracker.newest

    def _current(self) -> _Progress | None:
        """In mid-epoch, a loop may go through its loader once more, or look at its first batch."""
        if self._progress and not self._is_persistent and (self._progress.is_over or self.is_left):
            return next(self._open_passes(), self._progress)
        return self._progress

    def _open_passes(self) -> Iterator[_Progress]:
        live = (reference() for reference in reversed(self._live))
        return (
            live_pass.progress for live_pass in live if live_pass and not live_pass.progress.is_over
        )

    def _replay(self, saved: dict[str, Any]) -> Iterator[Any]:
        assert self._progress
        progress, wanted = self._progress, saved["done"] + saved["unused"]
        now = after_first = generators.global_states()
        before_last = None
        batches, unused = self._iterate(self._loader, progress), deque[Any](maxlen=saved["unused"])
        is_quiet = has_process_group() and torch.distributed.get_rank() > 0
        bar: Any = {"delay": _BAR_DELAY_S, "unit": "batch", "disable": is_quiet}
        for batch in tqdm(islice(batches, wanted), "replaying the data", wanted, **bar):
            unused.append(batch)
            heartbeat()
            if progress.done == 1:
                after_first = generators.global_states()
            if progress.done == wanted - 1 and saved["before_last"]:
                before_last = generators.global_states()
                now = saved["before_last"]
                generators.set_global_states(now)
        if progress.done < wanted:
            raise CheckpointError(passes.FEWER_BATCHES)
        if progress.first_digest != saved["first_digest"]:
            warn_once(
                "the loader gives other batches than before the resume, so this epoch may repeat "
                "some samples and leave out others; seed all that it draws, and keep no count "
                "of epochs in its workers"
            )
        elif self._is_stream:
            _check_sharing(after_first, before_last or generators.global_states(), now)
        return chain(unused, batches)

    def _check_workers(self, saved: dict[str, Any]) -> None:
        before, now = len(saved["base"]["workers"]), self._base.num_workers
        if before != now:
            effect = "this epoch's order" if self._is_stream else "its random numbers"
            warn_once(
                f"the loader had {before} workers and has {now} now, which may change {effect}"
            )


class _Batches:
    """The loader's own iterator, counted."""

    def __init__(
        self,
        source: Iterator[Any],
        cursor: Cursor,
        progress: _Progress,
        prepare: Callable[[], None] | None,
    ) -> None:
        self._source, self._cursor, self._prepare = source, cursor, prepare
        self.progress = progress

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        if prepare := self._prepare:
            self._prepare = None
            prepare()
        if self._cursor.replays_ahead:
            self.progress.before_last = generators.global_states()
        try:
            batch = next(self._source)
            if batch is None:
                self._cursor.end_if_empty(self.progress)
        except StopIteration:
            self._cursor.note_end(self.progress)
            raise
        except Exception:
            self._cursor.note_batch(self.progress, None)
            raise
        self._cursor.note_batch(self.progress, batch)
        return batch

    def __len__(self) -> int:
        return len(self._source)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True


def _check_sharing(first: dict[str, Any], last: dict[str, Any], saved: dict[str, Any]) -> None:
    """A replay lacks what the loop drew between the batches."""
    for name in first.keys() & last.keys() & saved.keys():
        if digest_of(first[name]) != digest_of(last[name]) != digest_of(saved[name]):
            warn_once(
                f"the stream and the training loop both draw from {name}'s global generator. If "
                "the stream shuffles with it, this epoch repeats some samples and leaves out "
                "others; give the stream a generator of its own, or use workers"
            )
