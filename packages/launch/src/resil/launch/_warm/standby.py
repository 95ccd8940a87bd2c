"""A standby worker runs the script's set-up beside the running attempt, and then waits its turn.

It must leave no trace until then, so it waits before the first thing that others could notice.
"""

import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from resil.core.hooks.after_import import after_import
from resil.core.hooks.audit import audited_frame, on_audit_events
from resil.core.ipc.channel import Channel
from resil.core.ipc.link import TURN_EVENT, Link, wait_for_turn
from resil.core.system.gpu import mark_stream
from resil.core.text import describe_place, short_path, users_frame
from resil.launch._helpers import linux
from resil.launch._warm.inputs import SetUpInputs

# These are Python's audit events. Those in the first set name a path first.
_WRITES = {"open", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate", "os.link"}
_WRITES |= {"os.symlink", "os.chmod", "os.utime", "sqlite3.connect"}
_ACTIONS = {
    **dict.fromkeys(("socket.connect", "socket.bind", "socket.sendto"), "uses the network"),
    **dict.fromkeys(("os.fork", "os.posix_spawn", "subprocess.Popen"), "starts a process"),
    **dict.fromkeys(("os.forkpty", "os.system", "os.exec"), "starts a process"),
    **dict.fromkeys(("os.kill", "os.killpg"), "sends a signal"),
    "builtins.input": "asks for input",
}
_EVENTS = {*_WRITES, *_ACTIONS, "os.putenv", TURN_EVENT}
# Python writes its bytecode in the first, and tries out the temporary folder in the second. The
# third finds the port taken, as a script that chooses another one has already had to wait.
_HARMLESS_FUNCTIONS = ("_write_atomic", "_get_default_tempdir", "_let_rank_0_serve_a_free_port")


class Standby:
    def __init__(self, link: Link, fds: list[int], changed_import: Callable[[], str | None]):
        """`fds` are a channel to the launcher, and files for what stdout and stderr get."""
        channel, *outputs = fds
        self._channel, self._changed_import = Channel(channel), changed_import
        self._link, self._has_turn = link, threading.Event()
        self._undo = ExitStack()  # Closing it makes this an ordinary worker.
        self._undo.callback(self._channel.close)
        self._undo.callback(linux.rename_process, linux.rename_process("resil-standby"))
        self._undo.enter_context(link.withheld())
        for stream, file in enumerate(outputs, start=1):
            self._undo.callback(_release_output, stream, os.dup(stream), file)
            os.dup2(file, stream)
        self._inputs = SetUpInputs()
        self._undo.callback(self._inputs.close)
        after_import("torch", self._guard_save)
        self._stop_listening = on_audit_events(_EVENTS, self._audit)

    def _guard_save(self, torch: Any) -> None:
        """It writes from C++, where Python's audit events do not reach."""
        save = torch.save

        @functools.wraps(save)
        def in_turn(*args: Any, **kwargs: Any) -> Any:
            wait_for_turn("calls torch.save")
            return save(*args, **kwargs)

        if not self._has_turn.is_set():
            torch.save = in_turn
            self._undo.callback(setattr, torch, "save", save)

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        if self._has_turn.is_set() or not (action := _action(event, details)):
            return
        if threading.current_thread() is not threading.main_thread():
            self._has_turn.wait()  # The main thread goes on with the set-up.
        elif (error := sys.exc_info()[1]) or self._link.counters.read().exiting:
            # It is failing, and would record that. A new worker may well do better.
            sys.stderr.writelines(traceback.format_exception_only(error) if error else ())
            os._exit(1)
        else:
            self._wait(action)

    def _wait(self, action: str) -> None:
        frames = traceback.extract_stack()
        place = users_frame([(frame.filename, frame.lineno or 0, frame.name) for frame in frames])
        self._inputs.close()
        try:
            # NCCL may still be waiting for a rank that came no further.
            if queued := mark_stream():
                queued.synchronize()
            where = f" at {describe_place(place)}" if place else ""
            self._channel.send("reply", action=action + where)
            # This lasts as long as the running attempt does.
            while (request := self._channel.receive(None)) and request["kind"] == "check":
                changed = self._changed_import() or self._inputs.changed()
                refusal = {"refusal": f"{short_path(changed)} has changed"} if changed else {}
                self._channel.send("reply", (), **refusal)
        except (EOFError, ConnectionError):  # It is not wanted, and the script must not go on.
            os._exit(0)
        except BaseException:  # The script must not get to handle this. The launcher quotes it.
            traceback.print_exc()
            os._exit(1)
        self._undo.close()
        self._has_turn.set()
        self._stop_listening()


def _action(event: str, details: tuple[Any, ...]) -> str | None:
    """Describe what the script is about to do, if another process could notice it."""
    if event == "os.putenv" and details[0] == b"MASTER_PORT":
        return None if details[1] == os.environb.get(details[0]) else "changes MASTER_PORT"
    if audited_frame().f_code.co_name in _HARMLESS_FUNCTIONS:
        return None
    if event not in _WRITES:
        return details[0] if event == TURN_EVENT else _ACTIONS.get(event)
    if isinstance(details[0], int) or (event == "open" and not details[2] & os.O_ACCMODE):
        return None
    path = os.path.abspath(os.fsdecode(details[0]))
    if path == os.devnull or (event == "os.mkdir" and os.path.isdir(path)):
        return None
    return f"changes {short_path(path)}"


def _release_output(stream: int, original: int, file: int) -> None:
    if os.path.sameopenfile(stream, file):  # Otherwise the script has redirected it.
        os.dup2(original, stream)
    with open(file, "rb") as kept, open(original, "wb") as output:
        kept.seek(0)
        output.write(kept.read())
