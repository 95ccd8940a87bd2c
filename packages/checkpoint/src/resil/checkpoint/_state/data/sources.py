"""What a stream or a sampler draws from and the loop changes, as a replay buffer or priorities.

A pass can be drawn again only from the values that these had at its start. Afterwards they must be
as they were at the save. What only the loader itself changes, that very drawing changes again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from io import IOBase
from typing import Any, NamedTuple

import torch

from resil.checkpoint._errors import UnsavableError
from resil.checkpoint._state.data import copies
from resil.checkpoint._state.data.copies import ARRAYS, CONTAINERS, are_alike
from resil.checkpoint._state.data.item_watch import ItemWatch
from resil.checkpoint._state.data.places import Glances, Place, places_in
from resil.checkpoint._state.data.records import flattened, rebuilt
from resil.checkpoint._state.flaws import Flaws
from resil.checkpoint._state.packing import as_bytes, as_tensor, pack, unpack
from resil.core.ipc.remarks import log_once

Entry = dict[str, Any]

_LEFT_OPEN = (
    "leaves {} open for the next pass, which may read on from there. Set it to None as a pass "
    "ends, and keep the place as a number"
)


class _Moment(NamedTuple):
    """One place at one time."""

    value: Any  # This is the object itself, which may have changed since.
    outline: object
    copy: Any


_ABSENT = _Moment(None, None, None)


class Sources:
    def __init__(self, roots: Mapping[str, object], flaws: Flaws) -> None:
        self._roots = {path: root for path, root in roots.items() if copies.holds_values(root)}
        self._flaws = flaws
        self._first = self._start = {path: _as_built(at.value) for path, at in self._places()}
        self._watches = {path: ItemWatch(first.outline) for path, first in self._first.items()}
        self._restored: dict[str, Entry] = {}
        self._before_rewind: dict[str, tuple[Any, Any]] = {}  # Each has an object and its contents.
        self._glances = Glances(self._roots)
        self.is_empty = not self._roots
        self._at_rest: dict[str, object] = {}  # This pass's first batch has left these outlines.
        self._glanced_after = 0
        self._by_the_loader: set[str] = set()
        self._left_by_the_loader: set[str] = set()  # It has changed these in earlier passes.
        self._reopened: set[str] = set()  # This pass has begun without these open shards.
        self._by_the_loop: set[str] = set()  # It does so in the middle of a pass.
        self._between_passes: set[str] = set()

    def begin_pass(self) -> None:
        self._start = {}
        for path, place in self._places():
            first, outline = self._first.get(path, _ABSENT), copies.outline(place.value)
            is_as_built = place.value is first.value and are_alike(first.outline, outline)
            self._start[path] = first
            if not is_as_built:
                self._start[path] = _Moment(place.value, outline, copies.copy_of(place.value))
                self._watches.setdefault(path, ItemWatch(())).add(outline)
        self._glanced_after, self._at_rest = 0, {}
        self._left_by_the_loader = set(self._by_the_loader)
        self._between_passes |= self._glances.search()

    def before_batch(self, batches_done: int) -> None:
        changed = self._glances.changes()
        if not batches_done:  # Only `iter` has run since the pass began.
            self._by_the_loader |= changed
        elif batches_done == self._glanced_after:
            self._by_the_loop |= changed

    def after_batch(self, batches_done: int) -> None:
        self._by_the_loader |= self._glances.changes()
        if not self._glanced_after:
            self._note_what_is_at_rest()
            self._look_at_open_shards()
        self._glanced_after = batches_done

    def _note_what_is_at_rest(self) -> None:
        """A glance misses a change in place. One before the first batch is the loader's."""
        for path, place in self._places():
            if path in self._start and path not in self._by_the_loader | self._by_the_loop:
                outline = self._start[path].outline
                if are_alike(outline, copies.outline(place.value)):
                    self._at_rest[path] = outline

    def _look_at_open_shards(self) -> None:
        """One that outlasts the first batch may be a mere cache, which only a replay shows."""
        self._reopened = set()
        for path, place in self._places():
            left_open = self._start.get(path, _ABSENT).value
            if path not in self._left_by_the_loader or copies.is_a_value(left_open):
                continue
            if place.value is not left_open:
                self._reopened.add(path)
            # The first batch may have taken the last rows of a file, and opened the next.
            if place.value is left_open or (isinstance(left_open, IOBase) and not left_open.closed):
                log_once(
                    f"a resume may be refused, as {self._flaws.name} {_LEFT_OPEN.format(path)}"
                )

    def state(self, batches_done: int, *, is_in_mid_pass: bool) -> torch.Tensor | None:
        if not is_in_mid_pass:
            self._between_passes |= self._glances.changes()
        elif batches_done and batches_done == self._glanced_after:
            self._by_the_loop |= self._glances.changes()
        the_scripts = self._by_the_loop | (self._between_passes - self._by_the_loader)
        places = dict(self._places())
        entries: dict[str, Entry | None] = {}
        for path, place in places.items():
            first, start = self._first.get(path, _ABSENT), self._start.get(path, _ABSENT)
            outline = copies.outline(place.value)
            if path in self._watches and self._watches[path].has_changed():
                self._flaws.note(
                    f"can reach {path}, whose items are changed in place, and are too many to "
                    "copy for each pass. Put a new item in the old one's place instead"
                )
            in_this_pass = is_in_mid_pass and not are_alike(start.outline, outline)
            if in_this_pass or not (place.is_direct or are_alike(first.outline, outline)):
                entries[path] = self._entry(path, place, start if in_this_pass else None)
        # A reader's number of its open shard must not come back without that shard.
        readers = {_owner_of(path): path for path, entry in entries.items() if entry is None}
        saved: dict[str, Entry] = {}
        for path, entry in entries.items():
            if entry and (path in the_scripts or _owner_of(path) not in readers):
                saved[path] = entry | {"is_the_loops": path in self._by_the_loop}
            elif entry and path in self._by_the_loader and not is_in_mid_pass:
                # No replay would show whether the next pass needs this number.
                problem = _LEFT_OPEN.format(readers[_owner_of(path)])
                log_once(
                    f"a resume between passes will be refused, as {self._flaws.name} {problem}"
                )
                saved[path] = {"problem": problem}
            elif entry:
                self._name(path, places[path], "it may belong to a cache")
        return as_tensor(pack(saved)) if saved else None

    def load(self, state: torch.Tensor | None) -> None:
        self._restored = {} if state is None else unpack(as_bytes(state))
        for path, place in list(self._places()):
            if not (entry := self._restored.get(path)):
                continue
            if "problem" in entry:
                self._flaws.refuse(entry["problem"])
                continue
            (self._by_the_loop if entry["is_the_loops"] else self._between_passes).add(path)
            try:
                present = _packed(place.value)
            except (UnsavableError, RecursionError):
                present = None
            if "start" in entry and entry["start"] is None:
                entry["start"] = present
            if present != entry["now"]:  # Otherwise its items stay the script's own objects.
                is_the_same = place.value is self._first.get(path, _ABSENT).value
                _assign(place, entry["now"], in_place=is_the_same and entry["is_the_first"])

    def rewind(self) -> None:
        """Give them the values from the start of the restored pass, until `put_back`."""
        for path, place in list(self._places()):
            if (entry := self._restored.get(path)) and entry.get("start"):
                in_place = entry["is_the_starts"]
                if path not in self._before_rewind:
                    contents = _contents_of(place.value) if in_place else None
                    self._before_rewind[path] = place.value, contents
                _assign(place, entry["start"], in_place=in_place)

    def put_back(self) -> None:
        for path, place in list(self._places()):
            if path in self._before_rewind:
                place.holder[place.name], contents = self._before_rewind[path]
                if contents is not None:
                    copies.fill(place.value, contents)
        self._before_rewind, self._restored = {}, {}

    def _entry(self, path: str, place: Place, start: _Moment | None) -> Entry | None:
        """It has a `start` if it has changed in this pass. Return None if it cannot be saved."""
        value, first = place.value, self._first.get(path, _ABSENT)
        if path in self._reopened - self._by_the_loop:
            return {}
        # What the loader changes is saved as the pass found it, perhaps with no shard open.
        found = start if start and start is not _ABSENT and path in self._by_the_loader else place
        if not copies.is_a_value(found.value):
            return None
        if path in self._by_the_loader and path in self._by_the_loop:
            self._name(path, place, "both the loop and the loader change it")
            return None
        try:
            if path in self._by_the_loader:
                return {} if place.is_direct else _entry_of_the_loaders(value, first, start)
            entry: Entry = {"now": _packed(value), "is_the_first": value is first.value}
            if start and start is not _ABSENT:
                # Without a true copy, it is as the script builds it, and so as a resume finds it.
                is_true = start is not first or are_alike(start.outline, copies.outline(start.copy))
                entry["start"] = _packed(start.copy) if is_true else None
                entry["is_the_starts"] = value is start.value
        except (UnsavableError, RecursionError) as error:
            self._name(path, place, str(error))
            return None
        return entry

    def _name(self, path: str, place: Place, reason: str) -> None:
        """It is not kept, which is no loss if only the loader or an epoch's set-up changes it."""
        if path in self._by_the_loop:
            self._flaws.note_for_this_pass(
                f"can reach {path}, which the loop changes and which is not kept, as {reason}. "
                "Change it only between passes"
            )
            return
        is_unexplained = path in self._at_rest.keys() - self._by_the_loader - self._between_passes
        if is_unexplained and not are_alike(self._at_rest[path], copies.outline(place.value)):
            self._flaws.note(
                f"can reach {path}, which is changed in place and is not kept, as {reason}. "
                "Assign a new one instead, which shows whether the loop or the loader does so"
            )

    def _places(self) -> Iterator[tuple[str, Place]]:
        return ((path, place) for path, place in places_in(self._roots) if place.is_a_source)


def _entry_of_the_loaders(value: Any, first: _Moment, start: _Moment | None) -> Entry:
    """Drawing the pass again moves it on, so it is saved only as the pass found it."""
    if start is None:
        return {"now": _packed(value), "is_the_first": value is first.value}
    if start is _ABSENT or start is first:
        return {}
    return {"now": _packed(start.copy), "is_the_first": start.value is first.value}


def _as_built(value: Any) -> _Moment:
    """Most of it is data that never changes, so no array is copied."""
    copy = copies.shallow_copy_of(value) if isinstance(value, CONTAINERS) else value
    return _Moment(value, copies.outline(value), copy)


def _contents_of(value: Any) -> Any:
    """Return what `fill` would overwrite."""
    if isinstance(value, (*ARRAYS, tuple)):
        return copies.copy_of(value)
    return copies.shallow_copy_of(value) if isinstance(value, CONTAINERS) else None


def _owner_of(path: str) -> str:
    return path.rpartition(".")[0]


def _packed(value: Any) -> bytes:
    """The outermost container may be of a subclass, as it is filled in place."""
    is_a_container = isinstance(value, CONTAINERS)
    return pack(flattened(copies.shallow_copy_of(value) if is_a_container else value))


def _assign(place: Place, packed: bytes, *, in_place: bool) -> None:
    """The script may hold the old object too. But a place that has moved on must leave it alone."""
    value = rebuilt(unpack(packed))
    if not (in_place and copies.fill(place.value, value)):
        place.holder[place.name] = value
