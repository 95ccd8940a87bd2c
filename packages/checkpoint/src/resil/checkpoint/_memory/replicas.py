"""Find the tensors that should be the same on all ranks and are not. One copy would lose them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from resil.checkpoint._peers import Peers
from resil.checkpoint._state.checksums import checksum
from resil.checkpoint._state.state import State, Tensors
from resil.checkpoint._state.tree import Json, Where, key_of, without_aliases
from resil.core.ipc.remarks import log_once


def checksum_with_names(
    tensors: Tensors, read: Callable[[Tensors], Iterable[torch.Tensor]] = dict.values
) -> int:
    """`read` may give a tensor on the CPU in pieces, which changes nothing."""
    shapes = [(where, tensor.shape) for where, tensor in tensors.items()]
    return checksum(read(without_aliases(tensors)), shapes)


def set_apart_what_differs(state: State, replicated: Tensors, peers: Peers) -> None:
    """From now on each rank keeps its own copy of those tensors. All ranks call this."""

    def checksums() -> Json:
        return [(w, checksum_with_names({w: tensor})) for w, tensor in replicated.items()]

    def differing(ranks: list[Json]) -> list[Where]:
        found = [{(tuple(where), digest) for where, digest in pairs} for pairs in ranks]
        return sorted({w for w, _ in set.union(*found) - set.intersection(*found)}, key=str)

    wheres = [tuple(where) for where in peers.agree(checksums, differing)]
    state.differing.update(wheres)
    ours = (where for where in wheres if where in replicated)
    weights = [where for where in ours if state.must_be_finite(where, replicated[where])]
    if weights and peers.rank == 0:
        more = f" and {len(weights) - 1} more tensors" if weights[1:] else ""
        log_once(
            f"the ranks differ in {key_of(weights[0])}{more}, so each rank's own is kept. If "
            "they should be replicas, that is a bug in the script or a faulty GPU"
        )


def checksums_by_entry(replicated: Tensors) -> dict[str, int]:
    entries: dict[str, Tensors] = {}
    for where in sorted(replicated, key=str):
        entries.setdefault(str(where[0]), {})[where] = replicated[where]
    return {name: checksum_with_names(tensors) for name, tensors in entries.items()}
