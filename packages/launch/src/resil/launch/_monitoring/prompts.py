"""Say so when a worker waits for input, and the user cannot see its prompt or cannot answer."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence

from resil.core.ipc.counters import DEBUGGER_SECTION
from resil.core.masking import mask_message
from resil.core.system import proc
from resil.launch._policy.names import name_list
from resil.launch._process.loop import Loop
from resil.launch._process.slot import Slot

_log = logging.getLogger("resil.launch")

_LOOK_S = 2.0


class PromptWatch:
    def __init__(self, loop: Loop, running: Callable[[], Sequence[Slot]]) -> None:
        self._loop, self._running = loop, running
        self._looks: dict[int, tuple[object, int]] = {}  # By pid: its progress, and how often seen.
        loop.after(_LOOK_S, self._look)

    def _look(self) -> None:
        self._loop.after(_LOOK_S, self._look)
        earlier, self._looks = self._looks, {}
        for slot in self._running():
            if (trouble := _trouble_with_input(slot)) and _waits_for_input(slot):
                progress = slot.counters.read(), proc.io_bytes(slot.status.pid)
                then, count = earlier.get(slot.status.pid, (None, 0))
                self._looks[slot.status.pid] = progress, count + 1 if then == progress else 1
                if self._looks[slot.status.pid][1] == 2:
                    line = mask_message(slot.last_line())[-200:]
                    prompt = f". Its last output was {line!r}" if line else ""
                    name = name_list([slot.status.name])
                    _log.warning("%s is waiting for input, but %s%s", name, trouble, prompt)


def _trouble_with_input(slot: Slot) -> str | None:
    if not os.isatty(0):
        return "there is no terminal to type it in"
    return None if slot.is_shown and os.isatty(1) else "its output does not go to this terminal"


def _waits_for_input(slot: Slot) -> bool:
    section = slot.counters.read().section
    if section and section.name == DEBUGGER_SECTION:
        return True
    # In a pipeline, descriptor 0 is another process's output.
    ours = proc.read_link("self/fd/0")
    pids = (member.pid for member in proc.family(slot.status.pid))
    return any(proc.reads_stdin(pid) and proc.read_link(f"{pid}/fd/0") == ours for pid in pids)
