"""Make a StatefulDataLoader resume exactly. Its own state_dict leaves three gaps.

It omits the sampler's epoch. `iter(loader)` draws from generators, so a resume draws once too
often, and a lazy shuffle comes out differently. And from a pass's last batch it resumes into an
empty pass. All three are closed in `iter(loader)`, so that the user's loop needs no change.

Only this module uses torchdata's internals, and tests/checkpoint/state/test_loader.py pins them.
"""

import itertools
import logging
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._state import generators

_log = logging.getLogger("resil.checkpoint")

_ATTRIBUTE = "_resil_position"


def is_stateful_loader(value: object) -> bool:
    module = sys.modules.get("torchdata.stateful_dataloader")
    return module is not None and isinstance(value, module.StatefulDataLoader)


class Position:
    """A loader's position in its data. A loader has only one, so get it with `Position.of`."""

    def __init__(self, loader: Any) -> None:
        # With a reference cycle, the loader's processes would be stopped late, at 5 s for each.
        self._loader: Any = weakref.proxy(loader)
        self._plain_iter: Callable[[Any], Iterator[Any]] = type(loader).__iter__
        self._pending: dict[str, Any] | None = None  # A restored state waits here for `iter`.
        self._generators_at_start: dict[str, Any] | None = None
        self._epoch_offset = 0
        self.passes = 0
        self.loop_resumes_its_epoch = False  # If so, a restored pass may rightly be empty.

    @classmethod
    def of(cls, loader: Any) -> "Position":
        if _ATTRIBUTE not in vars(loader):
            vars(loader)[_ATTRIBUTE] = cls(loader)
            # `iter` looks at the class alone, so this loader gets a class of its own.
            kind = type(loader)
            members = {"__iter__": lambda self: vars(self)[_ATTRIBUTE].iterate(self)}
            loader.__class__ = type(kind.__name__, (kind,), members)
        position: Position = vars(loader)[_ATTRIBUTE]
        return position

    @property
    def pass_is_over(self) -> bool:
        if self._pending:
            return bool(self._pending["loader"]["_iterator_finished"])
        return bool(getattr(self._loader._iterator, "_finished", False))

    def sign(self) -> object:
        """Return what changes when the loader moves, or None if more than that can change."""
        iterator, loader = self._loader._iterator, self._loader
        if self._pending or iterator is None or self._own_generators():
            return None
        if hasattr(loader.dataset, "state_dict") and not loader.num_workers:
            return None
        return self.passes, id(iterator), iterator._num_yielded, iterator._finished, self._epoch()

    def set_epoch(self, epoch: int) -> None:
        for each in self._parts():
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    def state_dict(self, *, end_the_pass: bool = False) -> dict[str, Any]:
        started = self._loader._iterator is not None  # If not, state_dict() would start a pass.
        state = self._pending or {
            "loader": self._loader.state_dict() if started else None,
            "passes": self.passes,
            "epoch": self._epoch(),
            "generators": self._own_generator_states(),
            "generators_at_start": self._generators_at_start,
        }
        if end_the_pass and state["loader"]:
            return {**state, "loader": {**state["loader"], "_iterator_finished": True}}
        return state

    def load_state_dict(self, state: dict[str, Any], *, same_world: bool) -> None:
        earlier = None if self._loader._iterator is None else weakref.ref(self._loader._iterator)
        self._loader.load_state_dict({})
        if earlier is not None and earlier() is not None:
            _log.warning(
                "an iterator from before restore() is still in use, and will start its data "
                "again; call iter(loader) after restore()"
            )
        self.passes = state["passes"]
        self._pending = state if same_world and state["loader"] else None
        self._set_own_generator_states(state["generators"])
        if state["epoch"] is not None:
            self.set_epoch(state["epoch"])

    def end_restored_pass(self) -> None:
        self._pending = self._pending and self.state_dict(end_the_pass=True)

    def iterate(self, loader: Any) -> Iterator[Any]:
        return self._resume(loader, self._pending) if self._pending else self._begin_pass(loader)

    def _begin_pass(self, loader: Any) -> Iterator[Any]:
        if self._epoch_offset:
            self.set_epoch((self._epoch() or 0) + self._epoch_offset)
        self.passes += 1
        self._generators_at_start = self._all_generator_states()
        return self._plain_iter(loader)

    def _resume(self, loader: Any, saved: dict[str, Any]) -> Iterator[Any]:
        """Finish the saved pass. This is lazy, so a new pass draws random numbers no earlier."""
        was_over, loops_epoch = self.pass_is_over, self._epoch()
        rest = self._rebuild_iterator(saved)
        offset = (saved["epoch"] or 0) - (loops_epoch or 0)
        if not was_over:
            for batch in rest:
                self._epoch_offset = offset  # The loop may count its epochs from 0 again.
                yield batch
                yield from rest
                return
            if offset > 0 or (offset == 0 and self._loop_shows_its_epoch(saved)):
                self._epoch_offset = offset
                return
        if offset > 0:
            self._epoch_offset = offset + 1
        if loops_epoch is not None:
            self.set_epoch(loops_epoch)
        yield from self._begin_pass(loader)

    def _loop_shows_its_epoch(self, saved: dict[str, Any]) -> bool:
        """Return whether the loop is known to be still in the saved epoch, with no batch left.

        An unchanged epoch number shows that only if the loop ever calls `set_epoch`.
        """
        shuffles = any(getattr(each, "shuffle", False) is True for each in self._parts())
        first_of_many = saved["epoch"] == 0 and saved["passes"] == 1 and shuffles
        return bool(self.loop_resumes_its_epoch or saved["epoch"] or first_of_many)

    def _rebuild_iterator(self, saved: dict[str, Any]) -> Iterator[Any]:
        loader, now = self._loader, self._all_generator_states()
        self._pending, self._generators_at_start = None, saved["generators_at_start"]
        if saved["epoch"] is not None:
            self.set_epoch(saved["epoch"])
        try:
            self._set_all_generator_states(self._generators_at_start or now)
            loader.load_state_dict(saved["loader"])
            loader._iterator = iterator = loader._get_iterator()
            if iterator._finished:  # A stateful sampler must not keep its offset for the next pass.
                next(iterator._sampler_iter, None)
            elif isinstance(indices := iterator._sampler_iter, itertools.islice):
                # Shuffle now. At the next batch, the random generators will be in another state.
                first = list(itertools.islice(indices, 1))
                iterator._sampler_iter = itertools.chain(first, indices)
        except StopIteration:
            raise CheckpointError(
                "the loader has fewer batches than were saved as done; undo the change to its data"
            ) from None
        finally:
            self._set_all_generator_states(now)
        return iterator  # type: ignore[no-any-return]

    def _parts(self) -> list[Any]:
        loader = self._loader
        inner = getattr(loader.batch_sampler, "sampler", None)
        parts = (loader.sampler, loader.batch_sampler, inner, loader.dataset)
        return list({id(part): part for part in parts if part is not None}.values())

    def _epoch(self) -> int | None:
        epochs = (getattr(p, "epoch", None) for p in self._parts() if hasattr(p, "set_epoch"))
        return next((epoch for epoch in epochs if isinstance(epoch, int)), None)

    def _own_generators(self) -> list[Any]:
        found = (getattr(each, "generator", None) for each in (self._loader, *self._parts()))
        return list(filter(generators.is_generator, found))

    def _own_generator_states(self) -> list[Any]:
        return list(map(generators.state_of, self._own_generators()))

    def _set_own_generator_states(self, states: list[Any]) -> None:
        for generator, state in zip(self._own_generators(), states, strict=False):
            generators.set_state(generator, state)

    def _all_generator_states(self) -> dict[str, Any]:
        return {"global": generators.global_states(), "own": self._own_generator_states()}

    def _set_all_generator_states(self, states: dict[str, Any]) -> None:
        generators.set_global_states(states["global"])
        self._set_own_generator_states(states["own"])
