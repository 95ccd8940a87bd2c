"""Write a checkpoint in torch.distributed.checkpoint's format, through its storage writer.

`dcp.save` would do the same steps, but over the script's process group, and from live tensors.
"""

import dataclasses
import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import default_planner, filesystem, metadata, planner, storage
from torch.distributed.tensor import DTensor

from resil.checkpoint._disk.stored import Checksum
from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._state.state import RESERVED
from resil.checkpoint._state.tree import Json, Where, dtype_named, join, key_of

_TENSOR = object()


class Piece(NamedTuple):
    """A tensor, a shard of one, or with no dtype a plain value. It travels as JSON."""

    key: str
    where: Sequence[str | int]
    dtype: str | None = None
    whole: Sequence[int] = ()
    offsets: Sequence[int] = ()
    sizes: Sequence[int] = ()

    @classmethod
    def of(cls, key: str, where: Where, tensor: torch.Tensor) -> "Piece":
        offsets, sizes = [0] * tensor.ndim, list(tensor.shape)
        if isinstance(tensor, DTensor):
            (item,) = default_planner.create_default_local_save_plan({key: tensor}, False).items
            assert item.tensor_data
            offsets, sizes = (
                list(item.tensor_data.chunk.offsets),
                list(item.tensor_data.chunk.sizes),
            )
        dtype = str(tensor.dtype).removeprefix("torch.")
        return cls(key, where, dtype, list(tensor.shape), offsets, sizes)

    def as_item(self) -> planner.WriteItem:
        if self.dtype is None:
            return planner.WriteItem(
                metadata.MetadataIndex(self.key), planner.WriteItemType.BYTE_IO
            )
        chunk = metadata.ChunkStorageMetadata(torch.Size(self.offsets), torch.Size(self.sizes))
        properties = metadata.TensorProperties(dtype_named(self.dtype))
        data = planner.TensorWriteData(chunk, properties, torch.Size(self.whole))
        index = metadata.MetadataIndex(self.key, self.offsets)
        return planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)


def rank_key(rank: int, key: str) -> str:
    """Rank 0's own values have the plain key, where stock torch looks for them."""
    return f"{RESERVED}.rank-{rank}.{key}" if rank else key


def structure_key(rank: int) -> str:
    return f"{RESERVED}.structure-{rank}"


def structure_piece(rank: int, structure: Mapping[str, Json]) -> tuple[Piece, torch.Tensor]:
    text = torch.frombuffer(bytearray(json.dumps(structure).encode()), dtype=torch.uint8)
    return Piece.of(structure_key(rank), (structure_key(rank),), text), text


def plain_pieces(name: str, structure: Json) -> Iterator[tuple[Piece, Any]]:
    """Plain values as stock torch expects them. resil reads them from the structure instead."""

    def walk(value: Any, where: Where) -> Iterator[tuple[Piece, Any]]:
        if isinstance(value, Mapping):
            for key, item in value.items():
                yield from walk(item, (*where, str(key)))
        elif isinstance(value, list | tuple) and _has_branches(value):
            for index, item in enumerate(value):
                yield from walk(item, (*where, index))
        elif value is not _TENSOR:
            yield Piece(key_of(where), where), value

    placeholder: Any = _TENSOR
    return walk(join(structure, (name,), lambda *_: placeholder, portable=True), (name,))


def choose_writers(offers: Sequence[Sequence[Piece]]) -> list[list[int]]:
    """For each rank, which of its pieces to write: one that several hold is written once."""
    holders: dict[tuple[str, tuple[int, ...], tuple[int, ...]], list[tuple[int, int]]] = {}
    missing: dict[str, int] = {}
    for rank, pieces in enumerate(offers):
        for index, piece in enumerate(pieces):
            missing.setdefault(piece.key, math.prod(piece.whole))
            if math.prod(piece.sizes) or not math.prod(piece.whole):  # an empty shard adds nothing
                place = (piece.key, tuple(piece.offsets), tuple(piece.sizes))
                holders.setdefault(place, []).append((rank, index))
    chosen: list[list[int]] = [[] for _ in offers]
    loads = [0] * len(offers)
    for (key, _, sizes), candidates in holders.items():
        if len({rank for rank, _ in candidates}) < len(candidates):
            raise CheckpointError(f"two values in state have the name {key}; rename one")
        rank, index = min(candidates, key=lambda candidate: loads[candidate[0]])
        chosen[rank].append(index)
        loads[rank] += math.prod(sizes)
        missing[key] -= math.prod(sizes)
    if uncovered := [key for key, count in missing.items() if count]:
        raise CheckpointError(f"the ranks' parts of {uncovered[0]} do not make one whole tensor")
    return chosen


def write_pieces(draft: Path, rank: int, pieces: Sequence[Piece], values: Sequence[Any]) -> Json:
    """Write and sync this rank's file. The result is its report to `write_metadata`."""
    writer = _Writer(draft)
    plan = planner.SavePlan([piece.as_item() for piece in pieces])
    plan = writer.prepare_global_plan([planner.SavePlan([])] * rank + [plan])[rank]
    source: Any = _Source({piece.key: value for piece, value in zip(pieces, values, strict=True)})
    written = {r.index.fqn: r.storage_data for r in writer.write_data(plan, source).wait()}
    name = written[pieces[0].key].relative_path
    return {
        "file": name,
        "checksum": Checksum.of(draft / name),
        "pieces": [(p, written[p.key].offset, written[p.key].length) for p in pieces],
    }


def write_metadata(draft: Path, reports: Sequence[Json]) -> dict[str, Checksum]:
    """Returns the checksums of all files."""
    plans, results, places = [], [], {}
    for report in reports:
        items = []
        for fields, offset, length in report["pieces"]:
            piece = Piece(*fields)
            items.append(piece.as_item())
            places[piece.key] = tuple(piece.where)
            stored_at = filesystem._StorageInfo(report["file"], offset, length)
            results.append(storage.WriteResult(items[-1].index, length, stored_at))
        plans.append(planner.SavePlan(items))
    _, whole = default_planner.create_default_global_save_plan(plans)
    _Writer(draft).finish(dataclasses.replace(whole, planner_data=places), [results])
    files = {report["file"]: Checksum(*report["checksum"]) for report in reports}
    return {".metadata": Checksum.of(draft / ".metadata"), **files}


def _has_branches(items: Sequence[Any]) -> bool:
    return any(
        item is _TENSOR
        or isinstance(item, Mapping)
        or (isinstance(item, list | tuple) and _has_branches(item))
        for item in items
    )


class _Writer(dcp.FileSystemWriter):
    def __init__(self, path: Path) -> None:
        super().__init__(path, per_thread_copy_ahead=0)  # the tensors have left the GPU already

    def storage_meta(self) -> metadata.StorageMeta:
        return metadata.StorageMeta()  # without the draft's path


class _Source:
    """The one method of a SavePlanner that a writer calls."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def resolve_data(self, item: planner.WriteItem) -> Any:
        value = self._values[item.index.fqn]
        if item.tensor_data:
            return value
        data = io.BytesIO()
        torch.save(value, data)
        return data
