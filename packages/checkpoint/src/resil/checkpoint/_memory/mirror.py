"""Keep a copy of what only this rank has in the memory of a rank on the next node.

The buffers go over a socket of their own. A thread that waits in gloo cannot be told to stop, and
gloo sends nothing before the other side has asked for it.
"""

from __future__ import annotations

import json
import logging
import os
import socket
import struct
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import partial
from hmac import compare_digest
from queue import Queue
from typing import Any

from resil.checkpoint._memory.buffer import Header, NoRoomError, SnapshotBuffer
from resil.checkpoint._memory.snapshot_memory import SnapshotMemory
from resil.checkpoint._peers import Peers

_log = logging.getLogger("resil.checkpoint")

_SILENCE_S = 10.0
_AT_ONCE_BYTES = 1 << 18  # The kernel takes this much sooner than a thread would wake up.
_LENGTH = struct.Struct("!I")
_TOKEN_BYTES = 32


class Mirror:
    """It does nothing in a job on one node, or once the connection has failed."""

    def __init__(self, memory: SnapshotMemory, peers: Peers, address: str | None) -> None:
        """All ranks call this together. `address` is None if the job has no other node."""
        self.senders = 0  # This many ranks keep their copies here.
        self.cost_s = 0.0  # Sending has used this much processor time so far.
        self._memory = memory
        self._outgoing: socket.socket | None = None
        self._incoming: list[socket.socket] = []
        self._threads: list[threading.Thread] = []
        self._queue: Queue[SnapshotBuffer | None] = Queue()
        if address and peers.size > 1:
            with ExitStack() as undo:
                self._connect(peers, address, undo)

    def send(self, buffer: SnapshotBuffer) -> None:
        """Whoever replaces the buffer next will wait until it has been sent."""
        if self._outgoing and buffer.header:
            buffer.being_read.acquire()
            if buffer.header.size <= _AT_ONCE_BYTES and not self._queue.unfinished_tasks:
                self._send_now(buffer)
            else:
                self._queue.put(buffer)

    def wait(self) -> None:
        """Let the last buffer go out. A silence of the other node ends that."""
        if self._outgoing:
            self._queue.join()

    def close(self) -> None:
        """Take in what has arrived, and give up the rest."""
        for connection in filter(None, (self._outgoing, *self._incoming)):
            with suppress(OSError):
                is_outgoing = connection is self._outgoing
                connection.shutdown(socket.SHUT_WR if is_outgoing else socket.SHUT_RD)
        self._queue.put(None)
        for thread in self._threads:
            thread.join(_SILENCE_S)
        for connection in filter(None, (self._outgoing, *self._incoming)):
            connection.close()
        self._outgoing, self._incoming, self._threads = None, [], []

    def _connect(self, peers: Peers, address: str, undo: ExitStack) -> None:
        listener, token = None, os.urandom(_TOKEN_BYTES // 2).hex()
        with suppress(OSError):
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = undo.enter_context(socket.create_server((address, 0), family=family))
        place = [
            os.environ.get("GROUP_RANK"),
            address,
            listener and listener.getsockname()[1],
            token,
        ]
        (_, host, port, their_token), self.senders = peers.assign(lambda: place, _pair_up)
        try:
            if port:
                self._outgoing = socket.create_connection((host, port), _SILENCE_S)
                self._outgoing.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._outgoing.sendall(their_token.encode())
                self._start(self._send_queued)
            while listener and len(self._incoming) < self.senders:
                self._accept(listener, token)
            if their_token and not port:
                raise OSError(f"nothing could listen at {host}")
        except OSError as error:
            self._warn(f"cannot connect rank {peers.rank} to the next node ({error})")

    def _accept(self, listener: socket.socket, token: str) -> None:
        listener.settimeout(_SILENCE_S)
        connection = listener.accept()[0]
        connection.settimeout(_SILENCE_S)
        with suppress(OSError, EOFError):
            given = bytearray(_TOKEN_BYTES)
            _read_into(connection, memoryview(given))
            if compare_digest(given, token.encode()):
                connection.settimeout(None)  # The next buffer comes when it comes.
                self._start(partial(self._receive, connection, copy_slot(len(self._incoming))))
                self._incoming.append(connection)
                return
        connection.close()

    def _start(self, target: Any) -> None:
        self._threads.append(threading.Thread(target=target, name="resil-mirror", daemon=True))
        self._threads[-1].start()

    def _send_queued(self) -> None:
        while buffer := self._queue.get():
            began = time.thread_time()
            self._send_now(buffer)
            self.cost_s += time.thread_time() - began
            self._queue.task_done()

    def _send_now(self, buffer: SnapshotBuffer) -> None:
        try:
            if connection := self._outgoing:
                label = json.dumps(buffer.header).encode()
                pieces = [memoryview(_LENGTH.pack(len(label)) + label)]
                buffer.send(pieces.append)
                _write(connection, pieces)
        except TimeoutError:
            self._outgoing = None
            self._warn(f"waited {_SILENCE_S:g} s for the next node to take a snapshot's copy")
        except OSError:  # The other rank is gone, as the launcher will say.
            self._outgoing = None
        finally:
            buffer.being_read.release()

    def _receive(self, connection: socket.socket, slot: str) -> None:
        read_into = partial(_read_into, connection)
        with suppress(OSError, EOFError, NoRoomError):
            while True:
                length = bytearray(_LENGTH.size)
                read_into(memoryview(length))
                label = bytearray(*_LENGTH.unpack(length))
                read_into(memoryview(label))
                header = Header(*json.loads(label))._replace(is_copy=True)
                self._memory.slot(slot)[0].receive(header, read_into)

    def _warn(self, problem: str) -> None:
        _log.warning("%s; if a node is lost, the run goes back to its last checkpoint", problem)


def copy_slot(sender: int) -> str:
    return f"copy{sender}"


def _pair_up(places: list[Any]) -> list[tuple[Any, int]]:
    """Give each rank the place of the rank that it sends to, and the number that send to it."""
    nodes: dict[object, list[int]] = defaultdict(list)
    for rank, (node, *_) in enumerate(places):
        nodes[node].append(rank)
    ring = list(nodes.values())
    targets = [[None] * 4] * len(places)
    counts = [0] * len(places)
    if len(ring) < 2:  # A lone node has nowhere to send a copy.
        return list(zip(targets, counts, strict=True))
    for ranks, next_ranks in zip(ring, ring[1:] + ring[:1], strict=True):
        for index, rank in enumerate(ranks):
            target = next_ranks[index % len(next_ranks)]
            targets[rank] = places[target]
            counts[target] += 1
    return list(zip(targets, counts, strict=True))


def _write(connection: socket.socket, pieces: list[memoryview]) -> None:
    """Unlike with `sendall`, the socket's timeout then bounds a silence and not the whole."""
    while pieces:
        sent = connection.sendmsg(pieces, (), socket.MSG_NOSIGNAL)
        while pieces and sent >= len(pieces[0]):
            sent -= len(pieces.pop(0))
        if pieces:
            pieces[0] = pieces[0][sent:]


def _read_into(connection: socket.socket, into: memoryview) -> None:
    while into:
        if not (count := connection.recv_into(into, 0, socket.MSG_WAITALL)):
            raise EOFError
        into = into[count:]
