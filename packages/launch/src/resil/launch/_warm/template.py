"""The template: a copy of a worker, taken after its imports, that forks the later workers."""

import importlib
import os
import select
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from resil.core.ipc.channel import Channel, Message
from resil.core.system.processes import die_with
from resil.launch._helpers import last_save, linux, store_host
from resil.launch._warm import dynamo

_FORK_TIMEOUT_S = 60.0
_HELPERS = {"store_host": store_host.main, "last_save": last_save.main}


class Template(NamedTuple):
    """Closing the channel ends the process."""

    pid: int
    channel: Channel


def leave_template(
    changed_input: Callable[[], str | None], older: Template | None
) -> Template | Message:
    """Return a new template. Later this returns again in each of its forks, with their request.

    Raises OSError if no template can be made.
    """
    ours, theirs = Channel.pair()
    # The template and the store host never leave this block, so no signal reaches them.
    with linux.signals_blocked():
        try:
            is_template = _fork_detached()
        except OSError:
            ours.close()
            os.close(theirs)
            raise
        if is_template:
            ours.close()
            if older:
                older.channel.close()  # Our copy would keep the older template alive.
            return _serve(Channel(theirs), changed_input)
    os.close(theirs)
    with suppress(EOFError):
        if hello := ours.receive(_FORK_TIMEOUT_S):
            return Template(hello["pid"], ours)
    ours.close()
    raise OSError(f"the copy did not answer within {_FORK_TIMEOUT_S:g} s")


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # The caller checks for threads.
        return linux.fork()


def _fork_detached() -> bool:
    """Fork a child of the reaper, which the script cannot wait for. Return True in that child."""
    if middle := _fork():
        with suppress(ChildProcessError):  # The script may ignore SIGCHLD.
            os.waitpid(middle, 0)
        return False
    with suppress(OSError):
        os.setsid()
        middle = os.getpid()
        if _fork() == 0:
            while (parent := os.getppid()) == middle:  # That one does nothing more but exit.
                os.sched_yield()
            die_with(parent)
            return True
    os._exit(0)


def _serve(channel: Channel, changed_input: Callable[[], str | None]) -> Message:
    """This returns only in a new worker. Any other way out must skip the script's exit handlers."""
    try:
        template, workers = os.getpid(), _Workers(channel)
        name = linux.rename_process("resil-template")
        channel.send("hello", pid=template)
        while request := workers.reap_until_a_request():
            if request["kind"] == "warm_up":
                if request["settings"] == dynamo.settings():
                    importlib.import_module(dynamo.MODULE)
            elif request["kind"] == "helper":
                if _fork_detached():
                    workers.leave()
                    _HELPERS[request["role"]](request["fds"][0])
            elif changed := changed_input():
                channel.send("reply", refusal=f"{changed} has changed")
            elif workers.fork():
                linux.rename_process(name)
                return request
            for fd in request["fds"]:
                os.close(fd)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    os._exit(0)


class _Workers:
    """The template's children: the running worker, and perhaps a standby one."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._exits = channel, linux.child_exits()
        self._running: set[int] = set()
        self._lifelines: dict[int, int] = {}

    def reap_until_a_request(self) -> Message:
        poller = select.poll()
        for fd in (self._channel.fileno(), self._exits):
            poller.register(fd, select.POLLIN)
        while not (request := self._channel.receive(0)):
            poller.poll()
            with suppress(BlockingIOError):
                os.read(self._exits, 1 << 12)
            for pid in list(self._running):
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    self._running.remove(pid)
                    returncode = os.waitstatus_to_exitcode(ended[1])
                    self._channel.send("exited", pid=pid, returncode=returncode)
        return request

    def fork(self) -> bool:
        """Return True in the new worker."""
        for pid in self._lifelines.keys() - self._running:
            os.close(self._lifelines.pop(pid))
        template, (workers_end, lifeline) = os.getpid(), os.pipe()
        worker = _fork()
        self._lifelines[worker] = lifeline
        if not worker:
            self.leave()
            os.setsid()
            die_with(template)
            linux.hold_lifeline(workers_end)
            return True
        os.close(workers_end)
        self._running.add(worker)
        self._channel.send("reply", pid=worker)
        return False

    def leave(self) -> None:
        """In a fork, close what belongs to the template."""
        self._channel.close()
        for fd in (self._exits, *self._lifelines.values()):
            os.close(fd)
