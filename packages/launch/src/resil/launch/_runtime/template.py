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
from resil.launch._runtime import dynamo, linux, store_host

_FORK_TIMEOUT_S = 60.0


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
        return os.fork()


def _fork_detached() -> bool:
    """Fork a child of the keeper, which the script cannot wait for. Return True in that child."""
    if middle := _fork():
        with suppress(ChildProcessError):  # The script may ignore SIGCHLD.
            os.waitpid(middle, 0)
        return False
    with suppress(OSError):
        os.setsid()
        if _fork() == 0:
            return True
    os._exit(0)


def _serve(channel: Channel, changed_input: Callable[[], str | None]) -> Message:
    """This returns only in a new worker. Any other way out must skip the script's exit handlers."""
    try:
        template = os.getpid()
        name = linux.rename_process("resil-template")
        channel.send("hello", pid=template)
        while request := channel.receive(None):
            if request["kind"] == "warm_up":
                if request["settings"] == dynamo.settings():
                    importlib.import_module(dynamo.MODULE)
            elif request["kind"] == "host_store":
                if _fork_detached():
                    channel.close()
                    store_host.main(request["fds"][0])
                os.close(request["fds"][0])
            elif changed := changed_input():
                channel.send("reply", refusal=f"{changed} has changed")
            elif worker := _fork():
                channel.send("reply", pid=worker)
                returncode = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
                channel.send("exited", pid=worker, returncode=returncode)
            else:
                channel.close()
                os.setsid()
                die_with(template)
                linux.rename_process(name)
                return request
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    os._exit(0)
