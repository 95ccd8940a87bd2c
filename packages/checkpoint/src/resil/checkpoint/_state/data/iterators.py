"""Have a plain DataLoader's iterators record their passes, and begin one in the middle.

Only this module uses the DataLoader's internals, and tests/checkpoint/state/test_loader.py pins
them. No public interface can make a chosen worker load the first batch.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from typing import Any

from torch.utils.data import DataLoader, dataloader

from resil.checkpoint._state.data.passes import Pass
from resil.checkpoint._state.data.reachable import Generators, storable_states
from resil.checkpoint._state.data.sampler_state import SamplerState, warn_once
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


class Tracker:
    """It holds no reference to the loader: with a cycle, the workers would be stopped late."""

    def __init__(self, loader: Any, sampler_state: SamplerState) -> None:
        self.sampler_state = sampler_state
        self.newest: Pass | None = None
        self.loads_ahead = False  # Someone between the loader and the loop holds a batch back.
        self._next: tuple[dict[str, Any], bool] | None = None
        if has_workers_waiting(loader):
            warn_once(
                "a loader's persistent workers were started before resil saw it, and are replaced "
                "with ones that draw other random numbers; make the Checkpointer first"
            )
        self.end_workers(loader)
        override(loader, "_get_iterator", self._make_iterator)

    @staticmethod
    def can_track(loader: Any) -> bool:
        return getattr(type(loader), "_get_iterator", None) is DataLoader._get_iterator

    @staticmethod
    def end_workers(loader: Any) -> None:
        loader._iterator = None

    def resume_next(self, state: dict[str, Any], *, is_spent: bool) -> None:
        """Have the next iterator go on from `state`. A spent pass only starts the workers."""
        self._next = state, is_spent

    def new_pass(self, loader: Any, workers: tuple[bytes | None, ...]) -> Pass:
        self.sampler_state.generators.search()
        self.newest = Pass(loader._index_sampler, self.sampler_state, workers)
        return self.newest

    def _make_iterator(self, loader: Any) -> Iterator[Any]:
        pass_ = self.new_pass(loader, (None,) * loader.num_workers)
        if resumed := self._next:
            self._next, pass_.is_closed = None, resumed[1]
            pass_.restore(resumed[0])
        twin = copy.copy(loader)
        vars(twin)["sampler" if loader.batch_sampler is None else "batch_sampler"] = pass_
        if loader.num_workers:
            in_worker = InWorker(loader.worker_init_fn, loader.collate_fn, pass_.latest.workers)
            twin.worker_init_fn, twin.collate_fn = in_worker.init, in_worker.collate
        kind = _WithWorkers if loader.num_workers else _InProcess
        # A pass that is replayed from its start must draw on from the generators of that start.
        skips = pass_.latest.done or pass_.is_closed
        with self.sampler_state.generators.preserved() if skips else nullcontext():
            iterator = kind(twin, self, pass_)
            if skips:
                pass_.begin()
        return iterator


class _Recording(dataloader._BaseDataLoaderIter):
    _tracker: Tracker
    _pass: Pass

    def __next__(self) -> Any:
        generators = self._tracker.sampler_state.generators
        if earlier := self._pass.latest.generators:  # This load was first made before the save.
            with generators.preserved():
                generators.set_states(storable_states(earlier))
                return self._load(earlier)
        return self._load(generators.native_states() if self._tracker.loads_ahead else None)

    def _load(self, generators: Any) -> Any:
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
            batch, worker, its_generators = batch
            workers = (*workers[:worker], its_generators, *workers[worker + 1 :])
        self._pass.note_batch(workers, generators)
        return batch


class _InProcess(_Recording, dataloader._SingleProcessDataLoaderIter):
    def __init__(self, loader: Any, tracker: Tracker, pass_: Pass) -> None:
        self._tracker, self._pass = tracker, pass_
        super().__init__(loader)


class _WithWorkers(_Recording, dataloader._MultiProcessingDataLoaderIter):
    def __init__(self, loader: Any, tracker: Tracker, pass_: Pass) -> None:
        self._tracker, self._pass = tracker, pass_
        self._turns_to_skip = pass_.latest.done % loader.num_workers
        super().__init__(loader)
        self._seen_by_workers = (
            tracker.sampler_state.outlines() if loader.persistent_workers else {}
        )

    def _next_index(self) -> Any:
        """The workers take turns, and each batch must go to the one that had it before."""
        for _ in range(self._turns_to_skip):
            next(self._worker_queue_idx_cycle)
        self._turns_to_skip = 0
        return super()._next_index()  # type: ignore[no-untyped-call]

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if not first_iter:
            if name := self._tracker.sampler_state.changed_in_the_data_set(self._seen_by_workers):
                warn_once(
                    f"persistent workers do not see the change to {name}, but new ones will after "
                    "a resume; leave persistent_workers out"
                )
            old, old.is_closed = self._pass, True
            # Persistent workers draw for the batches that were loaded in vain, too.
            for _ in range(len(old.in_flight)):
                with suppress(Exception):
                    next(self)
            self._pass = self._index_sampler = self._tracker.new_pass(loader, old.latest.workers)
            self._pass.moments["seed"] = old.moments["seed"]
        super()._reset(loader, first_iter)


def has_workers_waiting(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False)) and loader._iterator is not None


def start_workers(loader: Any) -> None:
    """Persistent workers draw their seed only once, and a resumed run must not draw it again."""
    if getattr(loader, "persistent_workers", False) and loader._iterator is None:
        with Generators({"generator": loader.generator}).preserved():
            iter(loader)
