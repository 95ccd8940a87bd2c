"""Put a snapshot together from the parts that the ranks hold. All of them make the same calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from resil.checkpoint._memory.choice import Held, Source, Whole, whole_snapshots
from resil.checkpoint._memory.part import Header, Part
from resil.checkpoint._memory.snapshot_memory import SnapshotMemory
from resil.checkpoint._peers import Peers
from resil.checkpoint._state.tree import Json, overlay

Parts = Mapping[str, Part]


class Snapshot(NamedTuple):
    """A whole snapshot, as one holder needs to know it."""

    header: Header
    sources: dict[int, Source]  # These are the ranks that this holder has a part for, or is.
    guessed_ranks: list[int]  # The light state of these comes from an early part.


def listing(parts: Parts) -> list[tuple[str, Header, Json]]:
    found = ((file, part, part.header) for file, part in list(parts.items()))
    return [
        (file, header, None if header.is_complete else part.text().get("marks"))
        for file, part, header in found
        if header
    ]


def held_in(listings: list[Any]) -> list[Held]:
    return [Held.from_json((holder, *row)) for holder, rows in enumerate(listings) for row in rows]


def find(parts: Parts, peers: Peers, is_wanted: Callable[[Header], bool]) -> Snapshot | None:
    """Return the newest whole snapshot of those that are wanted. Rank 0's `is_wanted` counts."""

    def choose(listings: list[Any]) -> list[Json]:
        wholes = (each for each in whole_snapshots(held_in(listings)) if is_wanted(each.header))
        whole = next(wholes, None)
        return _for_each_holder(whole, peers.size) if whole else [None] * peers.size

    if not (answer := peers.assign(lambda: listing(parts), choose)):
        return None
    header, sources, guessed = answer
    return Snapshot(Header(*header), {r: Source.from_json(each) for r, each in sources}, guessed)


def complete(snapshot: Snapshot, parts: Parts, peers: Peers) -> None:
    """Give each light part the structure that it lacks, so that it needs only the heavy tensors."""
    sources, ours = snapshot.sources.items(), peers.rank

    def lend() -> dict[str, Json]:
        lent = {}
        for light, heavy, lender, _ in snapshot.sources.values():
            for each in (heavy, lender) if not light.header.is_complete else ():
                if each and each.holder == ours and _key(each) not in lent:
                    lent[_key(each)] = parts[each.file].text()["structure"]
        wanted = (
            each for _, s in sources if s.light.holder == ours for each in (s.heavy, s.lender)
        )
        return {"lent": lent, "wanted": [_key(each) for each in wanted if each]}

    def pass_on(offers: list[Json]) -> list[Json]:
        lent = {key: each for offer in offers for key, each in offer["lent"].items()}
        return [{key: lent[key] for key in offer["wanted"] if key in lent} for offer in offers]

    def amend() -> None:
        for _, (light, heavy, lender, borrowed) in sources:
            if light.holder == ours and heavy and not light.header.is_complete:
                structure = parts[light.file].text()["structure"]
                structure |= {name: received[_key(lender)][name] for name in borrowed if lender}
                for name, whole in received[_key(heavy)].items():
                    structure[name] = overlay(whole, structure[name])
                serial, step = snapshot.header.serial, snapshot.header.step
                header = light.header._replace(serial=serial, step=step, kind="light")
                parts[light.file].amend(header._replace(is_complete=True), structure=structure)

    received = peers.assign(lend, pass_on)
    peers.agree(amend)


def fetch(
    snapshot: Snapshot, memory: SnapshotMemory, peers: Peers, undo: ExitStack
) -> tuple[Part, Part]:
    """Bring each rank its own two parts, and return ours. The world must be of the same size."""
    ours: dict[str, Part] = {}
    for rank, source in sorted(snapshot.sources.items()):  # One order for all avoids a deadlock.
        for lane, held in (("light", source.light), ("heavy", source.heavy)):
            assert held
            if held.holder == peers.rank != rank:
                _hand_over(memory.parts[held.file], rank, peers)
            elif rank == peers.rank:
                nearby = held.holder != rank and _open_nearby(held, peers, undo)
                ours[lane] = nearby or _bring(held, memory, lane, snapshot, peers)
    return ours["light"], ours["heavy"]


def _hand_over(part: Part, rank: int, peers: Peers) -> None:
    peers.send(rank, {"address": part.address})
    if not peers.receive(rank)["has_opened"]:
        peers.send(rank, {"header": part.header})
        part.send(partial(peers.send_bytes, rank))


def _open_nearby(held: Held, peers: Peers, undo: ExitStack) -> Part | None:
    """Replicated weights are read where they lie, as one copy of them serves a whole node."""
    address = peers.receive(held.holder)["address"]
    if part := Part.at(address) if held.header.is_replicated else None:
        undo.callback(part.close)
    peers.send(held.holder, {"has_opened": bool(part)})
    return part


def _bring(held: Held, memory: SnapshotMemory, lane: str, whole: Snapshot, peers: Peers) -> Part:
    """A part must end up in its own lane, as the others are overwritten within two steps."""
    parts = memory.lane(lane)
    if held.holder == peers.rank and memory.parts[held.file] in parts:
        return memory.parts[held.file]
    # After a change of ranks, a part here may still be wanted by the rank that it was made for.
    target = min(
        parts, key=lambda each: bool(each.header and each.header.name == whole.header.name)
    )
    if held.holder == peers.rank:
        source, pieces = memory.parts[held.file], list[memoryview]()
        assert source.header
        source.send(pieces.append)
        target.receive(source.header, lambda into: into.__setitem__(slice(None), pieces.pop(0)))
    else:
        header = Header(*peers.receive(held.holder)["header"])
        target.receive(header, partial(peers.receive_bytes, held.holder))
    return target


def _for_each_holder(whole: Whole, holders: int) -> list[Json]:
    concerned: list[list[Json]] = [[] for _ in range(holders)]
    for rank, source in enumerate(whole.sources):
        held = [each and each._replace(marks=None) for each in source[:3]]
        for holder in {rank, *(each.holder for each in held if each)}:
            if holder < holders:
                concerned[holder].append((rank, [*held, source.borrowed]))
    guessed = [rank for rank, source in enumerate(whole.sources) if source.lender]
    return [(whole.header, sources, guessed) for sources in concerned]


def _key(held: Held) -> str:
    return f"{held.holder}/{held.file}"
