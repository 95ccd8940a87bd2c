"""The launcher's handles on the two kinds of process that start others: reaper and template."""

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
from resil.core.ipc.channel import Channel, Message
from resil.core.system import proc
from resil.launch._helpers import linux
from resil.launch._helpers.reaper import SWEEP_TIMEOUT_S
from resil.launch._process.loop import Loop
from resil.launch._worker import boot

BOOT_FILE = boot.__file__
_REPLY_TIMEOUT_S = SWEEP_TIMEOUT_S + 10
_ROOTS = sorted({str(Path(BOOT_FILE).parents[3]), str(Path(resil.core.__file__).parents[2])})


class SpawnError(ResilError):
    """A process could not be started."""


def boot_environment(role: str, **arguments: object) -> dict[str, str]:
    """Return the variables that make `BOOT_FILE` call that role's `main(**arguments)`."""
    return {"RESIL_BOOT": json.dumps({"roots": _ROOTS, "role": role, "arguments": arguments})}


class Spawner:
    def __init__(
        self,
        name: str,
        channel: Channel,
        loop: Loop,
        on_exit: Callable[[int, int], None] = lambda *_: None,
    ):
        self._name = name
        self._channel = channel
        self._loop = loop
        self._on_exit = on_exit
        self.last_reply: Message | None = None
        self.gone = False
        loop.on_readable(channel.fileno(), self._read)

    def ask(self, kind: str, fds: Sequence[int] = (), **fields: object) -> None:
        self.last_reply = None
        self.send(kind, fds, **fields)

    def send(self, kind: str, fds: Sequence[int] = (), **fields: object) -> None:
        """Send what gets no reply. A callback may do so while another reply is awaited."""
        try:
            if not self.gone:
                self._channel.send(kind, fds, **fields)
        except OSError:
            self.close()

    def reply(self) -> Message:
        if not self._loop.wait_for(lambda: self.last_reply or self.gone, _REPLY_TIMEOUT_S):
            raise SpawnError(f"{self._name} did not answer within {_REPLY_TIMEOUT_S:g} s")
        if self.last_reply is None:
            raise SpawnError(f"{self._name} has died")
        if "refusal" in self.last_reply:
            raise SpawnError(self.last_reply["refusal"])
        return self.last_reply

    def close(self) -> None:
        if not self.gone:
            self.gone = True
            self._loop.forget(self._channel.fileno())
            self._channel.close()

    def _read(self) -> None:
        try:
            message = self._channel.receive(0)
        except EOFError:
            self.close()
            return
        if message and message["kind"] == "exited":
            self._on_exit(message["pid"], message["returncode"])
        elif message:
            self.last_reply = message


class Template(Spawner):
    pid: int
    has_torch: bool
    complete: bool
    made_for: object
    env: Mapping[str, str]
    open_variables: set[str]  # These can change without making the template stale.

    def request_fork(
        self, env: Mapping[str, str], arguments: Sequence[str], standby_fds: Sequence[int] = ()
    ) -> None:
        changes = {name: env[name] for name in self.open_variables if name in env}
        self.ask("fork", standby_fds, env=changes, arguments=arguments)


class Reaper(Spawner):
    def __init__(self, loop: Loop, on_exit: Callable[[int, int], None]) -> None:
        self._start(loop, on_exit)

    def replace(self) -> None:
        """Start another reaper in place of one that has died."""
        self.shut_down()
        self._start(self._loop, self._on_exit)

    def was_sent(self, signum: int) -> bool:
        """The reaper has signals blocked, so it shows one that went to every process of the job."""
        return proc.has_pending(self._process.pid, signum)

    def _start(self, loop: Loop, on_exit: Callable[[int, int], None]) -> None:
        channel, theirs = Channel.pair()
        with linux.signals_blocked():  # It inherits this, and so is safe from the start.
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-E", BOOT_FILE],
                env={**os.environ, **boot_environment("reaper", channel_fd=theirs)},
                pass_fds=[theirs],
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        os.close(theirs)
        super().__init__("resil's reaper process", channel, loop, on_exit)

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
        command = {"argv": list(argv), "env": dict(env), "fd_numbers": list(fds)}
        settings = {"cpus": list(cpus), "ignored_signals": list(ignored_signals)}
        send = self.send if quiet else self.ask
        send("spawn", list(fds.values()), quiet=quiet, **command, **settings)

    def extend_lease(self, until: float) -> None:
        """Let the job's processes live until that time. Any thread may call this."""
        with suppress(OSError, ValueError):
            self._channel.send("lease", until=until)

    def guard(self, on: bool) -> None:
        """While the guard is on, the reaper kills every process of the job if the lease ends."""
        with suppress(OSError, ValueError):
            self._channel.send("guard", on=on)

    def sweep(self, keep: Collection[int]) -> list[int]:
        """Kill every process of the job but `keep`, and return those that would not die."""
        self.ask("sweep", keep=list(keep))
        survivors: list[int] = self.reply()["survivors"]
        return survivors

    def shut_down(self) -> bool:
        """End the reaper. Return False if it is still waiting for some process to die."""
        self.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_REPLY_TIMEOUT_S)
        return self._process.returncode is not None
