"""The reaper: ancestor of all of a job's processes, and the one that outlives the launcher.

It adopts every orphan, so no process can leave its tree. It has a session of its own, so a
SIGKILL of the launcher's process group misses it. When its channel to the launcher closes, for
whatever reason, it kills the tree. On several nodes it also does so when the node's lease runs
out, for a launcher that has frozen.
"""

import fcntl
import math
import os
import select
import signal
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NoReturn

from resil.core.ipc.channel import Channel, Message
from resil.core.system import proc
from resil.core.system.processes import die_with
from resil.launch._helpers import linux

SWEEP_TIMEOUT_S = 60.0  # A killed process that holds GPU memory can take this long to go.


def main(channel_fd: int) -> None:
    os.set_inheritable(channel_fd, False)
    linux.adopt_orphans()
    linux.rename_process("resil-keeper")
    reaper = _Reaper(Channel(channel_fd))
    try:
        with suppress(EOFError, ConnectionError):
            reaper.serve()
    finally:
        reaper.sweep(keep=())


class _Reaper:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lease_until = math.inf
        self._guarding = False
        self._lifelines: dict[int, int] = {}  # Each child's group dies when its pipe is closed.
        self._child_ended, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # Slurm signals every process of a job, so all other signals stay blocked, as they began.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def serve(self) -> NoReturn:
        poller = select.poll()
        poller.register(self._channel.fileno(), select.POLLIN)
        poller.register(self._child_ended, select.POLLIN)
        while True:
            left_s = min(max(self._lease_until - time.monotonic(), 0), 3600)
            poller.poll(left_s * 1000 if self._guarding else None)
            self._reap()
            if request := self._channel.receive(0):
                self._handle(request)
            elif self._guarding and time.monotonic() >= self._lease_until:
                self._guarding = False
                self.sweep(keep=())

    def _handle(self, request: Message) -> None:
        match request["kind"]:
            case "spawn":
                self._spawn(request)
            case "sweep":
                self._channel.send("reply", survivors=self.sweep(request["keep"]))
            case "lease":
                self._lease_until = request["until"]
            case "guard":
                self._guarding = request["on"]

    def sweep(self, keep: Collection[int]) -> list[int]:
        """Kill all descendants but `keep`; return those that would not die.

        It only ever signals its own children, whose pids cannot be reused before it reaps
        them. Their children then become its own, and are killed in the next pass.
        """
        deadline = time.monotonic() + SWEEP_TIMEOUT_S
        poller = select.poll()
        poller.register(self._child_ended, select.POLLIN)
        while doomed := [pid for pid in proc.children(os.getpid()) if pid not in keep]:
            if time.monotonic() > deadline:
                break
            for pid in doomed:
                with suppress(PermissionError):  # sudo made it another user's.
                    os.kill(pid, signal.SIGKILL)
            poller.poll(50)
            self._reap()
        for pid in self._lifelines.keys() - keep:
            os.close(self._lifelines.pop(pid))
        return doomed

    def _reap(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._child_ended, 1 << 16)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with suppress(OSError):
                    returncode = os.waitstatus_to_exitcode(ended[1])
                    self._channel.send("exited", pid=ended[0], returncode=returncode)

    def _spawn(self, request: Message) -> None:
        reaper = os.getpid()
        failure_out, failure_in = os.pipe()
        lifeline, our_end = os.pipe()
        try:
            with linux.signals_blocked():
                pid = linux.fork()
                if pid == 0:
                    _become(request, reaper, failure_in, lifeline)
            self._lifelines[pid] = our_end
        except OSError as error:
            pid = 0
            os.close(our_end)
            os.write(failure_in, str(error.strerror).encode())
        for fd in (failure_in, lifeline, *request["fds"]):
            os.close(fd)
        with open(failure_out, "rb") as pipe:  # A successful exec closes the pipe.
            failure = pipe.read().decode()
        if failure and not request["quiet"]:
            self._channel.send("reply", refusal=failure)
        elif not request["quiet"]:
            self._channel.send("reply", pid=pid)


def _become(request: Message, reaper: int, failure_fd: int, lifeline: int) -> NoReturn:
    try:
        # With no controlling terminal, a worker may read and configure the inherited one
        # without being suspended, and Ctrl-C reaches the launcher alone.
        os.setsid()
        die_with(reaper)
        if request["cpus"]:
            os.sched_setaffinity(0, request["cpus"])
        above_all = linux.LIFELINE_FD + 1
        moved = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, above_all) for fd in request["fds"]]
        linux.hold_lifeline(lifeline)
        for fd, target in zip(moved, request["fd_numbers"], strict=True):
            os.dup2(fd, target)
        for signum in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):  # Python set these.
            signal.signal(signum, signal.SIG_DFL)
        for signum in request["ignored_signals"]:
            signal.signal(signum, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        os.execvpe(request["argv"][0], request["argv"], request["env"])
    except (OSError, ValueError) as error:
        os.write(failure_fd, str(getattr(error, "strerror", error)).encode())
    finally:
        os._exit(127)
