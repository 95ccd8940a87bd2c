"""Load the newest state that is whole on every rank, from memory or from disk."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from resil.checkpoint._disk import stored
from resil.checkpoint._disk.directory import Directory
from resil.checkpoint._disk.reading import Reader
from resil.checkpoint._errors import CheckpointError, DamageError
from resil.checkpoint._memory.snapshots import Snapshots
from resil.checkpoint._peers import Peers
from resil.checkpoint._state.entries import MisfitError
from resil.checkpoint._state.state import State
from resil.core.text import short_path

_log = logging.getLogger("resil.checkpoint")


class Restored(NamedTuple):
    step: int
    source: Literal["memory", "disk", "nothing"]
    description: str = ""


def restore_newest(state: State, folder: Directory, snapshots: Snapshots, peers: Peers) -> Restored:
    snapshot = snapshots.choose()
    names = peers.from_rank_0(lambda: [s.path.name for s in stored.list_checkpoints(folder.path)])
    damages = []
    for name in reversed(names):
        checkpoint = stored.open_checkpoint(folder.path / name)
        if snapshot and snapshot.step - snapshot.saved_since >= checkpoint.step:
            break
        try:
            _load(state, checkpoint, peers)
        except DamageError as error:
            damages.append(str(error))
            folder.damaged.add(name)
            if peers.rank == 0:
                _log.warning("passing over step %d, which is damaged: %s", checkpoint.step, error)
        else:
            snapshots.carry_on_from(None)
            return Restored(checkpoint.step, "disk", short_path(checkpoint.path))
    if snapshot:

        def load_snapshot() -> None:
            with _fitting(f"the snapshot of step {snapshot.step}"):
                snapshots.restore(snapshot)

        peers.agree(load_snapshot)
        snapshots.carry_on_from(snapshot)
        return Restored(snapshot.step, "memory", "a snapshot in memory")
    if damages:
        raise CheckpointError(
            f"no checkpoint in {short_path(folder.path)} can be read (the newest: "
            f"{damages[0]}); to start from zero, move them away"
        )
    peers.agree(lambda: bool(state.capture()))  # Refuse unsavable state now, not at the first save.
    snapshots.carry_on_from(None)
    return Restored(0, "nothing")


def _load(state: State, checkpoint: stored.StoredCheckpoint, peers: Peers) -> None:
    def verify() -> None:
        if damage := stored.damage_in_share(checkpoint, peers.rank, peers.size, verify=True):
            # Rank 0 sees this checkpoint. Falling back would hide that the disk is not shared.
            if not checkpoint.path.exists():
                raise CheckpointError(
                    f"cannot see {short_path(checkpoint.path)}; all nodes must share that directory"
                )
            raise DamageError(damage)

    peers.agree(verify)
    same_world = checkpoint.world_size == peers.size
    loaded = []

    def read() -> None:
        reader = Reader(checkpoint.path, peers.rank % checkpoint.world_size)
        structure = reader.structure()
        with _fitting(short_path(checkpoint.path)):
            loaded.append(state.prepare(structure, is_new_rank=peers.rank >= checkpoint.world_size))
        reader.fill(loaded[0].targets)
        unused = [name for name in structure if name not in state.entries]
        if unused and peers.rank == 0:
            _log.warning("not in state, so not restored or saved again: %s", ", ".join(unused))

    def apply() -> None:
        with _fitting(short_path(checkpoint.path)):
            state.apply(loaded[0], same_world=same_world)

    peers.agree(read)
    peers.agree(apply)
    if not same_world and peers.rank == 0:
        _log.warning(
            f"step {checkpoint.step} was saved by {checkpoint.world_size} ranks, and there are "
            f"{peers.size} now. The model and the optimizer are exact. Loaders start their epoch "
            "again; a new rank keeps its own generators, and takes another rank's buffers and "
            "per-rank state"
        )


@contextmanager
def _fitting(source: str) -> Iterator[None]:
    try:
        yield
    except MisfitError as error:
        raise CheckpointError(
            f"{source} does not fit the state: {error}. Undo the change, or use another directory"
        ) from error.__cause__
