"""Save and restore an iterator that is kept in a variable."""

from __future__ import annotations

import ast
import dis
import itertools
import operator
import re
import types
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from resil.resume._report import MisfitError, refuse
from resil.resume._values.attributes import reduced
from resil.resume._values.feeds import (
    Pass,
    SkipPlan,
    TrackedLoader,
    are_blind,
    inside,
    keeps_batches,
)
from resil.resume._values.scopes import assign, locals_of

_RANGE = type(iter(range(0)))
_MOST_YIELDS = 8
_AFTER_A_WHOLE_YIELD = ("POP_TOP", "STORE_", "UNPACK_", "JUMP_", "YIELD_FROM")
_MAKERS: dict[str, Any] = {
    maker.__name__: maker
    for maker in (iter, reversed, enumerate, zip, map, filter, *vars(itertools).values())
    if callable(maker) and not maker.__name__.startswith(("_", "Builtin"))
}

# A generator was first seen in this pass of its loader.
_first_passes: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def note_first_pass(iterator: Any) -> None:
    if type(iterator) is types.GeneratorType:
        passes = _passes_in(inside(iterator))
        _first_passes.setdefault(iterator, passes[0].number if passes else -1)


def state_of(iterator: Any, encode: Callable[[Any], Any]) -> list[Any] | None:
    """Return None if the iterator cannot be captured."""
    parts = inside(iterator)
    if type(iterator) is types.GeneratorType and not _is_suspended(iterator):
        return ["new" if iterator.gi_frame else "over"]
    if passes := _passes_in(parts):
        (pass_, *others), tracked = passes, passes[0].tracked
        if pass_ is not tracked.current and type(iterator) is Pass:
            return ["over" if pass_.is_over else "replaced"]
        if others or keeps_batches(parts) or pass_ is not tracked.current:
            return None
        whole = 0
        if type(iterator) is types.GeneratorType:
            if _first_passes.get(iterator, -1) < 0:
                _first_passes[iterator] = pass_.number
            whole = pass_.number - _first_passes[iterator]
        loader = encode(tracked.loader) if type(iterator) is Pass else None
        return ["loader", loader, tracked.state(pass_, whole, are_blind(parts))]
    if type(iterator) is types.GeneratorType:
        return _generator_state(iterator, parts[1:], encode)
    return None


def recipe_for(iterator: Any) -> tuple[str, tuple[Any, ...], Any] | None:
    """Return the maker, the arguments and the state of one of Python's own iterators."""
    if type(iterator) is itertools.count:  # From Python 3.14 on, itertools cannot be pickled.
        numbers = re.fullmatch(r"count\(([-+\d.e, ]+)\)", repr(iterator))
        return numbers and ("count", ast.literal_eval(f"{numbers[1]},"), None)
    recipe = reduced(iterator)
    is_listed = recipe and _MAKERS.get(recipe[0].__name__) is recipe[0]
    return (recipe[0].__name__, recipe[1], recipe[2]) if recipe and is_listed else None


def sources_of(iterator: Any) -> list[Any]:
    """Return what an iterator draws from."""
    if type(iterator) is Pass:
        return [iterator.tracked.loader]
    if type(iterator) is types.GeneratorType:
        if not iterator.gi_frame:
            return []
        with locals_of(iterator.gi_frame) as found:
            return list(found.values())
    recipe = recipe_for(iterator)
    return [*recipe[1], recipe[2]] if recipe else []


def remade(maker: str, arguments: tuple[Any, ...], state: Any) -> Any:
    iterator = _MAKERS[maker](*arguments)
    if state is not None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python 3.12 deprecates it for itertools.
            iterator.__setstate__(state)
    return iterator


def restore(state: list[Any], iterator: Any, decode: Callable[[Any], Any], same_world: bool) -> Any:
    """Move an iterator on to where it was, and return it or another in its place."""
    match state:
        case ["over"] if type(iterator) is Pass:
            iterator.source, iterator.is_over = None, True
        case ["replaced"] if type(iterator) is Pass:
            iterator.source = iter(_refuse_a_second_pass, None)
        case ["replaced"]:
            return iter(_refuse_a_second_pass, None)
        case ["over"]:
            getattr(iterator, "close", int)()
            return iter(()) if iterator is None else iterator
        case ["loader", loader, skip_plan]:
            return _fast_forward(
                iterator, decode(loader), SkipPlan(**skip_plan, is_same_world=same_world)
            )
        case ["count", now] if iterator is not None:  # This and the next are of version 1.
            while (at := _count_of(iterator)) is not None and at < now:
                next(iterator)
        case ["sequence", sequence, left]:
            items = decode(sequence)
            iterator = iter(items) if iterator is None else iterator
            _skip(iterator, left)
        case ["frame", line, variables, lefts] if iterator is not None:
            _resume_generator(iterator, line, {k: decode(v) for k, v in variables.items()}, lefts)
        case _ if iterator is None:
            raise MisfitError("an iterator was made by code that does not run again")
    return iterator


def _refuse_a_second_pass() -> None:
    refuse(
        "the loop takes batches from two iterators over one loader, and only the newer one's place "
        "is saved. Give each a loader of its own, and add --fresh"
    )


def _fast_forward(iterator: Any, loader: Any, skip_plan: SkipPlan) -> Any:
    """A generator that has not begun shows its loader only when it first asks for a batch."""
    adopted: list[TrackedLoader] = []
    whole, on_use = skip_plan.passes, TrackedLoader.on_use

    def adopt(tracked: TrackedLoader, has_given: bool = False) -> None:
        if not adopted:
            adopted.append(tracked)
            tracked.skip_plan = skip_plan

    is_of_no_use = (
        type(iterator) is not Pass or iterator.is_over or iterator.tracked.loader is not loader
    )
    if loader is not None and is_of_no_use:
        adopt(TrackedLoader.of(loader) or TrackedLoader(loader))
        iterator = adopted[0].begin_pass(loader)
    if iterator is None:
        raise MisfitError("an iterator was made by code that does not run again")
    if passes := _passes_in(inside(iterator)):
        adopt(passes[0].tracked)
        passes[0].tracked.make_current(passes[0])
    TrackedLoader.on_use = adopt
    try:
        while not (adopted and adopted[0].has_arrived):
            if next(iterator, adopted) is adopted or not adopted:
                raise MisfitError("an iterator does not get to its place in its loader")
    finally:
        TrackedLoader.on_use = on_use
    adopted[0].take_over()
    if type(iterator) is types.GeneratorType and adopted[0].current:
        _first_passes[iterator] = adopted[0].current.number - whole
    return iterator


def _generator_state(
    generator: Any, parts: list[Any], encode: Callable[[Any], Any]
) -> list[Any] | None:
    """Its own `for` loops are out of reach, but for those over a range."""
    frame = generator.gi_frame
    with locals_of(frame) as found:
        variables = dict(found)
    if not frame.f_code.co_name.isidentifier() or any(type(part) is not _RANGE for part in parts):
        return None
    if _waits_in_an_expression(frame):
        return None
    lefts = list(map(operator.length_hint, parts))
    line = frame.f_lineno - frame.f_code.co_firstlineno
    return ["frame", line, {name: encode(value) for name, value in variables.items()}, lefts]


def _waits_in_an_expression(frame: types.FrameType) -> bool:
    """In `total + (yield)`, the first term waits on a stack that Python does not show."""
    steps = dis.get_instructions(frame.f_code)
    later = (step.opname for step in steps if step.offset > frame.f_lasti)
    return not next(name for name in later if name != "RESUME").startswith(_AFTER_A_WHOLE_YIELD)


def _resume_generator(
    generator: Any, line: int, variables: dict[str, Any], lefts: list[int]
) -> None:
    for _ in range(_MOST_YIELDS):
        frame = generator.gi_frame
        if _is_suspended(generator) and frame.f_lineno - frame.f_code.co_firstlineno == line:
            ranges = list(zip(inside(generator)[1:], lefts, strict=False))
            # One that is past its place must end, so that the generator begins it again.
            past = [iterator for iterator, left in ranges if operator.length_hint(iterator) < left]
            for iterator, left in [(iterator, 0) for iterator in past] or ranges:
                _skip(iterator, left)
            if not past:
                assign(frame, variables)
                return
        next(generator, None)
    raise MisfitError(f"the generator {generator.__name__} does not get to where it was")


def _skip(iterator: Any, left: int) -> None:
    if (count := operator.length_hint(iterator) - left) < 0:
        raise MisfitError("an iterator has fewer items than were left in it")
    deque(itertools.islice(iterator, count), 0)


def _is_suspended(generator: Any) -> bool:
    if hasattr(generator, "gi_suspended"):
        return bool(generator.gi_suspended)
    return bool(generator.gi_frame and generator.gi_frame.f_lasti >= 0)  # This is Python 3.10.


def _passes_in(iterators: list[Any]) -> list[Pass]:
    return [iterator for iterator in iterators if type(iterator) is Pass]


def _count_of(counter: Any) -> int | None:
    found = re.fullmatch(r"count\((-?\d+)(, \d+)?\)", repr(counter))
    return int(found[1]) if found else None
