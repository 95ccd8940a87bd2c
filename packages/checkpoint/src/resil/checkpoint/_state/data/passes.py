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
from itertools import islice
from typing import Any

import torch

from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._state.data.reachable import storable_states
from resil.checkpoint._state.data.sampler_state import Outlines, SamplerState, digest_of, warn_once
from resil.checkpoint._state.packing import as_bytes, as_tensor, pack, unpack

FEWER_BATCHES = "the loader has fewer batches than were saved as done; undo the change to its data"


@dataclass(slots=True)
class Mark:
    """The state between two batches."""

    done: int
    workers: tuple[bytes | None, ...]  # These are each process's generators after its last batch.
    indices: Any = None  # These made the last batch.
    digest: int | None = None  # After a resume, this is all that is known of them.
    generators: Any = None  # These are kept only if the next batch is loaded ahead of its turn.


class Pass:
    """It stands in for the loader's sampler, so as to see when that is drawn from."""

    def __init__(
        self, sampler: Any, sampler_state: SamplerState, workers: tuple[bytes | None, ...]
    ) -> None:
        self._sampler, self._sampler_state = sampler, sampler_state
        self.first = self.previous = self.latest = Mark(0, workers)
        self.moments: dict[str, Any] = {}
        self.in_flight: deque[Any] = deque()
        self.is_closed = False  # A closed pass hands out no more indices.
        self._saved_moments: dict[str, Any] = {}
        self._source: Iterator[Any] = iter(())
        self._has_begun = False
        self._arrays_at_start: Outlines = {}
        self._saved_changes: list[Any] = []
        self._packed: tuple[int, torch.Tensor] | None = None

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
        self.in_flight.append(indices := next(self._source))
        return indices

    def begin(self) -> None:
        """Draw the indices of the batches that are done, which is when a lazy sampler shuffles."""
        if self._has_begun or self.is_closed:
            return
        self._has_begun = True
        self._meet("first")
        if "fingerprints" in self._saved_moments:
            self._sampler_state.compare(self._saved_moments["fingerprints"], thoroughly=True)
        else:
            self.moments["fingerprints"] = self._sampler_state.fingerprints(thoroughly=True)
        self._arrays_at_start = self._sampler_state.array_outlines()
        if done := self.latest.done:
            if not (last := list(islice(self._source, done - 1, done))):
                raise CheckpointError(FEWER_BATCHES)
            self._sampler_state.set_attributes(self._saved_changes)
            if digest_of(last[0]) != self.latest.digest:
                warn_once(
                    "the loader's sampler gives another order than before the resume, so this "
                    "epoch may repeat some samples and leave out others; keep the batch size, and "
                    "have the sampler shuffle at its start or with a seeded generator of its own"
                )

    def note_batch(self, workers: tuple[bytes | None, ...], generators: Any) -> None:
        self.previous = previous = self.latest
        previous.generators = generators or previous.generators
        indices = self.in_flight.popleft() if self.in_flight else None
        self.latest = Mark(previous.done + 1, workers, indices)

    def note_end(self, generators: Any) -> None:
        """A sampler may draw as it runs out, and a resume must not have it draw twice."""
        self.in_flight.clear()
        self.latest = replace(self.latest, generators=generators)

    def state(self, done: int) -> dict[str, Any]:
        """`done` is 0, or the number of batches that have been loaded, or one less."""
        mark = next(m for m in (self.latest, self.previous, self.first) if m.done == done)
        if not self._packed or self._packed[0] != len(self.moments):
            self._packed = len(self.moments), compressed({**self._saved_moments, **self.moments})
        changes = self._saved_changes
        if self._arrays_at_start:
            changes = self._sampler_state.changes(self._arrays_at_start, only_those=True)
        return {
            "changes": as_tensor(pack(changes)) if changes else None,
            "done": done,
            "start": self._packed[1],
            "digest": mark.digest if mark.digest is not None else digest_of(mark.indices),
            "workers": [state and _tensor_of(state) for state in mark.workers],
            "generators": mark.generators and storable_states(mark.generators),
        }

    def restore(self, state: dict[str, Any]) -> None:
        workers = workers_in(state)
        if len(workers) != len(self.first.workers):
            workers = self.first.workers
        mark = Mark(state["done"], workers, None, state["digest"], state["generators"])
        self.first = self.previous = self.latest = mark
        self._saved_moments = decompressed(state["start"])
        if (changes := state.get("changes")) is not None:
            self._saved_changes = unpack(as_bytes(changes))

    def _meet(self, name: str) -> None:
        if name in self._saved_moments:
            self.moments[name] = self._saved_moments[name]
            self._sampler_state.go_back_to(self.moments[name])
        else:
            # Later passes inherit the seed's moment, and must not take attributes from it.
            self.moments[name] = self._sampler_state.moment(with_attributes=name != "seed")


def workers_in(state: dict[str, Any]) -> tuple[bytes | None, ...]:
    return tuple(None if worker is None else as_bytes(worker) for worker in state["workers"])


def compressed(value: Any) -> torch.Tensor:
    return as_tensor(zlib.compress(pack(value), 1))


def decompressed(tensor: torch.Tensor) -> Any:
    return unpack(zlib.decompress(as_bytes(tensor)))


_tensor_of = lru_cache(maxsize=64)(as_tensor)
