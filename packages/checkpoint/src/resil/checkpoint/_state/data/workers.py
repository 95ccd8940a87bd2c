"""Carry the generators of each loader process back with its batches, and give them to a new one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import get_worker_info

from resil.checkpoint._state.data.members import Generators, digest_of, warn_once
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
        if packed := self._states[worker]:
            self._generators.set_states(states := unpack(packed))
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
        return batch, self._worker, pack(self._generators.states())


class DrawsInWorker(InWorker):
    """For a loader that cannot carry the generators, this only says so if they are in use."""

    def init(self, worker: int) -> None:
        super().init(worker)
        self._at_start = digest_of(self._generators.states())

    def collate(self, samples: Any) -> Any:
        batch, is_first, self._is_first_batch = self._collate(samples), self._is_first_batch, False
        if is_first and not self._worker and digest_of(self._generators.states()) != self._at_start:
            warn_once(
                "a StatefulDataLoader does not save its workers' generators, so their random "
                "numbers start again; a plain DataLoader resumes those too"
            )
        return batch
