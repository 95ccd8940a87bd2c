"""Put a snapshot together from the buffers that the ranks hold. All of them make the same calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._memory.buffer import Header, SnapshotBuffer
from resil.checkpoint._memory.choice import Held, Whole, whole_snapshots
from resil.checkpoint._memory.snapshot_memory import OWN_SLOT, SnapshotMemory
from resil.checkpoint._peers import Peers
from resil.checkpoint._state.tree import Json
from resil.core.system.files import anonymous_file

Buffers = Mapping[str, SnapshotBuffer]


class Snapshot(NamedTuple):
    """A whole snapshot, as one holder needs to know it."""

    header: Header
    own: dict[int, Held]  # These are the ranks that this holder has a buffer for, or is.
    shares: dict[int, str]  # It has these shares of the replicated state, in these files.
    share_count: int


def listing(buffers: Buffers) -> list[tuple[str, Header]]:
    headers = ((file, buffer.header) for file, buffer in list(buffers.items()))
    return [(file, header) for file, header in headers if header]


def held_in(listings: list[Any]) -> list[Held]:
    return [Held.from_json((holder, *row)) for holder, rows in enumerate(listings) for row in rows]


def find(buffers: Buffers, peers: Peers, is_wanted: Callable[[Header], bool]) -> Snapshot | None:
    """Return the newest whole snapshot of those that are wanted. Rank 0's `is_wanted` counts."""

    def choose(listings: list[Any]) -> list[Json]:
        for whole in whole_snapshots(held_in(listings)):
            if is_wanted(whole.header):
                return _for_each_holder(whole, peers.size)
        return [None] * peers.size

    if not (answer := peers.assign(lambda: listing(buffers), choose)):
        return None
    header, own, shares, share_count = answer
    held = {rank: Held.from_json(fields) for rank, fields in own}
    return Snapshot(Header(*header), held, dict(shares), share_count)


def fetch(
    snapshot: Snapshot, memory: SnapshotMemory, peers: Peers, node: Sequence[int], undo: ExitStack
) -> list[SnapshotBuffer]:
    """Return this rank's own buffer, and then all shares. The world must be of the same size.

    `node` has the ranks whose memory this one can open. The buffers last until `undo` closes.
    """
    for rank, held in sorted(snapshot.own.items()):  # One order for all avoids a deadlock.
        if rank == peers.rank:
            own = _bring_own(held, memory, peers)
        elif held.holder == peers.rank:
            _send(memory.buffers[held.file], rank, peers)
    return [own, *_open_shares(snapshot, memory, peers, node, undo)]


def _bring_own(held: Held, memory: SnapshotMemory, peers: Peers) -> SnapshotBuffer:
    """It must end up in the rank's own slot, as those for copies are soon written over."""
    slot = memory.slot(OWN_SLOT)
    if held.holder == peers.rank and memory.buffers[held.file] in slot:
        return memory.buffers[held.file]
    # After a change of ranks, a buffer here may still be wanted by the rank that it was made for.
    target = min(slot, key=lambda buffer: buffer.is_part_of(held.header.name))
    if held.holder == peers.rank:
        pieces: list[memoryview] = []
        memory.buffers[held.file].send(pieces.append)

        def read_into(view: memoryview) -> None:
            view[:] = pieces.pop(0)

        target.receive(held.header._replace(is_copy=False), read_into)
    else:
        _receive(target, held.holder, peers)
    return target


def _open_shares(
    snapshot: Snapshot, memory: SnapshotMemory, peers: Peers, node: Sequence[int], undo: ExitStack
) -> list[SnapshotBuffer]:
    """A node gets each share that it lacks once, and its ranks read the shares where they lie."""
    if not snapshot.share_count:
        return []
    ours = {share: memory.buffers[file] for share, file in snapshot.shares.items()}
    plan = partial(_plan_transfers, share_count=snapshot.share_count)
    for share, sender, receiver in peers.assign(lambda: (node, list(ours)), plan):
        if sender == peers.rank:
            _send(ours[share], receiver, peers)
        else:
            ours[share] = undo.enter_context(closing(SnapshotBuffer(anonymous_file("resil-share"))))
            _receive(ours[share], sender, peers)

    def offer() -> Json:
        return node, [(share, buffer.address) for share, buffer in ours.items()]

    def pass_on(offers: list[Json]) -> list[Json]:
        return [[pair for rank in ranks for pair in offers[rank][1]] for ranks, _ in offers]

    def open_the_rest() -> None:
        for share, address in addresses:
            if share not in ours:
                if not (buffer := SnapshotBuffer.at(address)):
                    raise CheckpointError("cannot open the snapshot of another rank on this node")
                ours[share] = undo.enter_context(closing(buffer))

    addresses = peers.assign(offer, pass_on)
    peers.agree(open_the_rest)
    return list(ours.values())


def _plan_transfers(holdings: list[Json], share_count: int) -> list[Json]:
    """Give each rank the (share, sender, receiver) that concern it, all in one order."""
    holders = [
        [rank for rank, (_, shares) in enumerate(holdings) if share in shares]
        for share in range(share_count)
    ]
    transfers: list[list[tuple[int, int, int]]] = [[] for _ in holdings]
    for number, node in enumerate(sorted({tuple(node) for node, _ in holdings})):
        for share, senders in enumerate(holders):
            if not any(share in holdings[rank][1] for rank in node):
                sender, receiver = senders[number % len(senders)], node[share % len(node)]
                transfers[sender].append((share, sender, receiver))
                transfers[receiver].append((share, sender, receiver))
    return transfers


def _send(buffer: SnapshotBuffer, rank: int, peers: Peers) -> None:
    peers.send(rank, {"header": buffer.header})
    buffer.send(partial(peers.send_bytes, rank))


def _receive(target: SnapshotBuffer, rank: int, peers: Peers) -> None:
    header = Header(*peers.receive(rank)["header"])._replace(is_copy=False)
    target.receive(header, partial(peers.receive_bytes, rank))


def _for_each_holder(whole: Whole, holders: int) -> list[Json]:
    own: list[list[Json]] = [[] for _ in range(holders)]
    shares: list[list[Json]] = [[] for _ in range(holders)]
    for rank, held in enumerate(whole.own):
        for holder in {rank, held.holder}:
            if holder < holders:
                own[holder].append((rank, held))
    for share, copies in enumerate(whole.shares):
        for held in copies:
            shares[held.holder].append((share, held.file))
    return [(whole.header, *pair, len(whole.shares)) for pair in zip(own, shares, strict=True)]
