"""Follow every DataLoader, so that an iterator over one can be put back with no batch loaded.

What wraps the iterator, such as `enumerate`, tqdm or a generator of the script's, is fast-forwarded
with a stand-in for each batch. The loader's own `Position` then takes over.

Checkpoints name `Pass` together with this module, so neither can be renamed.
"""

from __future__ import annotations

import gc
import itertools
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from resil.checkpoint.internal import Position, base_of, override
from resil.resume._report import MisfitError
from resil.resume._torch import iterators_have

_ATTRIBUTE = "_resil_feed"
_BLIND = (enumerate, zip, itertools.islice, itertools.count, type(iter(range(0))))
_HOARDING: tuple[type, ...] = (itertools.cycle, type(itertools.tee(())[0]))

Json = dict[str, Any]


@dataclass
class SkipPlan:
    """How to get a loader to where it was."""

    passes: int  # So many whole passes are still to be skipped,
    length: int  # each of this many batches,
    batches: int  # and then so many of the next.
    position: Json
    is_blind: bool  # Nothing looks at the batches on the way, so None can stand in.
    is_same_world: bool


class TrackedLoader:
    # It is told whether a batch was taken.
    on_use: Callable[[TrackedLoader, bool], None] | None = None
    latest_batches: list[Any] | None = None
    everyone: ClassVar[weakref.WeakSet[TrackedLoader]] = weakref.WeakSet()

    def __init__(self, loader: Any) -> None:
        self._loader = weakref.ref(loader)
        self.position = Position.of(loader)
        self.position.loop_resumes_its_epoch = True
        self.passes = self.length = 0
        self.skip_plan: SkipPlan | None = None
        self.stand_in: list[Any] = []
        self._current: Callable[[], Pass | None] = lambda: None
        self._at_rest: tuple[object, Json] | None = None
        vars(loader)[_ATTRIBUTE] = self
        self.everyone.add(self)
        override(loader, "__iter__", self.begin_pass)

    @staticmethod
    def of(loader: Any) -> TrackedLoader | None:
        return vars(loader).get(_ATTRIBUTE)  # type: ignore[no-any-return]

    @property
    def loader(self) -> Any:
        return self._loader()

    @property
    def current(self) -> Pass | None:
        return current if (current := self._current()) and not current.is_over else None

    def parts(self) -> list[object]:
        """The position holds the state of these."""
        base = base_of(self.loader)
        parts = [base.sampler, base.batch_sampler]
        if hasattr(base.dataset, "__iter__"):
            parts.append(base.dataset)
        return parts

    def begin_pass(self, loader: Any) -> Pass:
        if TrackedLoader.on_use:
            TrackedLoader.on_use(self, False)
        self.passes += 1
        if self.skip_plan:
            return self.make_current(Pass(self, None))
        self.position.end_restored_pass()  # The loop may have left it untouched.
        return self.make_current(Pass(self, self.position.iterate(loader)))

    def make_current(self, pass_: Pass) -> Pass:
        self._current = weakref.ref(pass_)
        return pass_

    def state_at_rest(self) -> Json:
        """Return the state of a loader whose last pass will not be taken further."""
        last = self._current()
        sign = self.passes, last and last.batches
        if not self._at_rest or self._at_rest[0] != sign:
            self._at_rest = sign, self.position.state_dict(end_the_pass=True)
        return self._at_rest[1]

    def load_state_at_rest(self, state: Json, is_same_world: bool) -> None:
        if current := self.current:  # If the script still has it, its own state comes next.
            current.source = None
        self.position.load_state_dict(state, same_world=is_same_world)
        self._at_rest = None

    def state(self, pass_: Pass, passes: int, is_blind: bool) -> Json:
        skip_plan = {"passes": passes, "length": self.length, "batches": pass_.batches}
        return {**skip_plan, "position": self.position.state_dict(), "is_blind": is_blind}

    @property
    def has_arrived(self) -> bool:
        skip_plan, current = self.skip_plan, self.current
        return bool(
            skip_plan and current and not skip_plan.passes and current.batches >= skip_plan.batches
        )

    def take_over(self) -> None:
        """The stand-ins have all been given, and the real batches follow."""
        skip_plan, current = self.skip_plan, self.current
        if not (skip_plan and current and self.has_arrived):
            raise MisfitError("a loader did not get to its place, so the loop takes other batches")
        self.skip_plan, self.stand_in = None, []
        self.length = skip_plan.length
        current.source = None
        self.position.load_state_dict(skip_plan.position, same_world=skip_plan.is_same_world)
        current.source = self.position.iterate(self.loader)
        self._at_rest = None


class Pass:
    """What `iter(loader)` returns."""

    def __init__(self, tracked: TrackedLoader, source: Iterator[Any] | None) -> None:
        self.tracked, self.source, self.number = tracked, source, tracked.passes
        self._loader = (
            tracked.loader
        )  # A loader that was made in the `for` line lives only by this.
        self.batches = 0
        self.is_over = False

    def __iter__(self) -> Pass:
        return self

    def __getattr__(self, name: str) -> Any:
        """Some scripts reach into torch's iterator, as for `_shutdown_workers`."""
        if name == "next" and iterators_have(name):  # Old scripts put that name back.
            return self.__next__
        return getattr(getattr(vars(self).get("source"), "_source", None), name)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        tracked = self.tracked
        if TrackedLoader.on_use:
            TrackedLoader.on_use(tracked, False)
        try:
            if tracked.skip_plan:
                batch = self._stand_in(tracked.skip_plan)
            else:
                batch = next(iter(()) if self.source is None else self.source)
        except StopIteration:
            self.is_over, self.source = True, None
            tracked.length = self.batches
            raise
        self.batches += 1
        if TrackedLoader.on_use:
            TrackedLoader.on_use(tracked, True)
        if TrackedLoader.latest_batches is not None and len(TrackedLoader.latest_batches) < 2:
            TrackedLoader.latest_batches.append(batch)
        return batch

    def _stand_in(self, skip_plan: SkipPlan) -> Any:
        tracked = self.tracked
        if skip_plan.passes and self.batches >= skip_plan.length:
            skip_plan.passes -= 1
            raise StopIteration
        if not (skip_plan.is_blind or tracked.stand_in):
            tracked.stand_in = list(itertools.islice(tracked.position.iterate(self._loader), 1))
        return next(iter(tracked.stand_in), None)


def inside(iterator: object) -> list[Any]:
    """Return the iterator and those that it draws from, as far as Python shows them."""
    found, waiting = {id(iterator): iterator}, [iterator]
    while waiting:
        if isinstance(outer := waiting.pop(), Pass):
            continue
        for inner in gc.get_referents(outer):
            is_link = type(inner) is tuple and type(outer) is zip
            is_link |= type(inner) is types.FrameType and type(outer) is types.GeneratorType
            if (is_link or hasattr(type(inner), "__next__")) and id(inner) not in found:
                found[id(inner)] = inner
                waiting.append(inner)
    return [value for value in found.values() if hasattr(type(value), "__next__")]


def keeps_batches(iterators: list[Any]) -> bool:
    """It would hand the stand-ins out again."""
    return any(isinstance(iterator, _HOARDING) for iterator in iterators)


def are_blind(iterators: list[Any]) -> bool:
    def is_bar(iterator: Any) -> bool:
        frame = getattr(iterator, "gi_frame", None)
        return bool(frame and frame.f_globals.get("__name__", "").startswith("tqdm."))

    return all(
        isinstance(iterator, (Pass, *_BLIND)) or is_bar(iterator) or hasattr(iterator, "write")
        for iterator in iterators
    )
