"""Load the newest state that is whole on every rank, from memory or from disk."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from resil.checkpoint._disk.directory import Directory
from resil.checkpoint._disk.reading import Reader
from resil.checkpoint._disk.stored import (
    StoredCheckpoint,
    damage_in_share,
    list_checkpoints,
    open_checkpoint,
)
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


def restore_newest(
    state: State, directory: Directory, snapshots: Snapshots, peers: Peers
) -> Restored:
    snapshot = snapshots.choose()
    names = peers.agree(
        lambda: None, lambda _: [s.path.name for s in list_checkpoints(directory.path)]
    )
    damages = []
    for name in reversed(names):
        stored = open_checkpoint(directory.path / name)
        if snapshot and snapshot.step - snapshot.saved_since >= stored.step:
            break
        try:
            _load(state, stored, peers)
        except DamageError as error:
            damages.append(str(error))
            directory.damaged.add(name)
            if peers.rank == 0:
                _log.warning("passing over step %d, which is damaged: %s", stored.step, error)
        else:
            snapshots.carry_on_from(None)
            return Restored(stored.step, "disk", short_path(stored.path))
    if snapshot:

        def load_snapshot() -> None:
            with _fitting(f"the snapshot of step {snapshot.step}"):
                snapshots.restore(snapshot)

        peers.agree(load_snapshot)
        snapshots.carry_on_from(snapshot)
        return Restored(snapshot.step, "memory", "a snapshot in memory")
    if damages:
        raise CheckpointError(
            f"no checkpoint in {short_path(directory.path)} can be read (the newest: "
            f"{damages[0]}); to start from zero, move them away"
        )
    peers.agree(
        lambda: bool(state.capture())
    )  # what cannot be saved is refused now, not in an hour
    snapshots.carry_on_from(None)
    return Restored(0, "nothing")


def _load(state: State, stored: StoredCheckpoint, peers: Peers) -> None:
    def verify() -> None:
        if damage := damage_in_share(stored, peers.rank, peers.size, verify=True):
            # Rank 0 has listed it. An older one in its place would hide a node with another disk.
            if not stored.path.exists():
                raise CheckpointError(
                    f"cannot see {short_path(stored.path)}; all nodes must share that directory"
                )
            raise DamageError(damage)

    peers.agree(verify)
    same_world = stored.world_size == peers.size
    loaded = []

    def read() -> None:
        reader = Reader(stored.path, peers.rank % stored.world_size)
        structure = reader.structure()
        with _fitting(short_path(stored.path)):
            loaded.append(state.prepare(structure, is_new_rank=peers.rank >= stored.world_size))
        reader.fill(loaded[0].targets)
        if peers.rank == 0 and (
            unused := [name for name in structure if name not in state.entries]
        ):
            _log.warning("not in state, so not restored or saved again: %s", ", ".join(unused))

    def apply() -> None:
        with _fitting(short_path(stored.path)):
            state.apply(loaded[0], same_world=same_world)

    peers.agree(read)
    peers.agree(apply)
    if not same_world and peers.rank == 0:
        _log.warning(
            "step %d was saved by %d ranks, and there are %d now. The model and the optimizer are "
            "exact. Loaders start their epoch again; a new rank keeps its own generators, and "
            "takes another rank's buffers and per-rank state",
            stored.step,
            stored.world_size,
            peers.size,
        )


@contextmanager
def _fitting(source: str) -> Iterator[None]:
    try:
        yield
    except MisfitError as error:
        raise CheckpointError(
            f"{source} does not fit the state: {error}. Undo the change, or use another directory"
        ) from error.__cause__
