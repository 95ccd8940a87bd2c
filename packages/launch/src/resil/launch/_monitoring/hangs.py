"""Notice that an attempt has hung, and name the rank that is to blame."""

import logging
import textwrap
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from resil.core.ipc.counters import DEBUGGER_SECTION
from resil.core.records import events
from resil.core.records.event_files import EventWriter
from resil.core.system import proc
from resil.core.text import describe_place, format_duration
from resil.launch._monitoring.stack_sampler import process_state, take_stacks
from resil.launch._policy.diagnosis import Concern, ConcernKind, Diagnosis, Observation, diagnose
from resil.launch._policy.hang_limit import SAMPLES, HangLimit, Movement, SilenceClock, Stall
from resil.launch._process.loop import Loop
from resil.launch._process.slot import Slot
from resil.launch._spec.options import LaunchOptions

_log = logging.getLogger("resil.launch")

_TICK_S = 0.1
_LAZY_TICK_S = 1.0  # This tick is enough when no limit can kill a worker.
_LATE_S = 0.5  # A tick that is later than this was held up by a suspension.
_IO_BYTES = 1 << 20


class HangWatch:
    """It does not judge a silence alone, because other nodes may know better. It calls
    `raise_alarm`, and the coordinator then has every node `observe`, and `act_on` the diagnosis."""

    def __init__(
        self,
        options: LaunchOptions,
        loop: Loop,
        writer: EventWriter,
        raise_alarm: Callable[[], None],
        others_are_ending: Callable[[], bool],
    ) -> None:
        self._raise_alarm, self._others_are_ending = raise_alarm, others_are_ending
        self._options = options
        self._loop = loop
        self._writer = writer
        self._limit = HangLimit(options)
        can_kill = self._limit.kills or options.startup_timeout_s or options.teardown_timeout_s
        self._tick_s = _TICK_S if can_kill else _LAZY_TICK_S
        self._slots: Sequence[Slot] = ()
        self._watching = self._expecting_beats = False
        self._blamed = self._debugged = self._suspended = False
        self._concern: Concern | None = None  # It lasts for as long as the silence does.
        self._incident: Concern | None = None  # It happened once, and is kept until it is observed.
        self._silent_s = 0.0
        self._ticked_at = time.monotonic()
        loop.after(self._tick_s, self._tick)

    def begin(self, slots: Sequence[Slot]) -> None:
        self._slots, self._watching, self._expecting_beats = slots, True, False
        self._clock = SilenceClock(self._options, self._limit)
        self._now, self._incident = 0.0, None
        self._blamed = self._debugged = self._suspended = False
        self._ticked_at = time.monotonic()
        self._forget_stall()

    def end(self) -> None:
        self._watching = False

    def steps_became_hidden(self) -> None:
        if self._watching:
            self._clock.await_new_heartbeat({s.status.name: s.counters.read() for s in self._slots})

    def timer_expired(self, slot: Slot, scope: str) -> None:
        """Ranks that wait for a hung one time out too, and one of them may be the first."""
        if self._blamed:
            return
        if not self._watching:  # The attempt is ending, so the others are not suspects.
            self._slots = [slot]
        self._record_incident("timer", f"the timer {scope!r} expired", slot.status.name)

    def blame_whoever_kept_them_waiting(self) -> None:
        """Call this when ranks have timed out on a peer, and none has failed by itself."""
        self._record_incident("peer_timeout", "another rank timed out waiting for it")

    def diagnose_alone(self) -> None:
        """Answer an alarm when there is no other node to ask."""
        if diagnosis := diagnose([self.observe()]):
            self.act_on(diagnosis)

    def observe(self) -> Observation:
        incident, self._incident = self._incident, None
        concern = incident or self._concern
        timed = concern.container if concern and concern.kind == "timer" else None
        running = (slot for slot in self._slots if slot.status.running)
        suspects = [s for s in running if s.status.went_wrong_at is None or s.status.name == timed]
        readings = [slot.counters.read() for slot in suspects]
        stacks = take_stacks(suspects)
        stopped = [stack for stack in stacks.values() if stack.stopped]
        in_debugger = any(stack.in_debugger for stack in stacks.values())
        self._suspended = bool(stopped) and len(stopped) == len(stacks)
        if incident:
            if timed and (in_debugger or self._debugged):
                _log.info("%s, but a rank has been in the debugger", incident.reason)
        elif not stopped and readings != [slot.counters.read() for slot in suspects]:
            concern = self._concern = None  # It moved at the last moment.
        elif concern and in_debugger:
            self._clock.excuse(self._now)
        busy = bool(suspects) and self._watching and self._expecting_beats and not concern
        return Observation(concern=concern, busy=busy, debugged=self._debugged).with_stacks(stacks)

    def act_on(self, diagnosis: Diagnosis) -> None:
        """Every node acts on a diagnosis, and the node that has the culprit kills it."""
        concern, hang, name = diagnosis.concern, diagnosis.hang, diagnosis.culprit
        slot = next((slot for slot in self._slots if slot.status.name == name), None)
        if not concern.fatal:
            where = describe_place(hang.place) if hang.place else None
            if slot:
                self._writer.write(events.Stall(name, concern.silent_s, where))
            advice = "With --hang-timeout it would be restarted."
            stacks = textwrap.indent(hang.stacks, "  ")
            _log.warning("the job may be hung: %s. %s\n%s", concern.reason, advice, stacks)
            return
        self._blamed = True
        self.end()
        if slot:
            slot.status.hang = replace(hang, at=time.monotonic())
            self._writer.write(events.Hang(name, hang.reason, concern.silent_s))
            slot.kill()
        if concern.kind == "step":
            factor = self._limit.factor
            self._limit.record_kill(hang.place)
            if self._limit.factor > factor:
                doubled = format_duration(self._limit.seconds)
                _log.warning("two kills at the same place: the limit is doubled, to %s", doubled)

    def _tick(self) -> None:
        elapsed_s = time.monotonic() - self._ticked_at
        self._ticked_at += elapsed_s
        running = [slot for slot in self._slots if slot.status.running]
        if running and self._watching:
            self._now += elapsed_s if elapsed_s < self._tick_s + _LATE_S else 0.0
            self._check(running)
        self._loop.after(self._tick_s, self._tick)

    def _check(self, running: Sequence[Slot]) -> None:
        readings = {slot.status.name: slot.counters.read() for slot in self._slots}
        ending = self._others_are_ending() or any(
            not slot.status.running or slot.status.agreed_stop or readings[slot.status.name].exiting
            for slot in self._slots
        )
        if any(r.section and r.section.name == DEBUGGER_SECTION for r in readings.values()):
            self._debugged = True
            self._clock.excuse(self._now)
        if self._suspended and any(process_state(slot) != "T" for slot in running):
            self._suspended = False
            self._clock.excuse(self._now)
        factor = self._limit.factor
        stall = self._clock.observe(self._now, readings, ending)
        if self._limit.factor < factor:
            _log.info("the hang limit is back to %s", format_duration(self._limit.seconds))
        if stall is None or stall.silent_s < self._silent_s:
            self._forget_stall()
        self._expecting_beats = stall is not None
        if stall is None:
            return
        self._silent_s = stall.silent_s
        if self._concern:
            return
        if stall.look_first:
            self._sample(running, stall)
            if not self._movement.known or self._movement.moving:
                return
        if stall.overdue:
            self._concern = Concern(
                kind=stall.kind,
                reason=stall.describe(),
                fatal=stall.fatal,
                container=stall.container,
                silent_s=self._silent_s,
            )
            self._raise_alarm()

    def _forget_stall(self) -> None:
        self._movement = Movement()
        self._silent_s = self._sampled_at = 0.0
        self._concern = None

    def _sample(self, running: Sequence[Slot], stall: Stall) -> None:
        """Samples are spread over the second half of the limit, so that they do not delay a kill.
        If only a warning is at stake they come later, which disturbs the job less."""
        first_at = stall.limit_s * (0.4 if stall.fatal else 1.0)
        due_at = max(first_at, self._sampled_at + stall.limit_s / 2 / SAMPLES)
        if stall.silent_s >= due_at:
            self._sampled_at = stall.silent_s
            stacks = take_stacks(running, wake=False)
            if any(stack.in_debugger for stack in stacks.values()):
                self._clock.excuse(self._now)
            # A save can spend minutes in one call, but it keeps writing.
            written = {
                slot.status.name: sum(map(proc.io_bytes, slot.group())) // _IO_BYTES
                for slot in running
            }
            self._movement.add({name: (stack, written[name]) for name, stack in stacks.items()})

    def _record_incident(
        self, kind: ConcernKind, reason: str, container: str | None = None
    ) -> None:
        self._incident = Concern(
            kind=kind, reason=reason, container=container, silent_s=self._silent_s
        )
        self._raise_alarm()
