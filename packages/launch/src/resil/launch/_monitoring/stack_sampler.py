"""Take the Python stacks of running workers. `_probes/stack_dump.py` is the other end."""

import linecache
import os
import re
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from resil.core.ipc.channel import Channel
from resil.core.system import proc
from resil.core.text import Place, is_library
from resil.launch._helpers import linux
from resil.launch._policy.collectives import Collective
from resil.launch._policy.stacks import Stack
from resil.launch._probes.stack_dump import FORCED_SIGNAL, GENTLE_SIGNAL
from resil.launch._process.slot import Slot

_GENTLE_WAIT_S = 0.1
_FORCED_WAIT_S = 1.0
_POLL_S = 0.005
_HEADER = "Stack (most recent call first):"
_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_OUR_FILE = re.compile(r"resil/launch/_(worker|warm|probes|helpers)/")


def take_stacks(slots: Sequence[Slot], *, wake: bool = True) -> dict[str, Stack]:
    """Return the stacks of the running containers, by name. A stopped process must run for some
    milliseconds to give its stack, so without `wake` it gives none."""
    states = {slot: process_state(slot) for slot in slots if slot.status.running}
    stopped = [slot for slot, state in states.items() if state == "T"]
    running = [s for s, state in states.items() if state != "t" and (wake or state != "T")]
    for slot in states:
        os.ftruncate(slot.stacks_fd, 0)
    recorders = _ask_recorders([slot for slot in running if wake and slot not in stopped])
    _await_dumps(
        _ask([slot for slot in running if slot not in stopped], GENTLE_SIGNAL), _GENTLE_WAIT_S
    )
    # A process that is ready to run is only waiting for a CPU, so it gets more time to answer.
    silent = [slot for slot in running if not _dump(slot)]
    _await_dumps([slot for slot in silent if process_state(slot) == "R"], _GENTLE_WAIT_S)
    asked = _ask([slot for slot in running if not _dump(slot)], FORCED_SIGNAL)
    # The handler runs before a continued process does anything else.
    woken = [slot for slot in stopped if slot in asked]
    for slot in woken:
        slot.signal_quietly(signal.SIGCONT, whole_group=False)
    _await_dumps(asked, _FORCED_WAIT_S)
    for slot in woken:
        slot.signal_quietly(signal.SIGSTOP, whole_group=False)
    records = _await_records(recorders)
    return {s.status.name: _stack(s, state, records.get(s)) for s, state in states.items()}


def _ask_recorders(slots: Sequence[Slot]) -> dict[Slot, Channel]:
    asked = {}
    for slot in slots:
        if recorder := slot.flight_recorder:
            with suppress(OSError, EOFError):
                while recorder.receive(0):  # This came too late for an earlier question.
                    pass
                recorder.send("list")
                asked[slot] = recorder
    return asked


def _await_records(recorders: Mapping[Slot, Channel]) -> dict[Slot, tuple[Collective, ...]]:
    deadline, records = time.monotonic() + _FORCED_WAIT_S, {}
    for slot, recorder in recorders.items():
        with suppress(EOFError):
            if reply := recorder.receive(deadline - time.monotonic()):
                records[slot] = tuple(Collective(*row) for row in reply["collectives"])
    return records


def _stack(slot: Slot, state: str | None, collectives: tuple[Collective, ...] | None) -> Stack:
    frames = _parse(_dump(slot))
    in_own_code = frames and not is_library(frames[-1][0])
    line = linecache.getline(*frames[-1][:2]) if in_own_code else ""
    return Stack(
        frames, stopped=state == "T", traced=state == "t", line=line, collectives=collectives
    )


def process_state(slot: Slot) -> str | None:
    process = proc.process(slot.status.pid)
    return process.state if process else None


def _ask(slots: Sequence[Slot], signum: int) -> list[Slot]:
    """Signal only the processes that have our handler, as the signal might kill any other."""
    able = [slot for slot in slots if slot.is_python and proc.catches(slot.status.pid, signum)]
    for slot in able:
        with suppress(OSError):
            linux.signal_main_thread(slot.status.pid, signum)
    return able


def _await_dumps(slots: Sequence[Slot], timeout_s: float) -> None:
    """A dump has no end mark, so it is whole once it has stopped growing."""
    deadline, earlier = time.monotonic() + timeout_s, None
    while slots and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        dumps = [_dump(slot) for slot in slots]
        if dumps == earlier and all(dump.endswith("\n") for dump in dumps):
            return
        earlier = dumps


def _dump(slot: Slot) -> str:
    return os.pread(slot.stacks_fd, 1 << 18, 0).decode(errors="replace")


def _parse(dump: str) -> tuple[Place, ...]:
    first = dump.partition(_HEADER)[2].partition(_HEADER)[0]
    text = _ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), first)
    frames = (frame for frame in reversed(_FRAME.findall(text)) if not _OUR_FILE.search(frame[0]))
    return tuple((file, int(line) if line.isdecimal() else 0, name) for file, line, name in frames)
