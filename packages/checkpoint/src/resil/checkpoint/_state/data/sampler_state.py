"""The state that a loader's samplers and data set keep to themselves: counters and weights."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from resil.checkpoint._state.data.outlines import fingerprint_of, is_a_row, outline_of
from resil.checkpoint._state.data.reachable import GONE, SCALARS, Generators
from resil.checkpoint._state.flaws import Flaws
from resil.checkpoint._state.packing import pack, unpack
from resil.core import UsageError

_ARRAYS = (np.ndarray, torch.Tensor)
_SEQUENCES = (list, tuple, dict, *_ARRAYS)
_ROOTS = ("sampler", "batch_sampler", "sampler.sampler", "batch_sampler.sampler")
_DATA = ("dataset", "data_source")

Attribute = tuple[str, str]  # These are its owner's path and its name.
Outlines = Mapping[Attribute, object]
Change = tuple[str, str, bytes]  # This is an attribute with its packed value.


class SamplerState:
    """An attribute counts as state once it has changed, so the script's own settings still hold."""

    def __init__(self, loader: Any, flaws: Flaws) -> None:
        self.flaws = flaws
        roots = {"sampler": loader.sampler, "batch_sampler": loader.batch_sampler}
        others = {"generator": loader.generator, "collate_fn": loader.collate_fn}
        self.generators = Generators({**roots, **others, "dataset": loader.dataset})
        self._owners = dict(_with_inner_ones({**roots, "dataset": loader.dataset}))
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self.caches: set[Attribute] = set()  # Loading itself fills these rows of the data set.
        self._fingerprints: dict[Attribute, tuple[object, int]] = {}  # Each has its outline.
        self._second_names = _second_names(self._owners)
        self._first = self.outlines()

    def outlines(self) -> Outlines:
        return {where: self._outline(where, value) for where, value in self._attributes()}

    def row_outlines(self) -> Outlines:
        rows = ((where, value) for where, value in self._attributes() if self._is_row(where, value))
        return {where: self._outline(where, value) for where, value in rows}

    def note_caches(self, before_loading: Outlines) -> None:
        now = self.row_outlines() if before_loading else {}
        self.caches |= {where for where in now if now[where] != before_loading.get(where)}

    def changes(self, since: Outlines | None = None) -> list[Change]:
        """A seed always counts, because a script that sets none gets another at each start."""
        found, earlier = [], self._first if since is None else since
        for where, value in self._attributes():
            is_seed = since is None and "seed" in where[1] and not self._is_map_style(where[0])
            if is_seed or earlier.get(where) != self._outline(where, value):
                with suppress(UsageError):  # A fingerprint or the next replay shows if it mattered.
                    found.append((*where, pack(value)))
        return found

    def changes_in_a_pass(self, at_start: Outlines, *, with_lists: bool) -> list[Change]:
        """A loop may change a sampler's weights, or the data set, in the middle of a pass."""
        kinds = (list, *_ARRAYS) if with_lists else _ARRAYS
        return [
            (path, name, packed)
            for path, name, packed in self.changes(at_start)
            if self._is_map_style(path)
            or (path in _ROOTS and isinstance(vars(self._owners[path])[name], kinds))
        ]

    def changes_by_the_script(self, since: Outlines) -> list[Change]:
        """A data set's rows are left out: a shuffle that is run again has begun from other ones."""
        rows = {where for where, value in self._attributes() if self._is_row(where, value)}
        return [change for change in self.changes(since) if change[:2] not in rows]

    def is_a_samplers_list(self, path: str, name: str) -> bool:
        return path in _ROOTS and isinstance(vars(self._owners[path]).get(name), list)

    @property
    def has_changed_data_set_scalars(self) -> bool:
        return any(
            self._first.get(where) != outline_of(value)
            for where, value in self._attributes()
            if self._is_map_style(where[0]) and type(value) in SCALARS
        )

    def data_set_contents(self) -> dict[str, object]:
        """Outline what a forked worker has its own copy of, apart from scalars."""
        found = {}
        for where, value in self._attributes():
            is_shared = isinstance(value, torch.Tensor) and value.is_shared()  # type: ignore[no-untyped-call]
            if where[0].startswith("dataset") and not (type(value) in SCALARS or is_shared):
                found[".".join(where)] = self._outline(where, value)
        for path, owner in self._owners.items():
            if path.startswith("dataset"):
                found |= {f"{path}.{name}": id(v) for name, v in vars(owner).items() if callable(v)}
        return found

    def fingerprints(self) -> dict[str, int | None]:
        """Describe what is not saved, or not for certain, so that a resume can compare it."""
        found: dict[str, int | None] = {}
        for path, owner in self._owners.items():
            if path in _ROOTS and hasattr(owner, "state_dict"):
                with suppress(Exception):  # Some can be asked only in the middle of a pass.
                    found[f"{path}.state_dict()"] = digest_of(owner.state_dict())
        for where, value in self._attributes():
            # A `datasets` table's lists name its columns, in an order that may come from a set.
            is_arrow = type(self._owners[where[0]]).__module__.startswith("datasets.")
            if self._is_row(where, value) and not is_arrow:
                outline = self._outline(where, value)
                if self._fingerprints.get(where, [None])[0] != outline:
                    self._fingerprints[where] = outline, fingerprint_of(value)
                # With another length the label differs too: the user has added or removed data.
                found[f"{'.'.join(where)} ({len(value):,} items)"] = self._fingerprints[where][1]
        return found

    def without_caches(self, fingerprints: Mapping[str, Any]) -> dict[str, Any]:
        caches = tuple(f"{path}.{name} (" for path, name in self.caches)
        return {label: v for label, v in fingerprints.items() if not label.startswith(caches)}

    def differing(self, saved: Mapping[str, int | None]) -> dict[str, int | None]:
        """Return those of the saved fingerprints that do not hold now."""
        now = self.fingerprints() if saved else {}
        return {label: then for label, then in saved.items() if now.get(label, then) != then}

    def refuse_other_values(self, labels: Iterable[str]) -> None:
        for label in sorted(labels):
            self.flaws.refuse(
                f"has other values in {label} than in the saved run, so other batches would "
                "follow. Seed what makes them, or put it in the Checkpointer's state"
            )

    def set_attributes(self, changes: list[Change]) -> None:
        for path, name, packed in changes:
            if path in self._owners:
                _assign(vars(self._owners[path]), name, unpack(packed))

    def remember_attributes(self) -> Callable[[], None]:
        """Return a function that undoes what is done from now on to a stream's objects."""
        scalars, outlines = self.generators.scalars(SCALARS), self.outlines()
        values = self.changes({})

        def undo() -> None:
            now = self.generators.scalars(SCALARS)
            self.generators.set_scalars({path: dict.fromkeys(now[path], GONE) for path in now})
            self.generators.set_scalars(scalars)
            after = self.outlines()
            self.set_attributes([one for one in values if after.get(one[:2]) != outlines[one[:2]]])

        return undo

    def moment(self, *, with_attributes: bool = True) -> dict[str, Any]:
        return {**self.generators.states(), "attributes": self.changes() if with_attributes else []}

    def go_back_to(self, moment: Mapping[str, Any]) -> None:
        self.set_attributes(moment["attributes"])
        self.generators.set_states(moment)

    def _attributes(self) -> Iterator[tuple[Attribute, Any]]:
        for path, owner in self._owners.items():
            is_map_style = self._is_map_style(path)
            for name, value in vars(owner).items():
                is_state = is_a_row(value) if is_map_style else isinstance(value, _SEQUENCES)
                is_left_out = name in _DATA or (path, name) in self.caches
                is_left_out |= self._second_names.get((path, name)) is value
                if type(value) in SCALARS or (is_state and not is_left_out):
                    yield (path, name), value

    def _outline(self, where: Attribute, value: object) -> object:
        return outline_of(value, is_data=where[0].startswith("dataset"))

    def _is_row(self, where: Attribute, value: object) -> bool:
        return self._is_map_style(where[0]) and type(value) not in SCALARS

    def _is_map_style(self, path: str) -> bool:
        return path.startswith("dataset") and not self._is_stream


def digest_of(value: object) -> int | None:
    """Return None for a batch or an index that is made of objects of the script's own."""
    try:
        return zlib.crc32(pack(value))
    except UsageError:
        return None


def _second_names(owners: Mapping[str, object]) -> dict[Attribute, object]:
    """torchvision's data sets have two names for their longest list, and one look will do."""
    found: dict[Attribute, object] = {}
    for path, owner in owners.items():
        first_names: dict[int, str] = {}
        for name, value in vars(owner).items():
            is_watched = type(value) is list and name not in _DATA
            if is_watched and first_names.setdefault(id(value), name) != name:
                found[path, name] = value
    return found


def _with_inner_ones(roots: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    queue, seen = deque(roots.items()), set[int]()
    while queue:
        path, owner = queue.popleft()
        if id(owner) not in seen and hasattr(owner, "__dict__"):
            seen.add(id(owner))
            yield path, owner
            inner = ("dataset",) if path.startswith("dataset") else ("sampler", "batch_sampler")
            queue.extend((f"{path}.{name}", vars(owner).get(name)) for name in inner)


def _assign(attributes: dict[str, Any], name: str, value: Any) -> None:
    """Assign in place where possible, as a worker or another object may share the old value."""
    old = attributes.get(name)
    if isinstance(old, list) and isinstance(value, list):
        old[:] = value
    elif isinstance(old, torch.Tensor) and getattr(value, "shape", None) == old.shape:
        old.copy_(value)
    else:
        attributes[name] = value
