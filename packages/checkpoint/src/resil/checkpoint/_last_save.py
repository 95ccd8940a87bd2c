"""Write the newest snapshot as a checkpoint once the workers are gone, for a launcher that ends.

Each node runs this in a process of its own. The job's store may be gone by then, and so may any
of its nodes. So the processes meet in the checkpoint folder, which all nodes share anyway.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from resil.checkpoint._disk.committing import Terms, write_newest_snapshot
from resil.checkpoint._disk.directory import MEETING
from resil.checkpoint._disk.opening import directory_at
from resil.checkpoint._disk.saver import OUTAGE_SHARE, record_saved, refuse_another_runs_folder
from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._memory import assembly
from resil.checkpoint._memory.choice import whole_snapshots
from resil.checkpoint._memory.snapshot_memory import SnapshotMemory
from resil.checkpoint._peers import Peers
from resil.core import ResilError
from resil.core.ipc.channel import Channel, Message
from resil.core.storage.stores import (
    Location,
    location,
    names_in,
    read_whole,
    remove,
    write_unless_there,
    write_whole,
)
from resil.core.storage.stores.requests import waiting_out_outages
from resil.core.text import format_duration

_POLL_S, _STORE_POLL_S = 0.01, 0.1
_STRAGGLER_WAIT_S = 3.0  # A missing node is awaited this long even if the others can do without.
_MISSING_WAIT_S = 60.0


def save_newest(request: Message, memories: list[SnapshotMemory]) -> int | None:
    """Return the step that is now on disk, or None if no whole snapshot is newer than the disk."""
    buffers = {
        f"{number}/{name}": buffer
        for number, memory in enumerate(memories)
        for name, buffer in memory.buffers.items()
    }
    ledger = memories[0].ledger
    directory = directory_at(location(request["folder"]), ledger.fence)
    with ExitStack() as undo:
        undo.enter_context(waiting_out_outages(request["limit_s"] * OUTAGE_SHARE))
        peers = _FolderPeers(directory.path, request, assembly.listing(buffers))
        undo.callback(peers.close)
        undo.callback(directory.unlock)
        if peers.is_left_out:
            return None

        def prepare(owners: list[bool]) -> int:
            directory.lock()
            refuse_another_runs_folder(directory, any(owners))
            return directory.newest_good_step()

        is_owner = any(memory.ledger.owns_folder for memory in memories)
        on_disk = peers.agree(lambda: is_owner, prepare)
        terms = Terms(directory, ledger.keep, request["is_suspect"])
        written = write_newest_snapshot(buffers, peers, terms, range(on_disk + 1, sys.maxsize))
        for memory in memories:
            if written:
                record_saved(memory, written, None)
            with memory.recording() as ledger:
                # A rank may have died before it heard that its save was whole.
                ledger.saved_step = max(on_disk, ledger.saved_step)
                ledger.steps_saved = ledger.steps_copied if written else ledger.steps_saved
        return written.step if written else None


class _FolderPeers(Peers):
    """The nodes that have turned up, each with a rank among them. A message is a file."""

    def __init__(self, folder: Location, request: Message, holdings: Any) -> None:
        super().__init__(request["limit_s"])
        self._place = folder / f"{MEETING}{request['occasion']}"
        self._counts: dict[tuple[int, int], int] = {}
        self._is_alone, self.is_left_out = request["nodes"] == 1, False
        if not self._is_alone:
            if isinstance(self._place, Path):
                self._place.mkdir(parents=True, exist_ok=True)
            self._put(f"node-{request['node']}", holdings)
            members = self._meet(request["nodes"])
            self.is_left_out = request["node"] not in members
            if not self.is_left_out:
                self.rank, self.size = members.index(request["node"]), len(members)

    def close(self) -> None:
        if self._is_alone or self.is_left_out:
            return
        with suppress(ResilError, OSError):
            if self.rank:
                self.send(0, {})
                return
            self.timeout_s = _STRAGGLER_WAIT_S
            for rank in range(1, self.size):  # They may not have read the last answer yet.
                self.receive(rank)
        with suppress(ResilError, OSError):
            remove(self._place)

    def send(self, rank: int, message: dict[str, Any]) -> None:
        self._put(self._next_name(self.rank, rank), message)

    def receive(self, rank: int) -> dict[str, Any]:
        name = self._next_name(rank, self.rank)
        if not self._wait(lambda: name in names_in(self._place), self.timeout_s):
            raise CheckpointError(f"waited {format_duration(self.timeout_s)} for another node")
        return dict(self._get(name))

    def _meet(self, nodes: int) -> list[int]:
        began, holdings = time.monotonic(), dict[int, Any]()

        def is_enough() -> bool:
            names = names_in(self._place)  # Listing makes an NFS client look again.
            for node in {int(n[5:]) for n in names if n.startswith("node-")} - holdings.keys():
                holdings[node] = self._get(f"node-{node}")
            if "members" in names or len(holdings) == nodes:
                return True
            has_waited = time.monotonic() - began > min(_STRAGGLER_WAIT_S, self.timeout_s / 4)
            return has_waited and any(whole_snapshots(assembly.held_in(list(holdings.values()))))

        self._wait(is_enough, min(_MISSING_WAIT_S, self.timeout_s / 2))
        write_unless_there(self._place / "members", json.dumps(sorted(holdings)).encode())
        return list(self._get("members"))

    def _next_name(self, sender: int, receiver: int) -> str:
        self._counts[sender, receiver] = count = self._counts.get((sender, receiver), 0) + 1
        return f"{sender}-{receiver}-{count}"

    def _put(self, name: str, value: Any) -> None:
        write_whole(self._place / name, json.dumps(value).encode())

    def _get(self, name: str) -> Any:
        return json.loads(read_whole(self._place / name))

    def _wait(self, condition: Callable[[], bool], limit_s: float) -> bool:
        deadline = time.monotonic() + limit_s
        while not (holds := condition()) and time.monotonic() < deadline:
            time.sleep(_POLL_S if isinstance(self._place, Path) else _STORE_POLL_S)
        return holds


def serve(channel: Channel) -> None:
    """For each folder, the launcher sends the files of each of its workers and then a request."""
    memories = []
    while message := channel.receive(None):
        if message["kind"] == "memory":
            memories.append(
                SnapshotMemory(dict(zip(message["files"], message["fds"], strict=True)))
            )
            continue
        try:
            channel.send("reply", step=save_newest(message, memories))
        except (ResilError, OSError) as error:
            channel.send("reply", refusal=str(getattr(error, "strerror", None) or error))
        memories = []
