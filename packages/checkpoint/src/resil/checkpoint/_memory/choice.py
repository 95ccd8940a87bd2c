"""Find the snapshots that are whole, among the parts that all ranks hold. It is pure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from resil.checkpoint._memory.part import Header

TENSORS = " (tensors)"  # An entry's tensors have a digest apart, whose name ends in this.


class Held(NamedTuple):
    """A part, and where it is. `marks` are those of `rescue.Marks`, if the part has them."""

    holder: int
    file: str
    header: Header
    marks: dict[str, Any] | None = None

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Held:
        return cls(fields[0], fields[1], Header(*fields[2]), fields[3])


class Source(NamedTuple):
    """Where one rank's state comes from."""

    light: Held
    heavy: Held | None  # A save has no part apart for its weights.
    lender: Held | None = None  # If `light` is an early part, this rank finished the step,
    borrowed: Sequence[str] = ()  # and these entries are taken from it.

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Source:
        light, heavy, lender = (each and Held.from_json(each) for each in fields[:3])
        return cls(light, heavy, lender, fields[3])


class Whole(NamedTuple):
    header: Header  # That of any one of its parts.
    sources: list[Source]  # There is one for each rank.


def whole_snapshots(held: Sequence[Held]) -> Iterator[Whole]:
    """Yield them newest first. A rank's own parts are preferred to copies of them."""
    by_name: dict[object, list[Held]] = defaultdict(list)
    for each in held:
        by_name[each.header.name, each.header.step].append(each)
    early = {(h.header.name, h.header.rank): h for h in held if h.header.kind == "early"}
    groups = ([h for h in parts if h.header.kind != "early"] for parts in by_name.values())
    for parts in sorted(filter(None, groups), key=_age, reverse=True):
        header, lights, heavies = parts[0].header, dict[int, Held](), dict[int, Held]()
        for each in sorted(parts, key=lambda h: (h.holder == h.header.rank, h.header.is_complete)):
            (heavies if each.header.kind == "heavy" else lights)[each.header.rank] = each
        replicas = [each for each in heavies.values() if each.header.is_replicated]
        lender = next((h for h in parts if h.marks and h.marks["early"]), None)
        sources = []
        for rank in range(header.world_size):
            heavy = heavies.get(rank) or (replicas[rank % len(replicas)] if replicas else None)
            if rank in lights and (heavy or header.kind == "save"):
                sources.append(Source(lights[rank], heavy))
            elif heavy and lender and lender.marks:
                ours = early.get(((header.session, lender.marks["after"]), rank))
                if ours and ours.marks and (names := borrow(ours.marks, lender.marks)) is not None:
                    sources.append(Source(ours, heavy, lender, names))
        if len(sources) == header.world_size:
            yield Whole(header, sources)


def borrow(early: dict[str, Any], lender: dict[str, Any]) -> list[str] | None:
    """A rank was lost after its gradients had left, and another has finished the step.

    Return the entries that the lost rank can take from that one, as its early part is right for
    the others. Return None if an entry's state at the end of the step cannot be known.
    """
    borrowed = []
    for name, digest in lender["now"].items():
        ours, theirs = early["now"].get(name), lender["early"].get(name)
        was_alike = ours == theirs and early["before"].get(name) == lender["before"].get(name)
        if ours is not None and digest == theirs and name not in early["unsettled"]:
            continue
        is_alike = ours is None or (was_alike and name not in early["differing"])
        if not is_alike or name.endswith(TENSORS):
            return None
        borrowed.append(name)
    return borrowed


def _age(parts: list[Held]) -> tuple[int, int]:
    return parts[0].header.step, parts[0].header.serial
