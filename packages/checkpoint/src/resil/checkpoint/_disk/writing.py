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

from resil.checkpoint._disk.stored import Checksum
from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._state.state import RESERVED
from resil.checkpoint._state.tree import Json, Where, dtype_named, join, key_of

_TENSOR = object()
_MOST_PLAIN_KEYS = 1000


class Piece(NamedTuple):
    """A tensor, a shard of one, or (with no dtype) a plain value. Ranks exchange it as JSON."""

    key: str
    where: Sequence[str | int]
    dtype: str | None = None
    whole: Sequence[int] = ()
    offsets: Sequence[int] = ()
    sizes: Sequence[int] = ()

    def as_item(self) -> planner.WriteItem:
        if self.dtype is None:
            index = metadata.MetadataIndex(self.key)
            return planner.WriteItem(index, planner.WriteItemType.BYTE_IO)
        chunk = metadata.ChunkStorageMetadata(torch.Size(self.offsets), torch.Size(self.sizes))
        properties = metadata.TensorProperties(dtype_named(self.dtype))
        data = planner.TensorWriteData(chunk, properties, torch.Size(self.whole))
        index = metadata.MetadataIndex(self.key, self.offsets)
        return planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)


def rank_key(rank: int, key: str) -> str:
    """Return the key of a per-rank value. Rank 0 keeps the plain key, which stock torch reads."""
    return f"{RESERVED}.rank-{rank}.{key}" if rank else key


def structure_key(rank: int) -> str:
    return f"{RESERVED}.structure-{rank}"


def structure_piece(rank: int, structure: Mapping[str, Json]) -> tuple[Piece, torch.Tensor]:
    text = torch.frombuffer(bytearray(json.dumps(structure).encode()), dtype=torch.uint8)
    key = structure_key(rank)
    return Piece(key, (key,), "uint8", [len(text)], [0], [len(text)]), text


def plain_pieces(structure: Mapping[str, Json], taken: set[str]) -> Iterator[tuple[Piece, Any]]:
    """Yield the plain values for stock torch to read. resil reads them from the structure."""

    def walk(value: Any, where: Where) -> Iterator[tuple[Piece, Any]]:
        if isinstance(value, Mapping) and not _is_table(value):
            for key, item in value.items():
                yield from walk(item, (*where, str(key)))
        elif isinstance(value, list | tuple) and _has_branches(value):
            for index, item in enumerate(value):
                yield from walk(item, (*where, index))
        elif value is not _TENSOR and (key := key_of(where)) not in taken:
            taken.add(key)
            yield Piece(key, where), value

    placeholder: Any = _TENSOR
    for name, each in structure.items():
        yield from walk(join(each, (name,), lambda *_: placeholder, portable=True), (name,))


def choose_writers(offers: Sequence[Sequence[Piece]]) -> list[list[int]]:
    """Choose the pieces that each rank writes, so that one which several hold is written once."""
    holders: dict[tuple[str, tuple[int, ...], tuple[int, ...]], list[tuple[int, int]]] = {}
    missing: dict[str, int] = {}
    for rank, pieces in enumerate(offers):
        for index, piece in enumerate(pieces):
            missing.setdefault(piece.key, math.prod(piece.whole))
            if math.prod(piece.sizes) or not math.prod(piece.whole):  # Skip an empty shard.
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
    """Write and sync this rank's file, and return its report for `write_metadata`."""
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
    """Write `.metadata` from the ranks' reports, and return the checksums of all files."""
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


def _is_table(mapping: Mapping[Any, Any]) -> bool:
    """torch takes a millisecond and a kilobyte for each value, so a long dict is kept as one."""
    return len(mapping) > _MOST_PLAIN_KEYS and not any(map(_has_branches, mapping.values()))


def _has_branches(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_branches, value))
    return value is _TENSOR or isinstance(value, Mapping)


class _Writer(dcp.FileSystemWriter):
    def __init__(self, path: Path) -> None:
        super().__init__(path, per_thread_copy_ahead=0)  # The tensors have already left the GPU.

    def storage_meta(self) -> metadata.StorageMeta:
        return metadata.StorageMeta()  # The default would record the draft's temporary path.


class _Source:
    """Stands in for a SavePlanner, of which a writer calls only this method."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def resolve_data(self, item: planner.WriteItem) -> Any:
        value = self._values[item.index.fqn]
        if item.tensor_data:
            return value
        data = io.BytesIO()
        torch.save(value, data)
        return data
