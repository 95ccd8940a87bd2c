"""The threads in one worker that can still take a snapshot when it is about to be ended."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from resil.core.ipc.channel import Channel
from resil.launch._process.loop import Loop

_ANSWER_S = 3.0  # A worker that is stuck in C code, and holds the GIL there, never answers.


class Rescuers:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._channels: list[Channel] = []
        self._silent: set[Channel] = set()
        self._awaited: set[Channel] = set()
        self._then: Callable[[bool], None] | None = None
        self._is_done = False

    def add(self, fd: int) -> None:
        self._channels.append(channel := Channel(fd))
        self._loop.on_readable(fd, partial(self._read, channel))

    def ask(self, then: Callable[[bool], None], *, will_kill: bool) -> None:
        """`then` is told whether the worker has taken its last snapshot and now waits to be killed.
        Unless `will_kill`, a worker that has a handler for the signal carries on."""
        self._then, self._is_done = then, False
        self._awaited, self._silent = set(self._channels), set(self._channels)
        for channel in self._channels:
            with suppress(OSError):
                channel.send("rescue", will_kill=will_kill)
        if silent := self._silent:
            self._loop.after(_ANSWER_S, lambda: self._settle(*silent))
        self._settle()

    def take_precaution(self) -> None:
        """Have a snapshot taken now. The worker goes on, but may soon be killed with no warning."""
        for channel in self._channels:
            with suppress(OSError):
                channel.send("precaution")

    def close(self) -> None:
        self._then = None
        while self._channels:
            self._drop(self._channels[0])

    def _read(self, channel: Channel) -> None:
        self._silent.discard(channel)
        try:
            message = channel.receive(0)
        except EOFError:
            self._drop(channel)
            self._settle(channel)
            return
        if message and message["kind"] == "reply":
            self._is_done |= message["is_done"]
            self._settle(channel)

    def _drop(self, channel: Channel) -> None:
        self._channels.remove(channel)
        self._loop.forget(channel.fileno())
        channel.close()

    def _settle(self, *channels: Channel) -> None:
        self._awaited.difference_update(channels)
        if not self._awaited and (then := self._then):
            self._then = None
            then(self._is_done)
