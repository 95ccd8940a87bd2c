"""Load the newest finite state that is whole on every rank, from memory or from disk."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

import torch

from resil.checkpoint._disk import stored
from resil.checkpoint._disk.committing import Terms, write_snapshot
from resil.checkpoint._disk.reading import Reader
from resil.checkpoint._disk.saver import note_saved
from resil.checkpoint._errors import CheckpointError, DamageError, UnfitError
from resil.checkpoint._memory import assembly
from resil.checkpoint._memory.assembly import Snapshot
from resil.checkpoint._memory.part import Header
from resil.checkpoint._memory.snapshot_memory import SAVE_LANE, SnapshotMemory
from resil.checkpoint._peers import Peers
from resil.checkpoint._state.entries import MisfitError
from resil.checkpoint._state.state import State, is_ours
from resil.checkpoint._state.tree import local_part
from resil.core.storage.stores import Url
from resil.core.text import short_path

_log = logging.getLogger("resil.checkpoint")


class Restored(NamedTuple):
    step: int
    source: Literal["memory", "disk", "nothing", "elsewhere"]
    description: str = ""
    may_hold_a_cause: bool = False  # It is a snapshot, or was one when an exception ended a job.
    lacks_its_save: bool = False  # A rank had begun to save this step, but not all had.


class Restorer:
    """All ranks make the same calls."""

    def __init__(self, state: State, memory: SnapshotMemory, peers: Peers, terms: Terms) -> None:
        self._state, self._memory, self._peers, self._terms = state, memory, peers, terms
        self._folder = terms.directory
        self._is_in_store = isinstance(terms.directory.path, Url)
        self._flaws: list[str] = []
        self.is_partial = False  # The rest of the state will be restored later.
        self.before_step: int | None = None  # Checkpoints from this step on do not count.

    def restore_step(self, step: int) -> Restored:
        """The snapshots stay, as the script may only want to evaluate that step."""
        checkpoints = self._checkpoints()
        if not (chosen := [each for each in checkpoints if each.step == step]):
            steps = ", ".join(str(each.step) for each in checkpoints[-10:])
            choice = f"choose from {steps}" if steps else "it has no checkpoint at all"
            raise CheckpointError(f"{short_path(self._folder.path)} has no step {step}; {choice}")
        self._load(chosen[-1], must_be_finite=False)
        return Restored(step, "disk", short_path(chosen[-1].path))

    def restore_newest(self, after: int, distrust: bool, rather: int | None = None) -> Restored:
        """Steps up to `after` do not count. With `distrust`, nor do suspect checkpoints."""
        self._finish_what_cannot_be_loaded()
        known = self._peers.agree(self._known_saves, _merged)
        snapshot = assembly.find(self._memory.parts, self._peers, self._can_load)
        if snapshot and snapshot.header.step - 1 == rather:
            older = assembly.find(
                self._memory.parts, self._peers, lambda h: self._can_load(h) and h.step == rather
            )
            snapshot = older or snapshot
        snapshot = snapshot if snapshot and snapshot.header.step > after else None
        # Of a snapshot and a save of one step, the later call counts.
        saved_since = snapshot and known["saved_serial"] > snapshot.header.serial
        checkpoints = self._checkpoints()
        limit = math.inf if self.before_step is None else self.before_step
        for each in reversed([each for each in checkpoints if after < each.step < limit]):
            if snapshot and snapshot.header.step - bool(saved_since) >= each.step:
                break
            if self._try(each, distrust):
                return self._from_disk(each)
        if snapshot:
            restored = self._from_memory(snapshot)
            is_on_disk = any(each.step == restored.step for each in checkpoints)
            return restored._replace(
                lacks_its_save=restored.step in known["begun"] and not is_on_disk
            )
        if after >= 0:
            if self._is_in_store:  # A damaged file shows only once others have been loaded.
                self._refuse_to_start_again(0)
            self._peers.agree(lambda: self._memory.keep_only(None))
            self._memory.note(saved_step=after)
            return Restored(after, "elsewhere")
        self._refuse_to_start_again(0 if checkpoints else known["saved_step"])
        self._peers.agree(lambda: bool(self._state.capture()))  # Refuse unsavable state early.
        self._peers.agree(lambda: self._memory.keep_only(None))
        return Restored(0, "nothing")

    def _known_saves(self) -> dict[str, Any]:
        begun, notes = self._memory.lane(SAVE_LANE)[0].header, self._memory.notes
        saved = {name: notes.get(name, -1) for name in ("saved_step", "saved_serial")}
        return {**saved, "begun": [begun.step] if begun else []}

    def _checkpoints(self) -> list[stored.StoredCheckpoint]:
        folder, found = self._folder, list[stored.StoredCheckpoint]()
        names = self._peers.from_rank_0(lambda: [each.path.name for each in folder.checkpoints()])
        self._peers.agree(
            lambda: found.extend(stored.open_checkpoint(folder.path / n) for n in names)
        )
        return found

    def _can_load(self, header: Header) -> bool:
        return header.kind != "save" and header.world_size == self._peers.size

    def _finish_what_cannot_be_loaded(self) -> None:
        """A save that was cut off and a snapshot of another number of ranks go by way of the disk,
        where each rank reads the share that it needs."""

        def is_wanted(header: Header) -> bool:
            if self._can_load(header) or header.name in tried:
                return False
            return header.step > self._folder.newest_good_step()

        tried: set[tuple[str, int]] = set()
        while snapshot := assembly.find(self._memory.parts, self._peers, is_wanted):
            tried.add(snapshot.header.name)
            try:
                bad = write_snapshot(snapshot, self._memory.parts, self._peers, self._terms)
                note_saved(self._memory, snapshot.header, bad)
            except CheckpointError as error:
                self._say("%s", error)

    def _try(self, checkpoint: stored.StoredCheckpoint, distrust: bool) -> bool:
        step = checkpoint.step
        bad, is_suspect = self._peers.from_rank_0(
            lambda: (checkpoint.nonfinite, checkpoint.is_suspect)
        )
        if distrust and is_suspect:
            self._say("passing over step %d, which may hold the cause of the exception", step)
            return False
        try:
            if bad := bad or self._load(checkpoint, must_be_finite=True):
                self._flaws.append(f"{bad} is not finite in step {step}")
                self._say("passing over step %d, in which %s is not finite", step, bad)
        except DamageError as error:
            self._flaws.append(bad := str(error))
            self._say("passing over step %d, which is damaged: %s", step, error)
        if bad:
            self._folder.damaged.add(checkpoint.path.name)
        return not bad

    def _refuse_to_start_again(self, saved_step: int) -> None:
        folder = short_path(self._folder.path)
        if self._flaws:
            raise CheckpointError(
                f"no checkpoint in {folder} can be read and is finite (the newest: "
                f"{self._flaws[0]}); to start from zero, move them away"
            )
        if saved_step > 0:
            raise CheckpointError(
                f"{folder} had step {saved_step} earlier in this job, and has no checkpoint now; "
                "put it back, or run the command again to start from zero"
            )

    def _from_disk(self, checkpoint: stored.StoredCheckpoint) -> Restored:
        self._peers.agree(lambda: self._memory.keep_only(None))
        self._memory.note(saved_step=checkpoint.step)
        is_suspect = checkpoint.is_suspect
        return Restored(checkpoint.step, "disk", short_path(checkpoint.path), is_suspect)

    def _from_memory(self, snapshot: Snapshot) -> Restored:
        step, memory = snapshot.header.step, self._memory
        assembly.complete(snapshot, memory.parts, self._peers)

        def load() -> None:
            places = {each.where: (part, each.offset) for part in parts for each in part.stored()}
            with _fitting(f"the snapshot of step {step}"):
                restoration = self._state.prepare(parts[0].text()["structure"])
                with torch.no_grad():
                    for where, target in restoration.targets.items():
                        (part, offset), local = places[where], local_part(target)
                        local.copy_(part.tensor(offset, local.dtype, local.shape))
                self._state.apply(restoration)
            memory.keep_only(snapshot.header.name)
            for lane, ours in zip(("light", "heavy"), parts, strict=True):
                for part in memory.lane(lane):
                    if part is not ours:  # It was made for a rank that this worker is no more.
                        part.clear()

        with ExitStack() as undo:
            parts = assembly.fetch(snapshot, memory, self._peers, undo)
            self._peers.agree(load)
        description = "a snapshot in memory"
        if ranks := ", ".join(map(str, snapshot.guessed_ranks)):
            description += f" (rank {ranks} takes its own state from that step's backward pass)"
        return Restored(step, "memory", description, may_hold_a_cause=True)

    def _load(self, checkpoint: stored.StoredCheckpoint, *, must_be_finite: bool) -> str | None:
        """Return a tensor that is not finite. Older checkpoints do not say so themselves."""
        state, peers = self._state, self._peers

        def verify() -> None:
            share, folder = (peers.rank, peers.size), checkpoint.path
            if damage := stored.damage_in_share(checkpoint, *share, verify=not self._is_in_store):
                # Rank 0 sees this checkpoint. Falling back would hide that the disk is not shared.
                if not (isinstance(folder, Url) or folder.exists()):
                    raise CheckpointError(
                        f"cannot see {short_path(checkpoint.path)}; all nodes must share that "
                        "directory"
                    )
                raise DamageError(damage)

        if checkpoint.path.name not in self._folder.verified:
            peers.agree(verify)
        self._folder.verified = {checkpoint.path.name} if self.is_partial else set()
        same_world = checkpoint.world_size == peers.size
        loaded = []

        def read() -> str | None:
            reader = Reader(checkpoint, peers.rank % checkpoint.world_size)
            structure, is_new_rank = reader.structure(), peers.rank >= checkpoint.world_size
            with _fitting(short_path(checkpoint.path)):
                loaded.append(state.prepare(structure, is_new_rank=is_new_rank))
            reader.fill(loaded[0].targets)
            unused = [n for n in structure if n not in state.entries and not is_ours(n)]
            if unused and not self.is_partial:
                self._say("not in state, so not restored or saved again: %s", ", ".join(unused))
            return state.first_nonfinite(loaded[0].targets) if must_be_finite else None

        def apply() -> None:
            with _fitting(short_path(checkpoint.path)):
                state.apply(loaded[0], same_world=same_world)

        if bad := peers.agree(read, lambda found: next(filter(None, found), None)):
            return str(bad)
        peers.agree(apply)
        if not (same_world or self.is_partial):
            self._say(
                f"step {checkpoint.step} was saved by {checkpoint.world_size} ranks, and there are "
                f"{peers.size} now. The model and the optimizer are exact. A new rank keeps its "
                "own generators, and takes another rank's buffers and per-rank state"
            )
        return None

    def _say(self, message: str, *values: object) -> None:
        if self._peers.rank == 0:
            _log.warning(message, *values)


def _merged(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    newest = {name: max(each[name] for each in ranks) for name in ("saved_step", "saved_serial")}
    return {**newest, "begun": list({step for each in ranks for step in each["begun"]})}


@contextmanager
def _fitting(source: str) -> Iterator[None]:
    try:
        yield
    except MisfitError as error:
        raise UnfitError(
            f"{source} does not fit the state: {error}. {UnfitError.ADVICE}"
        ) from error.__cause__
