"""The template: a copy of a worker, taken after its imports, that forks the later workers."""

import importlib
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from resil.core.ipc.channel import Channel, Message
from resil.core.processes import die_with
from resil.launch._runtime import dynamo, last_save, linux, store_host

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
    """Fork a child of the keeper, which the script cannot wait for. Return True in that child."""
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
        template, lifeline = os.getpid(), os.open(os.devnull, os.O_RDONLY)  # There is none yet.
        name = linux.rename_process("resil-template")
        channel.send("hello", pid=template)
        while request := channel.receive(None):
            if request["kind"] == "warm_up":
                if request["settings"] == dynamo.settings():
                    importlib.import_module(dynamo.MODULE)
            elif request["kind"] == "helper":
                if _fork_detached():
                    channel.close()
                    os.close(lifeline)
                    _HELPERS[request["role"]](request["fds"][0])
                os.close(request["fds"][0])
            elif changed := changed_input():
                channel.send("reply", refusal=f"{changed} has changed")
            else:
                os.close(lifeline)
                workers_end, lifeline = os.pipe()
                if not (worker := _fork()):
                    channel.close()
                    os.close(lifeline)
                    os.setsid()
                    die_with(template)
                    linux.hold_lifeline(workers_end)
                    linux.rename_process(name)
                    return request
                os.close(workers_end)
                channel.send("reply", pid=worker)
                returncode = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
                channel.send("exited", pid=worker, returncode=returncode)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    os._exit(0)
