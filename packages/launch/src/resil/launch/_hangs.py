"""Notice that an attempt has hung, and name the rank that is to blame."""

import logging
import signal
import textwrap
import time
from collections.abc import Mapping, Sequence

from resil.core._durations import format_duration
from resil.core._events import EventWriter
from resil.core._places import describe_place
from resil.core._pulse import DEBUGGER_SECTION
from resil.launch import _stacks
from resil.launch._inside import linux
from resil.launch._loop import Loop
from resil.launch._options import LaunchOptions
from resil.launch._patience import SAMPLES, Limit, Movement, Patience, Stall
from resil.launch._sampling import take_stacks
from resil.launch._slot import Slot
from resil.launch._stacks import Stack
from resil.launch._status import Hang

_log = logging.getLogger("resil.launch")

_TICK_S = 0.1
_LAZY_TICK_S = 1.0  # when nothing can be killed
_LATE_S = 0.5  # a tick that is later than this was held up by a suspension
_IO_BYTES = 1 << 20


class HangWatch:
    def __init__(self, options: LaunchOptions, loop: Loop, events: EventWriter) -> None:
        self._options = options
        self._loop = loop
        self._events = events
        self._limit = Limit(options)
        can_kill = self._limit.kills or options.startup_timeout_s or options.teardown_timeout_s
        self._tick_s = _TICK_S if can_kill else _LAZY_TICK_S
        self._slots: Sequence[Slot] = ()
        self._silent_s = 0.0
        self._warned = self._blamed = self._debugged = False
        self._ticked_at = time.monotonic()
        loop.after(self._tick_s, self._tick)

    def begin(self, slots: Sequence[Slot]) -> None:
        self._slots = slots
        self._patience = Patience(self._options, self._limit)
        self._now = 0.0
        self._blamed = self._debugged = False
        self._ticked_at = time.monotonic()
        self._forget_stall()

    def end(self) -> None:
        self._slots = ()

    def steps_became_hidden(self) -> None:
        if self._slots:
            self._patience.await_new_heartbeat({s.status.name: s.pulse.read() for s in self._slots})

    def timer_expired(self, slot: Slot, scope: str) -> None:
        """Ranks that wait for a hung one time out too, and one of them may be the first."""
        if self._blamed:
            return
        stacks = take_stacks(self._slots or [slot])
        if self._debugged or any(stack.in_debugger for stack in stacks.values()):
            _log.info("the timer %r expired, but a rank has been in the debugger", scope)
        elif stacks:
            name = slot.status.name
            suspect = name if name in stacks and not stacks[name].in_collective else None
            self._blame(self._slots or [slot], stacks, f"the timer {scope!r} expired", suspect)

    def blame_whoever_kept_them_waiting(self) -> None:
        """For when ranks have timed out on a peer, and none has failed by itself."""
        silent = [slot for slot in self._slots if slot.status.went_wrong_at is None]
        stacks = take_stacks(silent)
        if any(not stack.in_collective for stack in stacks.values()):
            self._blame(silent, stacks, "another rank timed out waiting for it")

    def _tick(self) -> None:
        elapsed_s = time.monotonic() - self._ticked_at
        self._ticked_at += elapsed_s
        running = [slot for slot in self._slots if slot.status.running]
        if running:
            self._now += elapsed_s if elapsed_s < self._tick_s + _LATE_S else 0.0
            self._check(running)
        self._loop.after(self._tick_s, self._tick)

    def _check(self, running: Sequence[Slot]) -> None:
        readings = {slot.status.name: slot.pulse.read() for slot in self._slots}
        ending = any(
            not slot.status.running or slot.status.agreed_stop or readings[slot.status.name].exiting
            for slot in self._slots
        )
        if any(r.section and r.section.name == DEBUGGER_SECTION for r in readings.values()):
            self._debugged = True
            self._patience.excuse(self._now)
        stall = self._patience.observe(self._now, readings, ending)
        if stall is None or stall.silent_s < self._silent_s:
            self._forget_stall()
        if stall is None or self._warned:
            return
        self._silent_s = stall.silent_s
        if stall.look_first:
            self._sample(running, stall)
            if not self._movement.known or self._movement.moving:
                return
        if stall.overdue:
            self._act(running, stall)

    def _forget_stall(self) -> None:
        self._movement = Movement()
        self._silent_s = self._sampled_at = 0.0
        self._warned = False

    def _sample(self, running: Sequence[Slot], stall: Stall) -> None:
        """Spread over the second half of the limit, so that looking does not delay a kill. A
        mere warning can wait, and a job that asked for nothing is disturbed less."""
        first_at = stall.limit_s * (0.4 if stall.fatal else 1.0)
        due_at = max(first_at, self._sampled_at + stall.limit_s / 2 / SAMPLES)
        if stall.silent_s >= due_at:
            self._sampled_at = stall.silent_s
            stacks = take_stacks(running, wake=False)
            if any(stack.in_debugger for stack in stacks.values()):
                self._patience.excuse(self._now)
            # A save can spend minutes in one call, but it keeps writing.
            written = {
                slot.status.name: sum(map(linux.io_bytes, slot.group())) // _IO_BYTES
                for slot in running
            }
            self._movement.add({name: (stack, written[name]) for name, stack in stacks.items()})

    def _act(self, running: Sequence[Slot], stall: Stall) -> None:
        readings = [slot.pulse.read() for slot in running]
        stacks = take_stacks(running)
        stopped = [stack for stack in stacks.values() if stack.stopped]  # which we let run
        if not stopped and readings != [slot.pulse.read() for slot in running]:
            return  # it moved at the last moment
        suspended = len(stopped) == len(stacks) > 1
        if suspended or any(stack.in_debugger for stack in stacks.values()):
            self._patience.excuse(self._now)
            return
        in_section = stall.container in stacks and not stacks[str(stall.container)].in_collective
        suspect = stall.container if in_section else None
        if not stall.fatal:
            self._warn(stacks, stall, suspect or _stacks.odd_one_out(stacks))
            return
        hang = self._blame(running, stacks, stall.describe(), suspect, stall.kind == "teardown")
        if stall.kind == "step" and self._limit.note_kill(hang.place):
            doubled = format_duration(self._limit.seconds)
            _log.warning("two kills at the same place: the limit is doubled, to %s", doubled)

    def _warn(self, stacks: Mapping[str, Stack], stall: Stall, suspect: str) -> None:
        self._warned = True
        place = stacks[suspect].place
        where = describe_place(place) if place else None
        self._events.write("stall", container=suspect, silent_s=stall.silent_s, place=where)
        _log.warning(
            "the job may be hung: %s. With --hang-timeout it would be restarted.\n%s",
            stall.describe(),
            textwrap.indent(_stacks.describe(stacks, suspect), "  "),
        )

    def _blame(
        self,
        slots: Sequence[Slot],
        stacks: Mapping[str, Stack],
        reason: str,
        suspect: str | None = None,
        at_teardown: bool = False,
    ) -> Hang:
        name = suspect or _stacks.odd_one_out(stacks)
        stack = stacks[name]
        slot = next(slot for slot in slots if slot.status.name == name)
        slot.status.hang = hang = Hang(
            at=time.monotonic(),
            reason=reason,
            place=stack.place,
            stacks=_stacks.describe(stacks, name),
            at_teardown=at_teardown,
            all_waiting=stack.in_collective and len(stacks) > 1,
        )
        self._events.write("hang", container=name, reason=reason)
        slot.send_signal(signal.SIGKILL, whole_group=True)
        self._blamed = True
        self.end()
        return hang
