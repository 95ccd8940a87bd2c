"""In pytest, start the servers, choose one for a command, and ask it for a process."""

import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from warm.interpreter import is_ours
from warm.requests import Request
from warm.server import IMPORTS

_FOLDER_VARIABLE = "TEST_WARM_SERVERS"  # Through it, all of pytest's processes share the servers.

# A fork writes its own variables and arguments over the server's, which are padded to these sizes.
_ROOM_FOR_VARIABLES, _ROOM_FOR_ARGUMENTS = 32_000, 2_000

_NEEDS_TORCH = "|".join(
    [
        r"torch\b",
        r"resil\.(checkpoint|signals|resume)",
        "checkpoints|drill|doctor",
        "--(rdzv|nnodes|auto-resume)",
    ]
)


@contextmanager
def servers(settings):
    """Run a server of each kind. One imports nothing until it is first asked for a process."""
    env = os.environ | settings | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
    env.pop("PYTHONPATH", None)
    env["PADDING"], padding = " " * _ROOM_FOR_VARIABLES, " " * _ROOM_FOR_ARGUMENTS
    python = [sys.executable, "-u", "-m", "warm.server"]
    with tempfile.TemporaryDirectory(prefix="warm-") as folder, ExitStack() as stack:
        for kind in IMPORTS:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(f"{folder}/{kind}")
                listener.listen()
                server = subprocess.Popen(
                    [*python, kind, str(listener.fileno()), padding],
                    cwd=Path(__file__).parents[1],
                    env=env,
                    stdin=subprocess.PIPE,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
                stack.enter_context(server)
        os.environ[_FOLDER_VARIABLE] = folder
        stack.callback(os.environ.pop, _FOLDER_VARIABLE)
        yield


def can_fork(argv):
    fits = len(" ".join(argv).encode()) < _ROOM_FOR_ARGUMENTS
    return _FOLDER_VARIABLE in os.environ and is_ours(argv[0]) and fits


def _choose_server(argv, cwd, env):
    """Guess what the command will import. A larger server than it needs forks more slowly."""
    # The folders in a path are left out, as they are named after the test.
    command = " ".join(re.sub(r"/\S*/", "", word) for word in argv[1:])
    scripts = {*cwd.glob("*.py"), *(cwd / word for word in argv if word.endswith(".py"))}
    sources = ""
    for script in scripts - {cwd / "kit.py"}:
        with suppress(OSError):
            sources += script.read_text(errors="replace")
    # The command comes first, because it may choose among the frameworks that a script knows.
    for text in (command, sources):
        if "lightning" in text and "pytorch_lightning" not in text:
            return "lightning"  # With it imported, resil would pass over `pytorch_lightning`.
        if re.search("transformers|accelerate|datasets", text):
            return "transformers"
    # A test sets PYTHONPATH for modules of its own, and those import torch.
    if "PYTHONPATH" in env or re.search(_NEEDS_TORCH, command + sources):
        return "torch"
    return "plain"


class Fork:
    """A process from a server, with as much of `subprocess.Popen` as the tests use."""

    stdin = stdout = stderr = None

    def __init__(self, argv, cwd, env, log, timeout_s):
        self.args, self.returncode = argv, None
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        kind = _choose_server(argv, cwd, env)
        with open(os.devnull, "r+b") as nothing, ExitStack() as on_failure:
            on_failure.callback(self._connection.close)  # Or the server would wait for ever.
            self._connection.connect(f"{os.environ[_FOLDER_VARIABLE]}/{kind}")
            fds = {0: nothing.fileno(), 1: log.fileno(), 2: log.fileno()}
            Request(argv, env, str(cwd), fds).send(self._connection)
            on_failure.pop_all()
        self.pid = self._receive(timeout_s)
        assert self.pid, f"the {kind} server did not answer within {timeout_s} s"

    def poll(self, timeout_s=0):
        if self.returncode is None:
            self.returncode = self._receive(timeout_s)
            if self.returncode is not None:
                self._connection.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)

    def _receive(self, timeout_s):
        if not select.select([self._connection], [], [], timeout_s)[0]:
            return None
        reply = self._connection.recv(32)
        assert reply, "the warm server has died; its traceback is on pytest's stderr"
        return int(reply)
