"""See whether an item of a long container is changed in place, which its outline does not show."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from resil.checkpoint._state.data import copies
from resil.checkpoint._state.data.outlines import digest_of_plain_data


class ItemWatch:
    """A pass may be short and a replay buffer long, so a new pass reads only the new items."""

    def __init__(self, outline: object) -> None:
        self._has_changed = False
        self._begin(outline)

    def add(self, outline: object) -> None:
        if len(self._addresses) > self._most_items:  # Let go of those that the script has dropped.
            self._has_changed = self.has_changed()
            self._begin(outline)
        else:
            self._add(outline)

    def has_changed(self) -> bool:
        are_alike = (copies.are_alike(then, _outline_of(items)) for items, then in self._groups)
        return self._has_changed or not all(are_alike)

    def _begin(self, outline: object) -> None:
        self._addresses: set[int] = set()
        self._groups: list[tuple[list[Any], object]] = []  # Each has items and their outline.
        self._add(outline)
        self._most_items = 2 * len(self._addresses)

    def _add(self, outline: object) -> None:
        while items := [item for unseen in _lists_in(outline) for item in unseen]:
            # Each call of `id` would run the audit hooks.
            by_address = dict(zip(map(object.__hash__, items), items, strict=True))
            new = [by_address[address] for address in by_address.keys() - self._addresses]
            self._addresses.update(by_address)
            outline = _outline_of(new)
            if new:
                self._groups.append((new, outline))


def _outline_of(items: list[Any]) -> object:
    digest = digest_of_plain_data(items)
    return tuple(map(copies.outline, items)) if digest is None else digest


def _lists_in(outline: object) -> Iterator[list[Any]]:
    if type(outline) is list:
        yield outline
    elif type(outline) is tuple:
        for part in outline:
            yield from _lists_in(part)
