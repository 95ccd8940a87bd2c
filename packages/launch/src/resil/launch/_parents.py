"""The launcher's handles on the two kinds of process that start others: keeper and template."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import resil.core
from resil.core import ResilError
from resil.core._wire import Message, Wire
from resil.launch._inside import boot, linux
from resil.launch._inside.keeper import SWEEP_TIMEOUT_S
from resil.launch._loop import Loop

BOOT_FILE = boot.__file__
_REPLY_TIMEOUT_S = SWEEP_TIMEOUT_S + 10
_ROOTS = sorted({str(Path(file).parents[2]) for file in (__file__, resil.core.__file__)})


class SpawnError(ResilError):
    """A process could not be started."""


def boot_environment(role: str, **arguments: object) -> dict[str, str]:
    """Makes `BOOT_FILE` call `main(**arguments)` in the module `role` of `_inside`."""
    return {"RESIL_BOOT": json.dumps({"roots": _ROOTS, "role": role, "arguments": arguments})}


class Parent:
    def __init__(self, name: str, wire: Wire, loop: Loop, on_exit: Callable[[int, int], None]):
        self._name = name
        self._wire = wire
        self._loop = loop
        self._on_exit = on_exit
        self._reply: Message | None = None
        self.gone = False
        loop.on_readable(wire.fileno(), self._read)

    def send(self, kind: str, fds: Sequence[int] = (), **fields: object) -> None:
        self._reply = None
        try:
            if not self.gone:
                self._wire.send(kind, fds, **fields)
        except OSError:
            self.close()

    def reply(self) -> Message:
        if not self._loop.wait_for(lambda: self._reply or self.gone, _REPLY_TIMEOUT_S):
            raise SpawnError(f"{self._name} did not answer within {_REPLY_TIMEOUT_S:g} s")
        if self._reply is None:
            raise SpawnError(f"{self._name} has died")
        if "refusal" in self._reply:
            raise SpawnError(self._reply["refusal"])
        return self._reply

    def close(self) -> None:
        if not self.gone:
            self.gone = True
            self._loop.forget(self._wire.fileno())
            self._wire.close()

    def _read(self) -> None:
        try:
            message = self._wire.receive(0)
        except EOFError:
            self.close()
            return
        if message and message["kind"] == "exited":
            self._on_exit(message["pid"], message["returncode"])
        elif message:
            self._reply = message


class Keeper(Parent):
    def __init__(self, loop: Loop, on_exit: Callable[[int, int], None]) -> None:
        wire, theirs = Wire.pair()
        with linux.signals_blocked():  # inherited, so that it is safe from its first instant
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-E", BOOT_FILE],
                env={**os.environ, **boot_environment("keeper", wire_fd=theirs)},
                pass_fds=[theirs],
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        os.close(theirs)
        super().__init__("resil's keeper process", wire, loop, on_exit)

    def request_spawn(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        fds: Mapping[int, int],
        *,
        cpus: Collection[int] = (),
        ignored_signals: Collection[signal.Signals] = (),
        quiet: bool = False,
    ) -> None:
        """`fds` maps the child's descriptors to ours. Unless `quiet`, a reply gives the pid."""
        self.send(
            "spawn",
            list(fds.values()),
            fd_numbers=list(fds),
            argv=list(argv),
            env=dict(env),
            cpus=list(cpus),
            quiet=quiet,
            ignored_signals=list(ignored_signals),
        )

    def extend_lease(self, until: float) -> None:
        """Any thread may call this."""
        with suppress(OSError, ValueError):
            self._wire.send("lease", until=until)

    def guard(self, on: bool) -> None:
        """While it is on, the end of the lease kills every process of the job."""
        with suppress(OSError, ValueError):
            self._wire.send("guard", on=on)

    def sweep(self, spare: Collection[int]) -> list[int]:
        """Kill every process of the job but `spare`, and return those that would not die."""
        self.send("sweep", spare=list(spare))
        survivors: list[int] = self.reply()["survivors"]
        return survivors

    def shut_down(self) -> bool:
        """False if it is still waiting for some process to die."""
        self.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_REPLY_TIMEOUT_S)
        return self._process.returncode is not None
