"""Run real commands, watch them from outside, and make sure that they leave nothing behind."""

import fcntl
import os
import select
import signal
import struct
import subprocess
import sys
import termios
import textwrap
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from resil.core import read_events
from warm.client import Fork, can_fork

BIN = Path(sys.executable).parent
EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
RELEASE = Path(__file__).parent / "samples" / "release-1"
DEADLINE_S = int(os.environ.get("TEST_DEADLINE_S", 400))  # only a failing test waits this long
QUIET_TORCH = {"TORCH_CPP_LOG_LEVEL": "ERROR"}

UNSHARE = ["unshare", *["--map-root-user"] * (os.geteuid() != 0)]
# This is the start of a command that is to have no network but a loopback of its own.
ISOLATED = [*UNSHARE, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]

# Worker scripts start with `from kit import *`. It reads the environment only when called.
KIT = """
import os, signal, sys, time
from pathlib import Path

def rank():
    return int(os.environ.get("RANK", 0))

def attempt():
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))

def mark(name, text=""):
    draft = Path(f".{name}.{os.getpid()}")
    draft.write_text(str(text))
    draft.replace(name)

def ready():
    mark(f"ready-{rank()}-{attempt()}", os.getpid())

def await_mark(name):
    deadline = time.monotonic() + 390
    while not os.path.lexists(name):
        assert time.monotonic() < deadline, f"no {name}"
        time.sleep(0.005)

def idle():
    while True:
        time.sleep(1000)
"""


def wait_until(condition, what, explain=lambda: ""):
    deadline = time.monotonic() + DEADLINE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {DEADLINE_S} s for {what}\n{explain()}"
        time.sleep(0.01)
    return result


def is_part_of(then, now):
    """Whether `now` has all that `then` has. Its dicts, at any depth, may have more keys."""
    if isinstance(then, dict) and isinstance(now, dict):
        return all(key in now and is_part_of(value, now[key]) for key, value in then.items())
    if isinstance(then, list) and isinstance(now, list):
        return len(then) == len(now) and all(map(is_part_of, then, now))
    return then == now


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Workspace:
    """A folder to run in. Whatever is started from it carries a tag in its environment.

    Python and `resil` start as forks of a warm server, unless `cold` is set. See `warm/`.
    """

    def __init__(self, path, cold=False):
        self.path = path
        self.cold = cold
        self._tag = uuid.uuid4().hex
        self._commands = []
        self.write("kit.py", KIT)

    def __truediv__(self, name):
        return self.path / name

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text).lstrip("\n"))
        return file

    def script(self, text):
        return self.write("train.py", "from kit import *\n" + textwrap.dedent(text).lstrip("\n"))

    def start(self, *argv, env=None, kind=None, **popen):
        inherited = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
        inherited["RESIL_STRICT"] = "1"  # Work that resil may skip after an error raises instead.
        env = {**inherited, **QUIET_TORCH, **(env or {}), "TEST_TAG": self._tag}
        command = (kind or Command)(self, [str(word) for word in argv], env, popen)
        self._commands.append(command)
        return command

    def launch(self, *args, **kwargs):
        return self.start(BIN / "resil", "launch", "--run-dir", "run", *args, **kwargs)

    def python(self, *args, **kwargs):
        return self.start(sys.executable, *args, **kwargs)

    def events(self, name):
        return [event for event in read_events(self / "run") if event["event"] == name]

    def warm_starts(self):
        return [event["warm"] for event in self.events("start")]

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_TAG") == self._tag and is_alive(process.pid):
                    found.append(process)
        return found

    def await_no_process(self):
        wait_until(lambda: not self.processes(), "all processes to go", self.processes)

    def close(self):
        leftovers = self.processes()
        for process in leftovers:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for command in self._commands:
            command.close()
        return leftovers


class Command:
    def __init__(self, workspace, argv, env, popen):
        self._workspace = workspace
        self._log = workspace / f".output-{uuid.uuid4().hex}"
        with self._log.open("ab") as log:
            if can_fork(argv) and not (workspace.cold or popen):
                self.process = Fork(argv, workspace.path, env, log, DEADLINE_S)
            else:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                self.process = subprocess.Popen(
                    argv, cwd=workspace.path, env=env, start_new_session=True, **(streams | popen)
                )
        self.pid = self.process.pid

    @property
    def output(self):
        return self._log.read_bytes().decode(errors="replace")

    def signal(self, signum):
        os.kill(self.pid, signum)

    def wait(self):
        wait_until(lambda: self.process.poll() is not None, "the exit", self._whereabouts)
        return self.process.returncode

    def _whereabouts(self):
        """What there is to know of a command that hangs, for a failure on another machine."""
        lines = [self.output, *map(str, read_events(self._workspace / "run")[-10:])]
        for process in self._workspace.processes():
            with suppress(psutil.Error, OSError):
                tasks = Path(f"/proc/{process.pid}/task").iterdir()
                lines.append(f"{process} waits in {[(t / 'wchan').read_text() for t in tasks]}")
        return "\n".join(lines)

    def expect(self, status):
        """Wait for this exit status, and return the output."""
        assert self.wait() == status, f"exit status {self.wait()}\n{self.output}"
        return self.output

    def until(self, condition, what):
        """Like `wait_until`, but fail at once if the command ends first."""

        def check():
            running = self.process.poll() is None
            result = condition()
            assert result or running, f"it ended before {what}\n{self.output}"
            return result

        return wait_until(check, what, lambda: self.output)

    def await_output(self, text):
        self.until(lambda: text in self.output, repr(text))

    def await_mark(self, name):
        self.until((self._workspace / name).exists, name)
        return (self._workspace / name).read_text()

    def await_ready(self, ranks=2, attempt=0):
        """The workers' pids, once each has called `ready()`."""
        return [int(self.await_mark(f"ready-{rank}-{attempt}")) for rank in range(ranks)]

    def close(self):
        self.process.wait(DEADLINE_S)
        for stream in (self.process.stdin, self.process.stdout, self.process.stderr):
            if stream:
                stream.close()


class OnTerminal(Command):
    """A command in the foreground of a pseudo-terminal, as a shell would start it."""

    def __init__(self, workspace, argv, env, popen):
        self.terminal, tty = os.openpty()
        fcntl.ioctl(tty, termios.TIOCSWINSZ, struct.pack("4H", 30, 111, 0, 0))
        self._screen = b""
        take_terminal = {"preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
        streams = {"stdin": tty, "stdout": tty, "stderr": tty}
        super().__init__(workspace, argv, env | {"TERM": "xterm"}, streams | take_terminal)
        os.close(tty)

    @property
    def output(self):
        with suppress(OSError):
            while self.terminal and select.select([self.terminal], [], [], 0)[0]:
                self._screen += os.read(self.terminal, 1 << 16)
        return self._screen.decode(errors="replace")

    def type(self, text):
        os.write(self.terminal, text.encode())

    def hang_up(self):
        os.close(self.terminal)
        self.terminal = None
        self.signal(signal.SIGHUP)

    def close(self):
        super().close()
        if self.terminal:
            os.close(self.terminal)
