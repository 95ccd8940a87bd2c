"""Save a checkpoint: training waits while the state is copied, and a thread writes the copy."""

import heapq
import logging
import os
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from resil.checkpoint._disk import writing
from resil.checkpoint._disk.directory import Directory
from resil.checkpoint._disk.stored import list_checkpoints
from resil.checkpoint._disk.writing import Piece
from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._memory.arena import Arena, Layout
from resil.checkpoint._peers import Peers
from resil.checkpoint._state.state import State
from resil.checkpoint._state.tree import Json, Where, key_of, local_part
from resil.core.files import anonymous_file
from resil.core.ipc.link import record_event
from resil.core.text import format_duration, short_path

_log = logging.getLogger("resil.checkpoint")

_SAMPLED_VALUES = 8
# The writer starts after this pause, or it would hold the GIL while training waits to go on.
_HEAD_START_S = 0.002
_JOIN_WAIT_S = 5.0
_REPORT_MARGIN_S = 2.0  # This lets a writer time out first, and say which rank it waited for.


@dataclass
class _Copy:
    structure: dict[str, Json]
    pieces: list[Piece] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    # These hold a hash for each entry, of the tensors that should be the same on every rank.
    shapes: dict[str, int] = field(default_factory=dict)
    samples: dict[str, int] = field(default_factory=dict)


class Saver:
    def __init__(self, state: State, directory: Directory, peers: Peers, keep: int) -> None:
        self._state = state
        self._directory = directory
        self._peers = peers
        self._keep = keep
        self._arena = Arena(anonymous_file("resil-save"))
        self._thread: threading.Thread | None = None
        self._failure: CheckpointError | None = None
        self._is_first = True
        self._joined = threading.Event()
        self.may_go_back = False  # Until restore() has run, checkpoints on disk are another run's.
        self.saved_step: int | None = None

    def start(self, step: int, began: float) -> None:
        """Copy the state and start the writer. The caller must `wait` for the last save first."""
        copy: _Copy | Exception
        try:
            copy = self._copy()
        except Exception as error:
            copy = error  # The other ranks must hear of the error, or they would wait for this one.
        blocked_s = time.monotonic() - began
        self._joined.clear()
        # The thread is no daemon, so a script that never calls close() still gets its last save.
        self._thread = threading.Timer(_HEAD_START_S, self._run, (step, copy, blocked_s))
        self._thread.name, self._thread.daemon = "resil-save", False
        self._thread.start()

    def has_all_ranks(self) -> bool:
        """Return whether all ranks have joined the save. One stuck in a collective never does."""
        return not self._thread or self._joined.wait(_JOIN_WAIT_S)

    def wait(self) -> None:
        if self._thread:
            self._thread.join(self._peers.timeout_s + _REPORT_MARGIN_S)
            if self._thread.is_alive():
                raise CheckpointError(
                    f"waited {format_duration(self._peers.timeout_s)} (timeout=) for a save to be "
                    f"written to {short_path(self._directory.path)}; is its file system stuck?"
                )
        failure, self._thread, self._failure = self._failure, None, None
        if failure:
            raise failure

    def close(self) -> None:
        self._arena.unmap()
        os.close(self._arena.fd)
        self._peers.close()

    def _copy(self) -> _Copy:
        rank, capture = self._peers.rank, self._state.capture()
        copy, sources, shared = _Copy(capture.structure), [], {}
        ours = []  # Each item is a tensor that this rank writes, and whether it is the rank's own.
        for where, tensor in capture.tensors.items():
            if isinstance(tensor, DTensor):
                if tensor.device_mesh.get_coordinate() is not None:
                    ours.append((where, self._state.entry_at(where).per_rank))
            elif self._state.entry_at(where).is_per_rank(where):
                ours.append((where, True))
            else:
                shared[where] = tensor
        ours += [(where, False) for where in _our_share(shared, rank, self._peers.size)]
        with torch.no_grad():
            for where, is_own in ours:
                tensor = capture.tensors[where]
                key = writing.rank_key(rank if is_own else 0, key_of(where))
                # Stock torch rebuilds a state from these paths, so only the user's values get one.
                in_state = key == key_of(where) and not self._state.entry_at(where).per_rank
                copy.pieces.append(Piece.of(key, where if in_state else (key,), tensor))
                sources.append(local_part(tensor))
            layout = Layout(sources)
            self._arena.reserve(layout.size)
            copy.values = list(self._arena.copy_in(sources, layout))
            if self._peers.size > 1:
                copy.shapes = _digests(shared, lambda tensor: tensor.shape)
                copy.samples = _digests(shared, _sample) if self._is_first else {}
        self._is_first = False
        return copy

    def _run(self, step: int, copy: _Copy | Exception, blocked_s: float) -> None:
        began, drafts = time.monotonic(), list[Path]()
        try:
            self._write(step, copy, drafts)
        except CheckpointError as error:
            self._failure = CheckpointError(f"could not save step {step}: {error}")
            self._failure.__cause__ = error.__cause__
            for draft in drafts:
                self._directory.discard(draft)
            if self._peers.rank == 0:  # Log the failure now, as only the next call will raise it.
                _log.error("%s", self._failure)
            return
        self.saved_step = step
        if self._peers.rank == 0:
            record_event("save", step=step, blocked_s=blocked_s, write_s=time.monotonic() - began)

    def _write(self, step: int, copy: Any, drafts: list[Path]) -> None:
        peers, directory = self._peers, self._directory

        def offer() -> Json:
            if isinstance(copy, Exception):
                raise copy
            extras = [writing.structure_piece(peers.rank, copy.structure)]
            for name, entry in self._state.entries.items():
                if peers.rank == 0 and not entry.per_rank:
                    extras += writing.plain_pieces(name, copy.structure[name])
            copy.pieces += [piece for piece, _ in extras]
            copy.values += [value for _, value in extras]
            hashes = {"shapes": copy.shapes, "samples": copy.samples}
            return {"step": step, "pieces": copy.pieces, **hashes}

        def plan(offers: list[Json]) -> list[Json]:
            self._check(step, offers)
            chosen = writing.choose_writers([[Piece(*p) for p in o["pieces"]] for o in offers])
            drafts.append(directory.new_draft(step))
            return [(drafts[0].name, indices) for indices in chosen]

        try:
            name, indices = peers.assign(offer, plan)
        finally:
            self._joined.set()
        draft = directory.path / name

        def write() -> Json:
            if not _appears(draft):
                raise CheckpointError(
                    f"cannot see the folder that rank 0 made in {short_path(directory.path)}; "
                    "all nodes must share that directory"
                )
            pieces, values = ([every[i] for i in indices] for every in (copy.pieces, copy.values))
            return writing.write_pieces(draft, peers.rank, pieces, values)

        def commit(reports: list[Json]) -> None:
            path = directory.commit(draft, step, peers.size, writing.write_metadata(draft, reports))
            try:
                directory.prune(path, step, self._keep)
            except OSError as error:
                _log.warning("cannot delete an old checkpoint: %s", error)

        peers.agree(write, commit)

    def _check(self, step: int, offers: list[Json]) -> None:
        ours = offers[0]
        for rank, theirs in enumerate(offers):
            if theirs["step"] != step:
                raise CheckpointError(f"rank {rank} is saving step {theirs['step']} instead")
            if name := _first_difference(ours["shapes"], theirs["shapes"]):
                raise CheckpointError(
                    f"{name!r} has other tensors on rank {rank} than on rank 0; name it in per_rank"
                )
        differing = (_first_difference(ours["samples"], theirs["samples"]) for theirs in offers)
        if name := next(filter(None, differing), None):
            problem = f"{name!r} differs between ranks, but only one copy of each tensor is saved"
            _log.warning("%s; name it in per_rank", problem)
        if not self.may_go_back:
            if self._directory.path.is_dir() and (there := list_checkpoints(self._directory.path)):
                raise CheckpointError(
                    f"{short_path(there[-1].path)} is from an earlier run; call restore() first "
                    "to carry on from it, or use another directory"
                )
            self.may_go_back = True


def _our_share(shared: Mapping[Where, torch.Tensor], rank: int, world_size: int) -> list[Where]:
    """Pick the replicated tensors that this rank writes. All ranks compute the same division."""
    if world_size == 1:
        return list(shared)
    loads, ours = [(0, each) for each in range(world_size)], []
    for where in sorted(shared, key=lambda where: (-shared[where].nbytes, key_of(where))):
        load, writer = loads[0]
        heapq.heapreplace(loads, (load + shared[where].nbytes, writer))
        if writer == rank:
            ours.append(where)
    return ours


def _digests(
    tensors: Mapping[Where, torch.Tensor], of: Callable[[torch.Tensor], object]
) -> dict[str, int]:
    digests: dict[str, int] = defaultdict(int)
    for where, tensor in tensors.items():
        digests[str(where[0])] ^= zlib.crc32(repr((where, tensor.dtype, of(tensor))).encode())
    return digests


def _sample(tensor: torch.Tensor) -> object:
    row = tensor[(0,) * (tensor.ndim - 1)] if tensor.numel() else tensor.flatten()
    return row.reshape(-1)[:_SAMPLED_VALUES].tolist()


def _first_difference(ours: Mapping[str, int], theirs: Mapping[str, int]) -> str | None:
    return next((name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)), None)


def _appears(folder: Path) -> bool:
    """Return whether the folder exists. Listing its parent makes an NFS client look again."""
    return folder.is_dir() or (folder.parent.is_dir() and folder.name in os.listdir(folder.parent))
