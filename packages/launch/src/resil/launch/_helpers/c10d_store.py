"""The launcher's store on torch's TCPStore, and the process that serves its calls.

`_rendezvous/store.py` says what each call means.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

from resil.core.ipc.channel import Channel
from resil.core.system.processes import die_with
from resil.launch._helpers import linux

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_LEFT = -(10**15)  # No late beat brings this count back above zero.


class TcpStore:
    def __init__(self, store: "TCPStore", prefix: str, silence_s: float) -> None:
        self._store = store
        self._prefix = prefix
        self._silence_s = silence_s
        self._beats: dict[str, tuple[bytes, float]] = {}  # A count, and when we first saw it.

    def publish(self, number: int, text: str) -> bool:
        stored: bytes = self._store.compare_set(f"{self._prefix}/order/{number}", "", text)
        self._store.set(f"{self._prefix}/hint", str(number))
        return stored == text.encode()

    def newest(self) -> int:
        number = int(self._store.add(f"{self._prefix}/hint", 0))
        while self._store.check([f"{self._prefix}/order/{number + 1}"]):
            number += 1
        return number

    def read(self, number: int) -> str | None:
        return _unless_late(lambda: self._store.get(f"{self._prefix}/order/{number}"))

    def post(self, inbox: str, sender: str, text: str) -> None:
        self._store.queue_push(f"{self._prefix}/inbox/{inbox}", text)

    def collect(self, inbox: str) -> list[str]:
        store, key = self._store, f"{self._prefix}/inbox/{inbox}"
        if (first := _unless_late(lambda: store.queue_pop(key))) is None:
            return []
        rest = (store.queue_pop(key, block=False) for _ in range(store.queue_len(key)))
        return [first, *(text.decode(errors="replace") for text in rest)]

    def beat(self, node: str) -> None:
        self._store.add(f"{self._prefix}/beat/{node}", 1)

    def leave(self, node: str) -> None:
        self._store.set(f"{self._prefix}/beat/{node}", str(_LEFT))

    def silent(self, nodes: Collection[str]) -> list[str]:
        keys = {node: f"{self._prefix}/beat/{node}" for node in nodes}
        if (new := [keys[node] for node in nodes if node not in self._beats]) and not (
            self._store.check(new)
        ):
            for key in new:
                self._store.add(key, 0)  # A get would wait for a missing key.
        asked_at = time.monotonic()
        counts = self._store.multi_get(list(keys.values())) if keys else []
        answered_at = time.monotonic()
        for node, count in zip(nodes, counts, strict=True):
            if self._beats.get(node, (None,))[0] != count:
                self._beats[node] = count, answered_at
        return [
            node
            for node, count in zip(nodes, counts, strict=True)
            if count.startswith(b"-") or asked_at - self._beats[node][1] >= self._silence_s
        ]


def _unless_late(wait: Callable[[], bytes]) -> str | None:
    from torch.distributed import DistStoreError

    try:
        return wait().decode(errors="replace")
    except DistStoreError:
        return None


def main(
    *,
    launcher: int,
    channel_fd: int,
    listen_fd: int | None,
    host: str,
    port: int,
    prefix: str,
    silence_s: float,
    timeout_s: float,
) -> NoReturn:
    die_with(launcher)
    linux.rename_process("resil-c10d")
    from torch.distributed import TCPStore

    def connect(**role: Any) -> TCPStore:
        timeout = timedelta(seconds=timeout_s)
        return TCPStore(host, port, timeout=timeout, wait_for_workers=False, **role)

    def serve(channel: Channel) -> None:
        store = None
        with suppress(EOFError, OSError):
            while request := channel.receive(None):
                try:
                    store = store or TcpStore(connect(), prefix, silence_s)
                    result = getattr(store, request["kind"])(*request["arguments"])
                except RuntimeError as error:
                    channel.send("reply", error=_plain(str(error)))
                else:
                    channel.send("reply", result=result)
        channel.close()

    server = None if listen_fd is None else connect(is_master=True, master_listen_fd=listen_fd)
    control = Channel(channel_fd)
    with suppress(EOFError):
        while request := control.receive(None):
            threading.Thread(target=serve, args=(Channel(request["fds"][0]),), daemon=True).start()
    del server
    os._exit(0)


def _plain(error: str) -> str:
    if re.search(r"got 0 bytes|Broken pipe|reset by peer", error):
        return "its host closed the connection"
    return error.partition("\n")[0][:200]
