"""Find the states that a run could go on from, in memory and on disk, and load one of them."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Literal, NamedTuple

import torch

from resil.checkpoint._disk import stored
from resil.checkpoint._disk.committing import Terms, write_snapshot
from resil.checkpoint._disk.reading import Reader
from resil.checkpoint._disk.saver import record_saved
from resil.checkpoint._errors import CheckpointError, DamageError, UnfitError
from resil.checkpoint._memory import assembly
from resil.checkpoint._memory.assembly import Snapshot
from resil.checkpoint._memory.buffer import Header
from resil.checkpoint._memory.snapshot_memory import OWN_SLOT, SAVE_SLOT, SnapshotMemory
from resil.checkpoint._peers import Peers
from resil.checkpoint._state.entries import MisfitError
from resil.checkpoint._state.state import State, is_ours
from resil.checkpoint._state.tree import Json, local_part
from resil.core.storage.stores import Url
from resil.core.text import short_path

_log = logging.getLogger("resil.checkpoint")


class Source(NamedTuple):
    """A state that a run could go on from. A "native" one is a framework's own checkpoint."""

    kind: Literal["memory", "disk", "native"]
    step: int
    description: str
    flaw: str | None = None  # It cannot be used, for this reason.
    is_suspect: bool = False  # It was saved because an exception ended the job.
    is_superseded: bool = False  # A save has come after this snapshot.
    handle: Snapshot | stored.StoredCheckpoint | None = None


class Found(NamedTuple):
    sources: list[Source]  # Of those with one step and kind, the later was saved later.
    saved_step: int  # This job has saved this step earlier. It is -1 if it has saved none.
    begun_saves: list[int]  # Some rank had begun to save these steps when the workers ended.


class Restorer:
    """All ranks make the same calls."""

    def __init__(
        self, memory: SnapshotMemory, peers: Peers, node: Sequence[int], terms: Terms
    ) -> None:
        self._memory, self._peers, self._node, self._terms = memory, peers, node, terms
        self._folder = terms.directory
        self._is_in_store = isinstance(terms.directory.path, Url)

    def find(self, prefer_step: int | None) -> Found:
        """If there is a snapshot of `prefer_step`, it is offered in place of a newer one."""
        self._write_what_cannot_be_loaded()
        saved_step, saved_serial, begun = self._peers.agree(self._known_saves, _merged)
        sources = self.checkpoints()
        snapshot = self._find_snapshot()
        if snapshot and prefer_step is not None and snapshot.header.step > prefer_step:
            snapshot = self._find_snapshot(prefer_step) or snapshot
        if snapshot:
            step, is_superseded = snapshot.header.step, saved_serial > snapshot.header.serial
            description = "a snapshot in memory"
            sources.append(
                Source("memory", step, description, is_superseded=is_superseded, handle=snapshot)
            )
        return Found(sources, saved_step, begun)

    def checkpoints(self) -> list[Source]:
        """Rank 0's view of the folder counts, and the others must then see what it loads."""

        def look() -> Json:
            found = self._folder.checkpoints()
            return [(one.path.name, one.nonfinite, one.is_suspect) for one in found]

        def open_all() -> None:
            for name, nonfinite, is_suspect in listing:
                checkpoint = stored.open_checkpoint(self._folder.path / name)
                step, description = checkpoint.step, short_path(checkpoint.path)
                flaw = f"{nonfinite} is not finite" if nonfinite else None
                sources.append(
                    Source("disk", step, description, flaw, is_suspect, False, checkpoint)
                )

        sources: list[Source] = []
        listing = self._peers.from_rank_0(look)
        self._peers.agree(open_all)
        return sources

    def load(self, source: Source, state: State, *, is_final: bool, must_be_finite: bool) -> None:
        """Raises DamageError. Unless it `is_final`, more of the state will be loaded later."""
        if isinstance(source.handle, Snapshot):
            self._load_snapshot(source.handle, state)
            return
        assert source.handle
        try:
            self._verify(source.handle, is_final)
            self._load_checkpoint(source.handle, state, is_final, must_be_finite)
        except DamageError:
            self._folder.damaged.add(source.handle.path.name)
            raise

    def _find_snapshot(self, step: int | None = None) -> Snapshot | None:
        def is_wanted(header: Header) -> bool:
            return self._can_load(header) and step in (None, header.step)

        return assembly.find(self._memory.buffers, self._peers, is_wanted)

    def _known_saves(self) -> Json:
        begun, ledger = self._memory.slot(SAVE_SLOT)[0].header, self._memory.ledger
        return ledger.saved_step, ledger.saved_serial, [begun.step] if begun else []

    def _can_load(self, header: Header) -> bool:
        return header.kind != "save" and header.world_size == self._peers.size

    def _write_what_cannot_be_loaded(self) -> None:
        """A save that was cut off and a snapshot of another number of ranks go by way of the disk,
        where each rank reads the share that it needs."""

        def is_wanted(header: Header) -> bool:
            if self._can_load(header) or header.name in tried:
                return False
            return header.step > self._folder.newest_good_step()

        tried: set[tuple[str, int]] = set()
        while snapshot := assembly.find(self._memory.buffers, self._peers, is_wanted):
            tried.add(snapshot.header.name)
            try:
                bad = write_snapshot(snapshot, self._memory.buffers, self._peers, self._terms)
                record_saved(self._memory, snapshot.header, bad)
            except CheckpointError as error:
                self._warn("%s", error)

    def _load_snapshot(self, snapshot: Snapshot, state: State) -> None:
        def load() -> None:
            places = {
                tensor.where: (buffer, tensor.offset)
                for buffer in buffers
                for tensor in buffer.stored()
            }
            with _fitting(f"the snapshot of step {snapshot.header.step}"):
                restoration = state.prepare(buffers[0].text()["structure"])
                with torch.no_grad():
                    for where, target in restoration.targets.items():
                        (buffer, offset), local = places[where], local_part(target)
                        saved = buffer.tensor(offset, local.dtype, local.shape)
                        if (
                            local is target
                            and local.is_cpu
                            and state.entry_at(where).borrows(where)
                        ):
                            local.set_(saved)  # type: ignore[call-overload]
                        else:
                            local.copy_(saved)
                state.apply(restoration)

        with ExitStack() as undo:
            buffers = assembly.fetch(snapshot, self._memory, self._peers, self._node, undo)
            self._peers.agree(load)
        self._memory.keep_only(snapshot.header.name)
        for buffer in self._memory.slot(OWN_SLOT):
            if buffer is not buffers[0]:  # It was made for a rank that this worker is no more.
                buffer.clear()

    def _verify(self, checkpoint: stored.StoredCheckpoint, is_final: bool) -> None:
        def verify() -> None:
            share, folder = (self._peers.rank, self._peers.size), checkpoint.path
            if damage := stored.damage_in_share(checkpoint, *share, verify=not self._is_in_store):
                # Rank 0 sees this checkpoint. Falling back would hide that the disk is not shared.
                if not (isinstance(folder, Url) or folder.exists()):
                    raise CheckpointError(
                        f"cannot see {short_path(folder)}; all nodes must share that directory"
                    )
                raise DamageError(damage)

        if checkpoint.path.name not in self._folder.verified:
            self._peers.agree(verify)
        self._folder.verified = set() if is_final else {checkpoint.path.name}

    def _load_checkpoint(
        self,
        checkpoint: stored.StoredCheckpoint,
        state: State,
        is_final: bool,
        must_be_finite: bool,
    ) -> None:
        peers, loaded = self._peers, []
        same_world = checkpoint.world_size == peers.size

        def read() -> None:
            reader = Reader(checkpoint, peers.rank % checkpoint.world_size)
            structure, is_new_rank = reader.structure(), peers.rank >= checkpoint.world_size
            with _fitting(short_path(checkpoint.path)):
                loaded.append(state.prepare(structure, is_new_rank=is_new_rank))
            reader.fill(loaded[0].targets)
            unused = [name for name in structure if not (name in state.entries or is_ours(name))]
            if unused and is_final:
                self._warn("not in state, so not restored or saved again: %s", ", ".join(unused))
            # A checkpoint of version 1 does not say so itself.
            if must_be_finite and (bad := state.first_nonfinite(loaded[0].targets)):
                raise DamageError(f"{bad} is not finite")

        def apply() -> None:
            with _fitting(short_path(checkpoint.path)):
                state.apply(loaded[0], same_world=same_world)

        peers.agree(read)
        peers.agree(apply)
        if is_final and not same_world:
            self._warn(
                f"step {checkpoint.step} was saved by {checkpoint.world_size} ranks, and there are "
                f"{peers.size} now. The model and the optimizer are exact. A new rank keeps its "
                "own generators, and takes another rank's buffers and per-rank state"
            )

    def _warn(self, message: str, *values: object) -> None:
        if self._peers.rank == 0:
            _log.warning(message, *values)


def _merged(ranks: list[Json]) -> Json:
    steps, serials, begun = zip(*ranks, strict=True)
    return max(steps), max(serials), sorted({step for rank in begun for step in rank})


@contextmanager
def _fitting(source: str) -> Iterator[None]:
    try:
        yield
    except MisfitError as error:
        raise UnfitError(
            f"{source} does not fit the state: {error}. {UnfitError.ADVICE}"
        ) from error.__cause__
