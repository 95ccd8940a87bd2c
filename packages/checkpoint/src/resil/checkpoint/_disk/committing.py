"""Write buffers in memory as one checkpoint, whether they are a save's or a snapshot's."""

from __future__ import annotations

import logging
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from resil.checkpoint._disk import stored, writing
from resil.checkpoint._disk.directory import Directory
from resil.checkpoint._disk.writing import Piece
from resil.checkpoint._errors import CheckpointError, OutageError, TakenOverError
from resil.checkpoint._memory import assembly
from resil.checkpoint._memory.buffer import Header, SnapshotBuffer
from resil.checkpoint._peers import Peers
from resil.checkpoint._state.tree import Json, dtype_named, key_of, specs_in, unique_keys
from resil.core.hooks.finite import first_nonfinite
from resil.core.storage.stores import names_in
from resil.core.storage.stores.requests import StoreError

_log = logging.getLogger("resil.checkpoint")


class Terms(NamedTuple):
    directory: Directory
    keep: int
    is_suspect: bool = False  # The state may hold the cause of the exception that ended the job.


class _File(NamedTuple):
    """What could go into one rank's file."""

    pieces: list[Piece]
    values: list[Any]
    nonfinite: str | None


def write_newest_snapshot(
    buffers: assembly.Buffers, peers: Peers, terms: Terms, steps: Container[int]
) -> Header | None:
    """Write the newest finite state in memory of those of `steps`. All holders call this."""
    tried: set[tuple[str, int]] = set()

    def is_wanted(header: Header) -> bool:
        return header.step in steps and header.name not in tried

    while snapshot := assembly.find(buffers, peers, is_wanted):
        tried.add(snapshot.header.name)
        if not write_snapshot(snapshot, buffers, peers, terms):  # A save's copy may be bad.
            return snapshot.header
    return None


def write_snapshot(
    snapshot: assembly.Snapshot, buffers: assembly.Buffers, peers: Peers, terms: Terms
) -> str | None:
    """All holders call this together. It returns the first tensor that is not finite, if any."""
    held_here = ((rank, held) for rank, held in snapshot.own.items() if held.holder == peers.rank)
    ours = {rank: [buffers[held.file]] for rank, held in held_here}
    if snapshot.shares:
        ours[min(ours)] += [buffers[file] for file in snapshot.shares.values()]
    return write_buffers(snapshot.header.step, lambda: (ours, None), peers, terms)


def write_buffers(
    step: int,
    gather: Callable[[], tuple[Mapping[int, Sequence[SnapshotBuffer]], Json]],
    peers: Peers,
    terms: Terms,
    check: Callable[[list[Json]], None] = lambda remarks: None,
) -> str | None:
    """`gather` gives this holder's buffers by rank, and a remark for rank 0's `check`."""
    directory, drafts, files = terms.directory, list[str](), dict[int, _File]()

    def offer() -> Json:
        buffers, remark = gather()
        files.update({rank: _file_of(rank, buffer) for rank, buffer in buffers.items()})
        return remark, [(rank, file.pieces, file.nonfinite) for rank, file in files.items()]

    def plan(offers: list[Json]) -> list[Json]:
        check([remark for remark, _ in offers])
        offered = (share for _, ranks in offers for share in ranks)
        by_rank = sorted(offered, key=lambda share: share[0])
        chosen = writing.choose_writers([[Piece(*p) for p in pieces] for _, pieces, _ in by_rank])
        bad = next((bad for _, _, bad in by_rank if bad), None)
        drafts.append(directory.new_draft(step))
        return [(drafts[0], bad, [chosen[r] for r, *_ in ranks]) for _, ranks in offers]

    def write() -> Json:
        reports = []
        for (rank, file), indices in zip(files.items(), chosen, strict=True):
            pieces, values = [file.pieces[i] for i in indices], [file.values[i] for i in indices]
            reports += writing.write_pieces(directory, draft, rank, pieces, values)
        return reports

    def commit(all_reports: list[Json]) -> Json:
        reports = [report for of_process in all_reports for report in of_process]
        checksums = writing.write_metadata(directory, draft, reports)
        manifest = stored.manifest_text(step, checksums, nonfinite, terms.is_suspect)
        path = directory.commit(draft, step, manifest)
        return path.name, directory.would_prune(stored.open_checkpoint(path), terms.keep)

    def read_back() -> str | None:
        """Nothing is deleted for the sake of a checkpoint that would not load."""
        if not replaces_older:
            return None
        names_in(directory.path)  # Listing the parent makes an NFS client look again.
        checkpoint = stored.open_checkpoint(directory.path / name)
        return stored.damage_in_share(checkpoint, peers.rank, peers.size, verify=True)

    def prune(damages: list[str | None]) -> None:
        if damage := next(filter(None, damages), None):
            directory.damaged.add(name)
            raise CheckpointError(f"it does not read back: {damage}")
        try:
            directory.prune(stored.open_checkpoint(directory.path / name), terms.keep)
        except (OSError, StoreError) as error:
            _log.warning("cannot delete an old checkpoint: %s", error)

    try:
        draft, nonfinite, chosen = peers.assign(offer, plan)
        name, replaces_older = peers.agree(write, commit)
        peers.agree(read_back, prune)
    except CheckpointError as error:
        for unfinished in drafts:
            directory.discard(unfinished)
        kind = type(error) if isinstance(error, OutageError | TakenOverError) else CheckpointError
        raise kind(f"could not save step {step}: {error}") from error.__cause__
    return str(nonfinite) if nonfinite else None


def _file_of(rank: int, buffers: Sequence[SnapshotBuffer]) -> _File:
    text = buffers[0].text()
    structure, per_rank = text["structure"], text["per_rank"]
    specs, pairs = specs_in(structure), [writing.structure_piece(rank, structure)]
    keys, checked, masks = unique_keys(specs), {}, set()
    for buffer in buffers:
        for where, offset, is_per_rank, shard, must_be in buffer.stored():
            spec = specs[where]
            if spec.shards is not None and shard is None:
                continue  # This rank is outside the tensor's mesh.
            key = writing.rank_key(rank if is_per_rank else 0, keys[where])
            # Stock torch rebuilds a state from these paths, so only the user's values get one.
            path = where if key == key_of(where) and where[0] not in per_rank else (key,)
            offsets, sizes = shard or ([0] * len(spec.shape), spec.shape)
            tensor = buffer.tensor(offset, dtype_named(spec.dtype), sizes)
            pairs.append((Piece(key, path, spec.dtype, spec.shape, offsets, sizes), tensor))
            if must_be != "anything":
                checked[key_of(where)] = tensor
            if must_be == "no NaN":
                masks.add(key_of(where))
    if rank == 0:
        shared = {name: layout for name, layout in structure.items() if name not in per_rank}
        pairs += writing.plain_pieces(shared, set(keys.values()))
    return _File([p for p, _ in pairs], [v for _, v in pairs], first_nonfinite(checked, masks))
