"""Write a checkpoint in torch.distributed.checkpoint's format, which stock torch can read.

`dcp.save` would work over the script's process group, and from live tensors. Its writers cannot
divide a tensor between files, and have a checksum only by reading back what they wrote.
"""

import json
import math
import pickle
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import torch
from torch.distributed.checkpoint import default_planner, filesystem, metadata, planner

from resil.checkpoint._disk.directory import Directory
from resil.checkpoint._disk.stored import Checksum
from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._state.state import RESERVED
from resil.checkpoint._state.tree import Json, Where, dtype_named, join, key_of

_TENSOR = object()
_MOST_PLAIN_KEYS = 1000
_SMALL_BYTES = 1 << 16
_DCP_VERSION = "1.0.0"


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
    for name, layout in structure.items():
        yield from walk(join(layout, (name,), lambda *_: placeholder, portable=True), (name,))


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


def write_pieces(
    directory: Directory, draft: str, rank: int, pieces: Sequence[Piece], values: Sequence[Any]
) -> list[Json]:
    """Write this rank's files, and return their reports for `write_metadata`."""
    reports = []
    with directory.writing_into(draft) as create:
        groups = _in_files(list(zip(pieces, values, strict=True)), directory.file_bytes)
        for index, group in enumerate(groups):
            with create(name := f"__{rank}_{index}.distcp") as file:
                stream, places = _Summing(file), []
                for piece, value in group:
                    offset = stream.size
                    torch.save(_alone(value) if piece.dtype else value, stream)  # type: ignore[arg-type]
                    places.append((piece, offset, stream.size - offset))
            reports.append(
                {"file": name, "checksum": (stream.size, stream.crc32), "pieces": places}
            )
    return reports


def write_metadata(
    directory: Directory, draft: str, reports: Sequence[Json]
) -> dict[str, Checksum]:
    """Write `.metadata` from the ranks' reports, and return the checksums of all files."""
    plans, stored_at, places = [], {}, {}
    for report in reports:
        items = []
        for fields, offset, length in report["pieces"]:
            piece = Piece(*fields)
            items.append(piece.as_item())
            places[piece.key] = tuple(piece.where)
            stored_at[items[-1].index] = filesystem._StorageInfo(report["file"], offset, length)
        plans.append(planner.SavePlan(items))
    _, whole = default_planner.create_default_global_save_plan(plans)
    whole.planner_data, whole.storage_data = places, stored_at
    whole.storage_meta, whole.version = metadata.StorageMeta(), _DCP_VERSION
    with directory.writing_into(draft) as create, create(".metadata") as file:
        data = pickle.dumps(whole)
        file.write(data)
    files = {report["file"]: Checksum(*report["checksum"]) for report in reports}
    return {".metadata": Checksum.of(data), **files}


def _is_table(mapping: Mapping[Any, Any]) -> bool:
    """torch takes a millisecond and a kilobyte for each value, so a long dict is kept as one."""
    return len(mapping) > _MOST_PLAIN_KEYS and not any(map(_has_branches, mapping.values()))


def _has_branches(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_branches, value))
    return value is _TENSOR or isinstance(value, Mapping)


def _in_files(pairs: list[tuple[Piece, Any]], most_bytes: float) -> list[list[tuple[Piece, Any]]]:
    """Small pieces stay together, as any rank may need some, and would download their file."""
    if math.isinf(most_bytes):
        return [pairs]
    files: list[list[tuple[Piece, Any]]] = []
    parts = (part for pair in pairs for part in _divided(*pair, most_bytes))
    sized = [(value.nbytes if piece.dtype else 0, (piece, value)) for piece, value in parts]
    for is_small in (True, False):
        room = -1.0
        for size, part in (pair for pair in sized if (pair[0] < _SMALL_BYTES) == is_small):
            if size > room:
                files.append([])
                room = most_bytes
            files[-1].append(part)
            room -= size
    return files


def _divided(piece: Piece, value: Any, most_bytes: float) -> Iterator[tuple[Piece, Any]]:
    """Cut a large tensor into shards, along its first dimensions."""
    if not piece.dtype or value.nbytes <= most_bytes:
        yield piece, value
        return
    dim = next(dim for dim, size in enumerate(piece.sizes) if size > 1)
    rows = max(int(piece.sizes[dim] * most_bytes / value.nbytes), 1)
    for index, shard in enumerate(value.split(rows, dim)):
        offsets = list(piece.offsets)
        offsets[dim] += index * rows
        shard_piece = piece._replace(offsets=offsets, sizes=list(shard.shape))
        yield from _divided(shard_piece, shard, most_bytes)


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """torch.save writes all of the storage that a view is in."""
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


class _Summing:
    """Passes on what is written, and keeps its checksum."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.flush = file, file.flush
        self.size = self.crc32 = 0

    def write(self, data: bytes) -> int:
        self.size, self.crc32 = self.size + len(data), zlib.crc32(data, self.crc32)
        return self._file.write(data)
