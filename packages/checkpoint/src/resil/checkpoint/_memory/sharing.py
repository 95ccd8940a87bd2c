"""Divide the state that all ranks have among them, so that each byte is copied only once."""

from __future__ import annotations

import heapq
import os
from collections import defaultdict
from contextlib import closing

from resil.checkpoint._memory.buffer import SnapshotBuffer
from resil.checkpoint._peers import Peers
from resil.checkpoint._state.state import Tensors
from resil.checkpoint._state.tree import Json, Where
from resil.core.system.files import anonymous_file


def ranks_on_our_node(peers: Peers) -> list[int]:
    """Return the ranks that share one copy. A rank in a container of its own shares with nobody."""

    def group(offers: list[Json]) -> list[Json]:
        nodes = defaultdict(list)
        for rank, (node, address) in enumerate(offers):
            nodes[node].append((rank, address))
        return [nodes[node] for node, _ in offers]

    def can_open_all() -> bool:
        opened = [SnapshotBuffer.at(address) for _, address in neighbours]
        for buffer in filter(None, opened):
            buffer.close()
        return all(opened)

    node = f"{os.uname().nodename} {os.environ.get('GROUP_RANK')}"
    with closing(SnapshotBuffer(anonymous_file("resil-probe"))) as probe:
        neighbours = peers.assign(lambda: (node, probe.address), group)
        can_share = peers.agree(can_open_all, all)
    return [rank for rank, _ in neighbours] if can_share else [peers.rank]


def share_of(replicated: Tensors, index: int, count: int) -> Tensors:
    """Return one of `count` shares of about the same size. All ranks compute the same division."""
    if count == 1:
        return replicated
    aliases: dict[object, list[Where]] = defaultdict(list)  # Tied weights stay together.
    for where, tensor in replicated.items():
        aliases[tensor.data_ptr() or id(tensor), tensor.nbytes].append(where)
    loads, ours = [(0, share) for share in range(count)], set()
    for wheres in sorted(aliases.values(), key=lambda w: (-replicated[w[0]].nbytes, str(w[0]))):
        load, share = loads[0]
        heapq.heapreplace(loads, (load + replicated[wheres[0]].nbytes, share))
        if share == index:
            ours.update(wheres)
    return {where: tensor for where, tensor in replicated.items() if where in ours}
