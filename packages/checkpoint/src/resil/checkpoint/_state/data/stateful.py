"""Make a StatefulDataLoader resume exactly. Its own state_dict leaves gaps.

`iter(loader)` draws from generators, so a resume draws once too often, and a lazy shuffle comes
out differently. Only this module uses torchdata's internals, and
tests/checkpoint/state/test_loader.py pins them.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._state import generators
from resil.checkpoint._state.data.cursor import OLD_ITERATOR
from resil.checkpoint._state.data.iterators import Shape, has_workers_waiting
from resil.checkpoint._state.data.passes import FEWER_BATCHES
from resil.checkpoint._state.data.sampler_state import SamplerState, digest_of
from resil.checkpoint._state.data.workers import DrawsInWorker
from resil.checkpoint._state.data.wrappers import forget_restored_starts
from resil.checkpoint._state.flaws import Flaws
from resil.core.ipc.remarks import log_once


class StatefulCursor:
    is_in_a_pass = False  # The loader has only one iterator, which a new pass replaces.
    is_left = False  # The loader itself holds that iterator.
    open_passes = 0

    def __init__(
        self, loader: Any, plain_iter: Callable[[Any], Iterator[Any]], flaws: Flaws
    ) -> None:
        self._loader: Any = weakref.proxy(loader)
        self._flaws = flaws
        self._draws: DrawsInWorker | None = None
        self._has_former_workers = False
        self._plain_iter = plain_iter
        self._generators_at_start: dict[str, Any] | None = None
        self._reachable = SamplerState(loader, flaws).generators
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._is_rebuilding = self._is_rebuilt = False

    def own_generator_states(self) -> list[Any]:
        return list(map(generators.state_of, self._own_generators()))

    def expect_unused_batch(self) -> bool:
        return False

    @property
    def is_over(self) -> bool:
        return bool(getattr(self._loader._iterator, "_finished", False))

    @property
    def batches_done(self) -> int:
        return int(getattr(self._loader._iterator, "_num_yielded", 0))

    def state(self, *, is_ending: bool, unused: int) -> dict[str, Any]:
        started = self._loader._iterator is not None  # If not, state_dict() would start a pass.
        return {
            "loader": self._loader.state_dict() if started else None,
            "workers": getattr(self._loader._iterator, "_num_workers", 0),
            "is_over": is_ending or self.is_over,
            "generators": self.own_generator_states(),
            "generators_at_start": self._generators_at_start,
        }

    def load(self, state: dict[str, Any]) -> None:
        if (earlier := self._loader._iterator) is not None:
            earlier._next_data = partial(_refuse_and_go_on, weakref.ref(earlier), self._flaws)
        self._loader._iterator, self._loader._initial_iter_for_state_dict = None, False
        self._set_own_generator_states(state["generators"])

    def begin(self, loader: Any) -> Iterator[Any]:
        if self._has_former_workers:
            self._has_former_workers, loader._iterator = False, None
        seeding: AbstractContextManager[None] = nullcontext()
        if (
            self._is_rebuilt
            and forget_restored_starts(self._reachable)
            and has_workers_waiting(loader)
        ):
            # Those have copies of the stream. New ones draw a seed, which an unbroken run does not.
            loader._iterator, seeding = None, self._reachable.preserved()
        self._is_rebuilt, self._generators_at_start = False, self._all_generator_states()
        with seeding, self._watching_the_sampler(), self._watching_the_workers():
            return self._plain_iter(loader)

    def rebuild(self, loader: Any, state: dict[str, Any]) -> Iterator[Any]:
        now, self._generators_at_start = self._all_generator_states(), state["generators_at_start"]
        try:
            self._set_all_generator_states(self._generators_at_start or now)
            loader.load_state_dict(state["loader"])
            self._is_rebuilding = self._is_rebuilt = True
            with (
                self._with_the_workers_of(state),
                self._watching_the_sampler(),
                self._watching_the_workers(),
            ):
                loader._iterator = iterator = loader._get_iterator()
            _mend_the_count(iterator, state.get("done"))
            iterator._finished |= state["is_over"]
            if iterator._finished:  # A stateful sampler must not keep its offset for the next pass.
                next(iterator._sampler_iter, None)
                return iter(())
            if isinstance(indices := iterator._sampler_iter, itertools.islice):
                # Shuffle now. At the next batch, the random generators will be in another state.
                first = list(itertools.islice(indices, 1))
                iterator._sampler_iter = itertools.chain(first, indices)
        except StopIteration:
            raise CheckpointError(FEWER_BATCHES) from None
        finally:
            self._is_rebuilding = False
            self._set_all_generator_states(now)
        loader._initial_iter_for_state_dict = True  # A subclass's `__iter__` then gets this one.
        return self._plain_iter(loader)

    @contextmanager
    def _watching_the_sampler(self) -> Iterator[None]:
        batcher = self._loader.batch_sampler
        if type(batcher).__module__.startswith("torchdata."):
            owner, name = vars(batcher), "sampler"
        else:
            owner, name = vars(self._loader), "sampler" if batcher is None else "batch_sampler"
        if not hasattr(sampler := owner[name], "state_dict") and not self._is_stream:
            owner[name] = _Watched(sampler, self._start_sampler)
        try:
            yield
        finally:
            owner[name] = sampler

    @contextmanager
    def _with_the_workers_of(self, state: dict[str, Any]) -> Iterator[None]:
        """torchdata's state fits only the number of workers that it came from."""
        loader = self._loader
        ours = {name: vars(loader)[name] for name in ("num_workers", "prefetch_factor")}
        if (workers := state.get("workers", loader.num_workers)) != loader.num_workers:
            self._has_former_workers = True
            Shape(workers, None).give_to(loader)
            log_once(f"{self._flaws.name} ends this pass as it began it, with {workers} workers")
        try:
            yield
        finally:
            vars(loader).update(ours)

    @contextmanager
    def _watching_the_workers(self) -> Iterator[None]:
        loader = self._loader
        plain = loader.worker_init_fn, loader.collate_fn
        if loader.num_workers:
            if not self._draws:
                self._draws, flaws = DrawsInWorker(*plain), self._flaws
                note = flaws.note if loader.persistent_workers else flaws.note_for_this_pass
                flaws.keep_looking(partial(_note_draws, self._draws, note))
            loader.worker_init_fn, loader.collate_fn = self._draws.init, self._draws.collate
        try:
            yield
        finally:
            loader.worker_init_fn, loader.collate_fn = plain

    def _start_sampler(self, sampler: Any) -> Iterator[Any]:
        """A resume calls `iter(sampler)` more often, and some samplers shuffle in each call."""
        start, before = self._generators_at_start or {}, self._all_generator_states()
        if self._is_rebuilding and "shuffle" in start:
            self._set_all_generator_states(start["shuffle"])
        indices: Iterator[Any] = iter(sampler)
        is_ours_to_keep = not (self._is_rebuilding or hasattr(indices, "state_dict"))
        if is_ours_to_keep and digest_of(before) != digest_of(self._all_generator_states()):
            start["shuffle"] = before
        return indices

    def _own_generators(self) -> list[Any]:
        """Version 1 saved only those at hand, so they come first."""
        owners = (self._loader, *parts_of(self._loader))
        found = (getattr(owner, "generator", None) for owner in owners)
        at_hand = list(filter(generators.is_generator, found))
        reachable = self._reachable.own.values()
        return at_hand + [generator for generator in reachable if generator not in at_hand]

    def _set_own_generator_states(self, states: list[Any]) -> None:
        for generator, state in zip(self._own_generators(), states, strict=False):
            generators.set_state(generator, state)

    def _all_generator_states(self) -> dict[str, Any]:
        return {"global": generators.global_states(), "own": self.own_generator_states()}

    def _set_all_generator_states(self, states: dict[str, Any]) -> None:
        generators.set_global_states(states["global"])
        self._set_own_generator_states(states["own"])


class _Watched:
    def __init__(self, sampler: Any, start: Callable[[Any], Iterator[Any]]) -> None:
        self._sampler, self._start = sampler, start

    def __iter__(self) -> Iterator[Any]:
        return self._start(self._sampler)

    def __len__(self) -> int:
        return len(self._sampler)


def _mend_the_count(iterator: Any, done: int | None) -> None:
    """torchdata counts twice the batches that it skips in a stream with no state.

    The next resume would then skip twice as many.
    """
    if done is not None and iterator._num_yielded > done:
        if snapshot := getattr(iterator, "_snapshot", None):  # It has one if it has workers.
            snapshot[iterator._SNAPSHOT_STEP] -= iterator._num_yielded - done
        iterator._num_yielded = done


def _note_draws(draws: DrawsInWorker, note: Callable[[str], None]) -> None:
    if draws.has_drawn:
        note(
            "is a StatefulDataLoader whose workers draw random numbers, and it does not save "
            "their generators. Use a plain DataLoader"
        )


def _refuse_and_go_on(reference: Callable[[], Any], flaws: Flaws) -> Any:
    flaws.refuse(OLD_ITERATOR)
    del (iterator := reference())._next_data
    return iterator._next_data()


def parts_of(loader: Any) -> list[Any]:
    inner = getattr(loader.batch_sampler, "sampler", None)
    parts = (loader.sampler, loader.batch_sampler, inner, loader.dataset)
    return list({id(part): part for part in parts if part is not None}.values())
