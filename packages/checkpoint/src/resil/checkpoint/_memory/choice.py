"""Find the snapshots that are whole, among the buffers that all ranks hold. It is pure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from resil.checkpoint._memory.buffer import Header


class Held(NamedTuple):
    """A buffer, and where it is."""

    holder: int
    file: str
    header: Header

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Held:
        return cls(fields[0], fields[1], Header(*fields[2]))


class Whole(NamedTuple):
    own: list[Held]  # There is one for each rank.
    shares: list[list[Held]]  # For each share of the replicated state, these hold it.

    @property
    def header(self) -> Header:
        return self.own[0].header


def whole_snapshots(held: Sequence[Held]) -> Iterator[Whole]:
    """Yield them newest first."""
    by_snapshot: dict[object, list[Held]] = defaultdict(list)
    for buffer in held:
        by_snapshot[buffer.header.name, buffer.header.step].append(buffer)
    for buffers in sorted(by_snapshot.values(), key=_age, reverse=True):
        ranked = sorted(buffers, key=_preference)
        own = {buffer.header.rank: buffer for buffer in ranked if buffer.header.kind != "shared"}
        if len(own) < buffers[0].header.world_size:
            continue
        if len({buffer.header.replicas for buffer in own.values()}) > 1:
            continue  # The ranks have copied shares of tensors that were not the same.
        # A share is written to disk along with some rank's own buffer, by the holder of that.
        writers = {buffer.holder for buffer in own.values()}
        shares = _all_shares([buffer for buffer in buffers if buffer.holder in writers])
        if shares or not own[0].header.share_count:
            yield Whole([own[rank] for rank in sorted(own)], shares)


def _all_shares(buffers: Sequence[Held]) -> list[list[Held]]:
    """Nodes with as many ranks divide the state alike, so their shares can be mixed."""
    by_count: dict[int, dict[int, list[Held]]] = defaultdict(lambda: defaultdict(list))
    for buffer in buffers:
        if buffer.header.kind == "shared":
            by_count[buffer.header.share_count][buffer.header.share].append(buffer)
    for count, shares in by_count.items():
        if len(shares) == count:
            return [shares[index] for index in range(count)]
    return []


def _preference(buffer: Held) -> tuple[bool, bool]:
    return not buffer.header.is_copy, buffer.holder == buffer.header.rank


def _age(buffers: list[Held]) -> tuple[int, int]:
    return buffers[0].header.step, buffers[0].header.serial
