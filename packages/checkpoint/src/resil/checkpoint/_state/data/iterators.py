"""Have a plain DataLoader's iterators record their passes, and begin one in the middle.

Only this module and `workers` use the DataLoader's internals, and
tests/checkpoint/state/test_loader.py pins them. No public interface can make a chosen worker load
the first batch.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, _DatasetKind, dataloader

from resil.checkpoint._state.data.passes import Pass, Workers
from resil.checkpoint._state.data.reachable import Generators, storable_states
from resil.checkpoint._state.data.sampler_state import SamplerState
from resil.checkpoint._state.data.worker_view import WorkerView
from resil.checkpoint._state.data.workers import InWorker

_PREFIX = "_resil_"


def override(loader: Any, method: str, replacement: Callable[..., Any]) -> None:
    """Give the loader a class of its own, since `iter` looks at the class alone.

    A copy or a pickle of it has the plain class again, and is not tracked.
    """
    kind, attribute = type(loader), _PREFIX + method
    plain = getattr(kind, _PREFIX + "class", kind)

    def call(self: Any) -> Any:  # Lightning makes new loaders of the same class.
        return vars(self).get(attribute, getattr(kind, method))(self)

    def reduce(self: Any, protocol: int) -> Any:
        kept = {name: value for name, value in vars(self).items() if not name.startswith(_PREFIX)}
        return object.__new__, (plain,), {**kept, "_iterator": None}

    vars(loader)[attribute] = replacement
    members = {method: call, "__reduce_ex__": reduce, _PREFIX + "class": plain}
    # accelerate's loaders hide their `__class__` behind a property.
    vars(object)["__class__"].__set__(loader, type(kind.__name__, (kind,), members))


def is_overridden(loader: Any) -> bool:
    return any(name.startswith(_PREFIX) for name in vars(loader))


class Shape(NamedTuple):
    """The settings that decide which of a stream's samples make which batch."""

    workers: int
    batch_size: int | None

    @classmethod
    def of(cls, loader: Any) -> Shape:
        batcher = loader.batch_sampler
        return cls(
            loader.num_workers, batcher.batch_size if type(batcher) is BatchSampler else None
        )

    def give_to(self, loader: Any) -> None:
        settings, batcher = vars(loader), loader.batch_sampler
        settings["num_workers"] = self.workers
        settings["prefetch_factor"] = (loader.prefetch_factor or 2) if self.workers else None
        if self.batch_size and type(batcher) is BatchSampler:
            former = BatchSampler(batcher.sampler, self.batch_size, batcher.drop_last)
            settings["batch_sampler"] = former


class _Resumption(NamedTuple):
    state: dict[str, Any]
    is_spent: bool
    shape: Shape | None  # The saved pass had this one, and must end with it.


class Tracker:
    """It holds no reference to the loader: with a cycle, the workers would be stopped late."""

    def __init__(self, loader: Any, sampler_state: SamplerState) -> None:
        self.sampler_state = sampler_state
        self.newest: Pass | None = None
        self.loads_ahead = False  # Someone between the loader and the loop holds a batch back.
        self.after_skipping: Callable[[], None] = lambda: None
        self._next: _Resumption | None = None
        self._view = WorkerView(loader, sampler_state) if loader.num_workers else None
        self._saved_view: dict[str, Any] | None = None
        self._is_persistent = bool(loader.persistent_workers)
        self.shape = Shape.of(loader)
        self.has_former_shape = False  # The newest iterator is not as the loader would make it.
        if has_workers_waiting(loader):
            sampler_state.flaws.object_to(
                "had started its persistent workers before resil saw it, and new ones draw other "
                "random numbers. Take no batch from it before the Checkpointer or callback has it"
            )
        self.end_workers(loader)
        override(loader, "_get_iterator", self._make_iterator)

    @staticmethod
    def can_track(loader: Any) -> bool:
        return getattr(type(loader), "_get_iterator", None) is DataLoader._get_iterator

    @staticmethod
    def end_workers(loader: Any) -> None:
        loader._iterator = None

    def resume_next(self, state: dict[str, Any], *, is_spent: bool, shape: Shape | None) -> None:
        """Have the next iterator go on from `state`. A spent pass only starts the workers."""
        self._next = _Resumption(state, is_spent, shape)

    def state(self, pass_: Pass, done: int) -> dict[str, Any]:
        self.note_unseen_changes()
        return {**pass_.state(done), "view": self._view.state() if self._view else None}

    def note_unseen_changes(self) -> None:
        if self._view:
            self._view.note_other_changes()

    def new_pass(self, loader: Any, workers: Workers) -> Pass:
        self.sampler_state.generators.search()
        self.newest = Pass(loader._index_sampler, self.sampler_state, workers)
        return self.newest

    def _make_iterator(self, loader: Any) -> Iterator[Any]:
        resumed, self._next, twin = self._next, None, copy.copy(loader)
        self.has_former_shape = bool(resumed and resumed.shape)
        if resumed and resumed.shape:
            resumed.shape.give_to(twin)
        self.shape = Shape.of(twin)
        pass_ = self.new_pass(twin, (None,) * twin.num_workers)
        if resumed:
            pass_.is_closed = resumed.is_spent
            pass_.restore(resumed.state)
        vars(twin)["sampler" if loader.batch_sampler is None else "batch_sampler"] = pass_
        kind = _WithWorkers if twin.num_workers else _InProcess
        self._saved_view = resumed.state.get("view") if resumed else None
        # A pass that is replayed from its start must draw on from the generators of that start.
        skips = pass_.latest.done or pass_.is_closed
        with self.sampler_state.generators.preserved() if skips else nullcontext():
            iterator = kind(twin, self, pass_)
            if skips:
                pass_.begin()
                self.after_skipping()
        return iterator

    def prepare_workers(self, twin: Any, pass_: Pass) -> None:
        """Call this once the data set is as the workers will get it."""
        view = self._view = self._view or WorkerView(twin, self.sampler_state)
        earlier = view.start_workers(self._saved_view) if self._is_persistent else {}
        twin.worker_init_fn = InWorker(twin, pass_.latest.workers, view.known_data, earlier).init


class _Recording(dataloader._BaseDataLoaderIter):
    _tracker: Tracker
    _pass: Pass
    _may_fill_caches = False  # It is true before the first load in this process.

    def __next__(self) -> Any:
        if self._may_fill_caches:
            self._may_fill_caches, sampler_state = False, self._tracker.sampler_state
            rows = sampler_state.row_outlines()
            batch = next(self)
            sampler_state.note_caches(rows)
            return batch
        generators = self._tracker.sampler_state.generators
        if earlier := self._pass.latest.generators:  # This load was first made before the save.
            with generators.preserved():
                generators.set_states(storable_states(earlier))
                return self._load(earlier)
        return self._load(generators.native_states() if self._tracker.loads_ahead else None)

    def _load(self, generators: Any) -> Any:
        while True:
            workers = self._pass.latest.workers
            try:
                batch = super().__next__()
            except StopIteration:
                self._pass.note_end(generators)
                raise
            except Exception:  # A loop may catch this, and go on with the next batch.
                self._pass.note_batch(workers, generators)
                raise
            if workers:
                batch, worker, its_state, is_end = batch
                if its_state.lists is None and (earlier := workers[worker]):
                    its_state = its_state._replace(lists=earlier.lists)
                workers = (*workers[:worker], its_state, *workers[worker + 1 :])
                if is_end:
                    self._num_yielded -= 1  # torch compares this with the stream's length.
                    self._pass.note_workers(workers)
                    continue
            self._pass.note_batch(workers, generators)
            return batch


class _InProcess(_Recording, dataloader._SingleProcessDataLoaderIter):
    def __init__(self, loader: Any, tracker: Tracker, pass_: Pass) -> None:
        self._tracker, self._pass = tracker, pass_
        super().__init__(loader)
        self._may_fill_caches = True


class _WithWorkers(_Recording, dataloader._MultiProcessingDataLoaderIter):
    def __init__(self, loader: Any, tracker: Tracker, pass_: Pass) -> None:
        self._tracker, self._pass = tracker, pass_
        self._turns_to_skip = pass_.latest.done % loader.num_workers
        pass_.set_attributes_of_its_start()
        tracker.prepare_workers(loader, pass_)
        super().__init__(loader)

    def _next_index(self) -> Any:
        """The workers take turns, and each batch must go to the one that had it before."""
        for _ in range(self._turns_to_skip):
            next(self._worker_queue_idx_cycle)
        self._turns_to_skip = 0
        return super()._next_index()  # type: ignore[no-untyped-call]

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if not first_iter:
            self._tracker.note_unseen_changes()
            old, old.is_closed = self._pass, True
            # Persistent workers draw for the batches that were loaded in vain, too.
            for _ in range(len(old.in_flight)):
                with suppress(Exception):
                    next(self)
            self._pass = self._index_sampler = self._tracker.new_pass(loader, old.latest.workers)
            self._pass.moments["seed"] = old.moments["seed"]
        super()._reset(loader, first_iter)


def load_once_more(loader: Any, indices: Any) -> None:
    """Load a batch in this process, for what that does to the data set."""
    is_batched = loader.batch_sampler is not None
    fetcher = _DatasetKind.create_fetcher(  # type: ignore[no-untyped-call]
        loader._dataset_kind, loader.dataset, is_batched, loader.collate_fn, loader.drop_last
    )
    fetcher.fetch(indices)


def has_workers_waiting(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False)) and loader._iterator is not None


def start_workers(loader: Any) -> None:
    """Persistent workers draw their seed only once, and a resumed run must not draw it again."""
    if getattr(loader, "persistent_workers", False) and loader._iterator is None:
        with Generators({"generator": loader.generator}).preserved():
            iter(loader)
