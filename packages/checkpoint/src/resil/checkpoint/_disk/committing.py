"""Write parts in memory as one checkpoint, whether they are a save's or a snapshot's."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from resil.checkpoint._disk import stored, writing
from resil.checkpoint._disk.directory import Directory
from resil.checkpoint._disk.writing import Piece
from resil.checkpoint._errors import CheckpointError, OutageError, TakenOverError
from resil.checkpoint._memory import assembly
from resil.checkpoint._memory.part import Part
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


def write_snapshot(
    snapshot: assembly.Snapshot, parts: assembly.Parts, peers: Peers, terms: Terms
) -> str | None:
    """All holders call this together. It returns the first tensor that is not finite, if any."""
    assembly.complete(snapshot, parts, peers)
    ours: dict[int, list[Part]] = {}
    for rank, (light, heavy, *_) in snapshot.sources.items():
        if light.holder == peers.rank:
            ours[rank] = [parts[light.file]]
            # Weights that all ranks share need to be offered only once by each holder.
            if heavy and heavy.holder == peers.rank and heavy.header.rank == rank:
                ours[rank].append(parts[heavy.file])
    return write_parts(snapshot.header.step, lambda: (ours, None), peers, terms)


def write_parts(
    step: int,
    gather: Callable[[], tuple[Mapping[int, Sequence[Part]], Json]],
    peers: Peers,
    terms: Terms,
    check: Callable[[list[Json]], None] = lambda remarks: None,
) -> str | None:
    """`gather` gives this holder's parts by rank, and a remark for rank 0's `check`."""
    directory, drafts, files = terms.directory, list[str](), dict[int, _File]()

    def offer() -> Json:
        parts, remark = gather()
        files.update({rank: _file_of(rank, each) for rank, each in parts.items()})
        return remark, [(rank, file.pieces, file.nonfinite) for rank, file in files.items()]

    def plan(offers: list[Json]) -> list[Json]:
        check([remark for remark, _ in offers])
        by_rank = sorted((each for _, ranks in offers for each in ranks), key=lambda each: each[0])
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
        reports = [report for each in all_reports for report in each]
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
        for each in drafts:
            directory.discard(each)
        kind = type(error) if isinstance(error, OutageError | TakenOverError) else CheckpointError
        raise kind(f"could not save step {step}: {error}") from error.__cause__
    return str(nonfinite) if nonfinite else None


def _file_of(rank: int, parts: Sequence[Part]) -> _File:
    text = parts[0].text()
    structure, per_rank = text["structure"], text["per_rank"]
    specs, pairs = specs_in(structure), [writing.structure_piece(rank, structure)]
    keys, checked, masks = unique_keys(specs), {}, set()
    for part in parts:
        for where, offset, is_per_rank, shard, must_be in part.stored():
            spec = specs[where]
            if spec.shards is not None and shard is None:
                continue  # This rank is outside the tensor's mesh.
            key = writing.rank_key(rank if is_per_rank else 0, keys[where])
            # Stock torch rebuilds a state from these paths, so only the user's values get one.
            path = where if key == key_of(where) and where[0] not in per_rank else (key,)
            offsets, sizes = shard or ([0] * len(spec.shape), spec.shape)
            tensor = part.tensor(offset, dtype_named(spec.dtype), sizes)
            pairs.append((Piece(key, path, spec.dtype, spec.shape, offsets, sizes), tensor))
            if must_be != "anything":
                checked[key_of(where)] = tensor
            if must_be == "no NaN":
                masks.add(key_of(where))
    if rank == 0:
        shared = {name: each for name, each in structure.items() if name not in per_rank}
        pairs += writing.plain_pieces(shared, set(keys.values()))
    return _File([p for p, _ in pairs], [v for _, v in pairs], first_nonfinite(checked, masks))
