"""Carry the state of each loader process back with its batches, and give it to a new one.

That state is the generators, and the numbers that loading has changed in the data set's objects.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, _DatasetKind, get_worker_info

from resil.checkpoint._state.data.outlines import outline_of
from resil.checkpoint._state.data.reachable import Generators, KnownData, Scalars
from resil.checkpoint._state.data.sampler_state import digest_of
from resil.checkpoint._state.packing import pack, unpack
from resil.core import UsageError

_NUMBERS = (int, float)  # A flag or a name mostly stands for something that a new worker lacks.


class WorkerState(NamedTuple):
    after_a_batch: bytes
    lists: bytes | None  # They may be long, so they come only with a pass's first batch and end.


class Delivery(NamedTuple):
    batch: Any
    worker: int
    state: WorkerState
    is_end: bool  # It has no batch, only the state in which this worker's stream has ended.


class InWorker:
    """Its `init` takes the place of a loader's `worker_init_fn`."""

    def __init__(
        self,
        loader: Any,
        states: Sequence[WorkerState | None],
        known_data: KnownData,
        earlier_view: Scalars,
    ) -> None:
        """`earlier_view` has the values that persistent workers saw in place of today's."""
        self._init, self._collate = loader.worker_init_fn, loader.collate_fn
        self._states, self._known_data, self._earlier_view = states, known_data, earlier_view
        self._is_persistent = loader.persistent_workers

    def init(self, worker: int) -> None:
        info = get_worker_info()
        assert info
        self._worker = worker
        self._dataset: Any = info.dataset
        self._is_stream = isinstance(info.dataset, IterableDataset)
        roots = {"dataset": info.dataset, "collate_fn": self._collate}
        if self._earlier_view:
            Generators(roots, self._known_data).set_scalars(self._earlier_view)
        if self._init:
            self._init(worker)
        self._reachable = Generators(roots, self._known_data)
        self._first_numbers = self._numbers = self._reachable.scalars(_NUMBERS)
        self._changed_by: dict[str, Any] = {}  # These indices last changed the object at a path.
        self._first_lists = {where: outline_of(items) for where, items in self._lists().items()}
        self._is_first_batch = self._is_new_pass = True
        self._saved = self._states[worker]
        # torch has no hook around a fetch, or at a pass's start. This process is ours alone.
        self._plain_fetcher: Callable[..., Any] = _DatasetKind.create_fetcher
        _DatasetKind.create_fetcher = self._make_fetcher  # type: ignore[method-assign]

    def deliver(self, batch: object, indices: object, *, is_end: bool = False) -> Delivery:
        reachable = self._reachable
        if self._is_first_batch or reachable.has_gained_a_generator():
            self._is_first_batch, known = False, reachable.own.keys()
            reachable.search()
            self._note_changes(reachable.own.keys() - known, indices)
        numbers, before = reachable.scalars(_NUMBERS), self._numbers
        if numbers != before:
            self._numbers = numbers
            self._note_changes([p for p in numbers if numbers[p] != before.get(p)], indices)
        state = reachable.states()
        if self._changed_by:
            state |= {"numbers": self._changed_numbers(), "changed_by": self._changed_by}
        lists = None
        if self._first_lists and (is_end or self._is_new_pass):
            self._is_new_pass, lists = False, pack(self._changed_lists())
        return Delivery(batch, self._worker, WorkerState(pack(state), lists), is_end)

    def _note_changes(self, paths: Iterable[str], indices: object) -> None:
        if self._is_stream or digest_of(indices) is None:
            indices = None
        for path in paths:
            self._changed_by.pop(path, None)  # They are kept in the order of the changes.
            self._changed_by[path] = indices

    def _changed_numbers(self) -> Scalars:
        changed: Scalars = {}
        for path in self._changed_by.keys() & self._numbers.keys():
            first, now = self._first_numbers.get(path, {}), self._numbers[path]
            changed[path] = {name: now[name] for name in now if now[name] != first.get(name)}
        return changed

    def _lists(self) -> dict[tuple[str, str], list[Any]]:
        """A stream in a persistent worker may shuffle a list anew from where it left it."""
        return self._reachable.lists() if self._is_stream and self._is_persistent else {}

    def _changed_lists(self) -> list[tuple[str, str, bytes]]:
        changed = []
        for where, items in self._lists().items():
            if self._first_lists.get(where) != outline_of(items):
                with suppress(UsageError):  # The replay shows if it mattered.
                    changed.append((*where, pack(items)))
        return changed

    def _make_fetcher(self, *arguments: Any) -> _Fetcher:
        self._is_new_pass = True
        if saved := self._saved:
            self._saved, lists = None, unpack(saved.lists) if saved.lists else []
            self._restore(unpack(saved.after_a_batch) | {"lists": lists}, arguments)
        return _Fetcher(self._plain_fetcher(*arguments), self)

    def _restore(self, saved: dict[str, Any], arguments: tuple[Any, ...]) -> None:
        """First load again what has changed the objects.

        That makes the generators which are made on first use. It also fills a cache, so that a
        restored number such as that of the open shard does not stand there alone.
        """
        self._changed_by = saved.get("changed_by", {})
        if self._is_stream and (self._changed_by or saved["lists"]):
            next(iter(self._dataset), None)
        else:
            batches = {repr(indices): indices for indices in self._changed_by.values()}
            for indices in batches.values():
                if indices is not None:
                    self._plain_fetcher(*arguments).fetch(indices)
        self._reachable.search()
        self._reachable.set_scalars(saved.get("numbers", {}))
        lists = self._lists()
        for path, name, packed in saved["lists"]:
            lists.get((path, name), [])[:] = unpack(packed)
        self._reachable.set_states(saved)
        self._numbers = self._reachable.scalars(_NUMBERS)


class _Fetcher:
    """It stands in for torch's, for one pass."""

    def __init__(self, fetcher: Any, worker: InWorker) -> None:
        self._fetcher, self._worker = fetcher, worker
        self._has_ended = False

    def fetch(self, indices: object) -> Delivery:
        if self._has_ended:
            raise StopIteration
        try:
            batch = self._fetcher.fetch(indices)
        except StopIteration:
            if not isinstance(self._fetcher.dataset, IterableDataset):
                raise
            self._has_ended = True  # A stream may count its epoch, or draw, after its last sample.
            return self._worker.deliver(None, indices, is_end=True)
        return self._worker.deliver(batch, indices)


class DrawsInWorker:
    """For a loader that cannot carry its workers' generators, this shows whether they are used.

    Its methods take the place of the loader's `worker_init_fn` and `collate_fn`.
    """

    def __init__(self, init: Callable[[int], None] | None, collate: Callable[[Any], Any]) -> None:
        self._init, self._collate = init, collate
        self._are_saved = False
        self._has_drawn = torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()  # type: ignore[no-untyped-call]

    @property
    def has_drawn(self) -> bool:
        return bool(self._has_drawn)

    def init(self, worker: int) -> None:
        if self._init:
            self._init(worker)
        info = get_worker_info()
        assert info
        self._generators = Generators({"dataset": info.dataset, "collate_fn": self._collate})
        self._stateful: Any = info.dataset if hasattr(info.dataset, "state_dict") else None
        # What such a data set draws as its pass begins, it may seed or save by itself.
        self._at_start = self._digest() if self._stateful is None else None

    def collate(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if self._at_start is None:
            self._at_start = self._digest()
        elif not (self.has_drawn or self._are_saved) and self._digest() != self._at_start:
            self._are_saved = self._is_in_the_state_dict()
            if not self._are_saved:  # The flag is all workers', so none may clear it.
                self._has_drawn.fill_(True)
        return batch

    def _digest(self) -> int | None:
        """A data set with a state of its own is trusted with its own generators."""
        states = self._generators.states()
        return digest_of(states if self._stateful is None else states["global"])

    def _is_in_the_state_dict(self) -> bool:
        """If the global generators are, that changes with them."""
        if self._stateful is None:
            return False
        before = digest_of(self._stateful.state_dict())
        with self._generators.preserved():
            random.random(), np.random.rand(), torch.rand((), device="cpu")
            return digest_of(self._stateful.state_dict()) != before
