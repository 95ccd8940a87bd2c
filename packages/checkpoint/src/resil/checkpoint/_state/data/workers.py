"""Carry the generators of each loader process back with its batches, and give them to a new one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from resil.checkpoint._state.data.reachable import Generators
from resil.checkpoint._state.data.sampler_state import digest_of, warn_once
from resil.checkpoint._state.packing import pack, unpack


class InWorker:
    """Its methods take the place of a loader's `worker_init_fn` and `collate_fn`."""

    def __init__(
        self,
        init: Callable[[int], None] | None,
        collate: Callable[[Any], Any],
        states: Sequence[bytes | None],
    ) -> None:
        self._init, self._collate, self._states = init, collate, states
        self._is_first_batch = True

    def init(self, worker: int) -> None:
        if self._init:
            self._init(worker)
        info = get_worker_info()
        assert info
        self._worker = worker
        self._generators = Generators({"dataset": info.dataset, "collate_fn": self._collate})
        self._numbers: dict[str, object] = {}
        if packed := self._states[worker]:
            self._numbers = {} if worker else _numbers_of(info.dataset)
            states = unpack(packed)
            self._generators.set_states(states)
            if not worker and (late := states["own"].keys() - self._generators.own.keys()):
                warn_once(
                    f"{min(late)} is made only at a loader process's first batch, so its random "
                    "numbers start again; make it in __init__ or in worker_init_fn"
                )

    def collate(self, samples: Any) -> tuple[Any, int, bytes]:
        batch = self._collate(samples)
        if self._is_first_batch:
            self._is_first_batch = False
            self._generators.search()
            self._check_numbers()
        return batch, self._worker, pack(self._generators.states())

    def _check_numbers(self) -> None:
        info = get_worker_info()
        assert info
        now = _numbers_of(info.dataset)
        for name in (name for name, then in self._numbers.items() if now.get(name, then) != then):
            warn_once(
                f"the data set changes its {name} in a loader process, where that is not saved; "
                "if the samples depend on it, work it out from the index and the epoch"
            )


class DrawsInWorker(InWorker):
    """For a loader that cannot carry the generators, this only says so if they are in use."""

    def init(self, worker: int) -> None:
        super().init(worker)
        self._at_start = digest_of(self._generators.states())

    def collate(self, samples: Any) -> Any:
        batch = self._collate(samples)
        is_first, self._is_first_batch = self._is_first_batch, False
        if is_first and not self._worker and digest_of(self._generators.states()) != self._at_start:
            warn_once(
                "a StatefulDataLoader does not save its workers' generators, so their random "
                "numbers start again; a plain DataLoader resumes those too"
            )
        return batch


def _numbers_of(dataset: object) -> dict[str, object]:
    """A stream is replayed, which brings its numbers back."""
    attributes = {} if isinstance(dataset, IterableDataset) else getattr(dataset, "__dict__", {})
    own = {name: value for name, value in attributes.items() if type(value) in (int, float)}
    return own | (_numbers_of(attributes["dataset"]) if "dataset" in attributes else {})
