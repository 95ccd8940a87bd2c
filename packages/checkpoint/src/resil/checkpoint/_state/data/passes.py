"""Record one pass over a plain DataLoader, so that it can be made again from any of its batches.

The order of a pass follows from the state at a few moments of its start. So those are recorded,
and a resume draws the indices again from them, without loading what they stand for.
"""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, starmap, zip_longest
from typing import Any

import torch
from torch.utils.data import BatchSampler

from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._state.data.reachable import storable_states
from resil.checkpoint._state.data.sampler_state import Change, Outlines, SamplerState, digest_of
from resil.checkpoint._state.data.workers import WorkerState
from resil.checkpoint._state.packing import as_bytes, as_tensor, pack, unpack

FEWER_BATCHES = "the loader has fewer batches than were saved as done; undo the change to its data"
SampleCount = dict[str, int]
Workers = tuple[WorkerState | None, ...]


@dataclass(slots=True)
class Mark:
    """The state between two batches."""

    done: int
    workers: Workers  # These are each process's generators after its last batch.
    indices: Any = None  # These made the last batch.
    digest: int | None = None  # After a resume, this is all that is known of them.
    generators: Any = None  # These are kept only if the next batch is loaded ahead of its turn.


class Pass:
    """It stands in for the loader's sampler, so as to see when that is drawn from."""

    def __init__(self, sampler: Any, sampler_state: SamplerState, workers: Workers) -> None:
        self._sampler, self._sampler_state = sampler, sampler_state
        self.first = self.previous = self.latest = Mark(0, workers)
        self.moments: dict[str, Any] = {}
        self.in_flight: deque[Any] = deque()
        self.is_closed = False  # A closed pass hands out no more indices.
        self._saved_moments: dict[str, Any] = {}
        self._source: Iterator[Any] = iter(())
        self._has_begun = False
        self._has_run_out = False
        self._fingerprints_at_save: dict[str, int | None] = {}
        self._at_start: Outlines = {}
        self._saved_changes: list[Change] = []
        self._saved_samples: SampleCount | None = None
        self._packed: tuple[object, torch.Tensor] | None = None

    def __len__(self) -> int:
        return len(self._sampler)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Pass:
        if not self.is_closed:
            self._meet("iter")
            self._source = iter(self._sampler)
        if "seed" not in self.moments:  # torch draws the workers' seed next.
            self._meet("seed")
        return self

    def __next__(self) -> Any:
        if not self._has_begun:
            self.begin()
        if self.is_closed:
            raise StopIteration
        try:
            self.in_flight.append(indices := next(self._source))
        except StopIteration:
            self._has_run_out = True
            raise
        return indices

    def set_attributes_of_its_start(self) -> None:
        if "iter" in self._saved_moments:
            self._sampler_state.set_attributes(self._saved_moments["iter"]["attributes"])

    def begin(self) -> None:
        """Draw the indices of the batches that are done, which is when a lazy sampler shuffles."""
        if self._has_begun or self.is_closed:
            return
        self._has_begun = True
        self._meet("first")
        sampler_state = self._sampler_state
        if "fingerprints" in self._saved_moments:
            # What is restored apart from the loader is as it was at the save, not at the start.
            differing = sampler_state.differing(self._saved_moments["fingerprints"]).keys()
            later = {k: v for k, v in self._fingerprints_at_save.items() if k in differing}
            restored_apart = later.keys() - sampler_state.differing(later).keys()
            sampler_state.refuse_other_values(differing - restored_apart)
        else:
            self.moments["fingerprints"] = sampler_state.fingerprints()
        self._at_start = sampler_state.outlines()
        if self.latest.done:
            last = self._skip_what_is_done()
            self._redo_the_loops_changes()
            if digest_of(last) != self.latest.digest:
                sampler_state.flaws.refuse(
                    "has a sampler that gives another order than in the saved run, so this epoch "
                    "would repeat some samples and leave out others. Have it shuffle at its start, "
                    "or with a seeded generator of its own"
                )

    def _skip_what_is_done(self) -> Any:
        """Return the indices of the last batch that is done."""
        done, batcher = self.latest.done, self._sampler
        if (saved := self._saved_samples) and type(batcher) is BatchSampler:
            # Counting samples and not batches lets the batch size change in the middle of a pass.
            count, in_last_batch = saved["done"], saved["in_last_batch"]
            samples = iter(batcher.sampler)
            if len(last := list(islice(samples, count - in_last_batch, count))) < in_last_batch:
                raise CheckpointError(FEWER_BATCHES)
            self._source = iter(BatchSampler(samples, batcher.batch_size, batcher.drop_last))
            if in_last_batch < saved["batch_size"]:  # The sampler ran out for that batch.
                next(samples, None)
            return last
        if not (last := list(islice(self._source, done - 1, done))):
            raise CheckpointError(FEWER_BATCHES)
        return last[0]

    def _redo_the_loops_changes(self) -> None:
        """A list that the sampler changes itself is right already, and the saved one was ahead."""
        sampler_state = self._sampler_state
        if self._saved_changes:
            now = sampler_state.outlines()
            redone = {where for where in now if now[where] != self._at_start.get(where)}
            its_own = {where for where in redone if sampler_state.is_a_samplers_list(*where)}
            sampler_state.set_attributes([c for c in self._saved_changes if c[:2] not in its_own])

    def note_batch(self, workers: Workers, generators: Any) -> None:
        self.previous = previous = self.latest
        previous.generators = generators or previous.generators
        indices = self.in_flight.popleft() if self.in_flight else None
        self.latest = Mark(previous.done + 1, workers, indices)

    def note_workers(self, workers: Workers) -> None:
        self.latest = replace(self.latest, workers=workers)

    def note_end(self, generators: Any) -> None:
        """A sampler may draw as it runs out, and a resume must not have it draw twice."""
        self.in_flight.clear()
        self.latest = replace(self.latest, generators=generators)

    def state(self, done: int) -> dict[str, Any]:
        """`done` is 0, or the number of batches that have been loaded, or one less."""
        mark = next(m for m in (self.latest, self.previous, self.first) if m.done == done)
        sampler_state, changes = self._sampler_state, self._saved_changes
        sign = len(self.moments), len(sampler_state.caches)
        if not self._packed or self._packed[0] != sign:
            moments = {**self._saved_moments, **self.moments}
            if found := moments.get("fingerprints"):
                moments["fingerprints"] = sampler_state.without_caches(found)
            self._packed = sign, compressed(moments)
        if self._at_start and done:
            # A sampler that has run out ahead of the loop may have prepared its next pass.
            with_lists = not (self._has_run_out and self.in_flight)
            changes = sampler_state.changes_in_a_pass(self._at_start, with_lists=with_lists)
        return {
            "fingerprints": sampler_state.fingerprints() if done else {},
            "samples": self._samples_at(mark),
            "changes": as_tensor(pack(changes)) if changes else None,
            "done": done,
            "start": self._packed[1],
            "digest": mark.digest if mark.digest is not None else digest_of(mark.indices),
            "workers": [state and _tensor_of(state.after_a_batch) for state in mark.workers],
            "lists": [
                as_tensor(state.lists) if state and state.lists else None for state in mark.workers
            ],
            "generators": mark.generators and storable_states(mark.generators),
        }

    def restore(self, state: dict[str, Any]) -> None:
        workers = workers_in(state)
        if len(workers) != len(self.first.workers):
            workers = self.first.workers
        mark = Mark(state["done"], workers, None, state["digest"], state["generators"])
        self.first = self.previous = self.latest = mark
        self._saved_moments = decompressed(state["start"])
        self._saved_samples = state.get("samples")
        self._fingerprints_at_save = state.get("fingerprints", {})
        if (changes := state.get("changes")) is not None:
            self._saved_changes = unpack(as_bytes(changes))

    def _samples_at(self, mark: Mark) -> SampleCount | None:
        if type(self._sampler) is not BatchSampler:
            return None
        if mark.indices is None:
            return self._saved_samples if mark.done else None
        size, last = self._sampler.batch_size, len(mark.indices)
        before = self._saved_samples["done"] if self._saved_samples else self.first.done * size
        done = before + (mark.done - self.first.done - 1) * size + last
        return {"done": done, "in_last_batch": last, "batch_size": size}

    def _meet(self, name: str) -> None:
        if name in self._saved_moments:
            self.moments[name] = self._saved_moments[name]
            self._sampler_state.go_back_to(self.moments[name])
        else:
            # Later passes inherit the seed's moment, and must not take attributes from it.
            self.moments[name] = self._sampler_state.moment(with_attributes=name != "seed")


def workers_in(state: dict[str, Any]) -> Workers:
    def restored(worker: torch.Tensor | None, lists: torch.Tensor | None) -> WorkerState | None:
        if worker is None:
            return None
        return WorkerState(as_bytes(worker), None if lists is None else as_bytes(lists))

    return tuple(starmap(restored, zip_longest(state["workers"], state.get("lists", ()))))


def compressed(value: Any) -> torch.Tensor:
    return as_tensor(zlib.compress(pack(value), 1))


def decompressed(tensor: torch.Tensor) -> Any:
    return unpack(zlib.decompress(as_bytes(tensor)))


_tensor_of = lru_cache(maxsize=64)(as_tensor)
