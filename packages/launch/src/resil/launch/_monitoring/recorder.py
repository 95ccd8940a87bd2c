"""Turn the starts, reports and exits of containers into the run's events and messages."""

import logging
import re
import time
from collections.abc import Callable, Sequence

from resil.core.ipc.channel import Message
from resil.core.masking import mask_command, mask_message
from resil.core.records import events
from resil.core.records.event_files import EventWriter, event_from
from resil.core.text import format_duration
from resil.launch._output.run_folder import RunFolder
from resil.launch._process.slot import Slot
from resil.launch._spec.entrypoint import command_line

_log = logging.getLogger("resil.launch")

Listener = Callable[[events.Event], None]  # It is called in the main loop, and must not wait.


class Recorder(EventWriter):
    def __init__(self, folder: RunFolder, listeners: Sequence[Listener]) -> None:
        super().__init__(folder.path if folder.writable else None, "launcher")
        self._folder, self._listeners = folder, listeners
        self._logged: set[str] = set()
        self._latest_lapse = ""
        self._attempt: int | None = None
        self._has_stepped = self._has_gone_bad = False
        self.failed_at: float | None = None  # This is when the attempt before went wrong.

    def begin(self, attempt: int | None) -> None:
        """Containers that belong to no attempt, such as a health check, leave no events."""
        self._attempt, self._has_stepped, self._has_gone_bad = attempt, False, False
        self._latest_lapse = ""

    def write(self, event: events.Event) -> None:
        super().write(event)
        for listener in self._listeners:
            listener(event)

    def write_in_attempt(self, event: events.Event) -> None:
        if self._attempt is not None and isinstance(event, events.AttemptEvent):
            event.attempt = self._attempt
            self.write(event)

    def record_starts(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            status = slot.status
            command = mask_command(command_line(slot.container.entrypoint))
            _log.debug("started %s (pid %d): %s", status.name, status.pid, command)
            self.write_in_attempt(events.Start(status.name, status.pid, status.warm, command))
            if not status.warm and self._attempt is not None:
                self._folder.record_environment(status.name, slot.env)

    def record_exits(self, slots: Sequence[Slot]) -> None:
        now = time.monotonic()
        for status in (slot.status for slot in slots):
            ago_s = round(max(now - (status.went_wrong_at or status.ended_at or now), 0), 3)
            self.write_in_attempt(events.Exit(status.returncode, status.name, status.steps, ago_s))

    def record_report(self, slot: Slot, report: Message, active: Sequence[Slot]) -> None:
        match report["kind"]:
            case "remark":
                self._log_once(report["text"], report.get("topic"))
            case "event" if report["fields"]["event"] == "unprotected":
                self._record_lapse(report["fields"])
            case "event":
                self.write_in_attempt(
                    event_from({"container": slot.status.name, **report["fields"]})
                )
            case "nonfinite" if not self._has_gone_bad:
                self._has_gone_bad, step = True, sum(report["position"])
                self.write_in_attempt(events.Nonfinite(step, report["text"], report["action"]))
                if report["action"] == "warn":
                    advice = "with --nonfinite stop or rollback, it would not"
                    _log.warning("%s. Training goes on; %s", report["text"], advice)
            case "steps_hidden":
                self._log_once(
                    "optimizer.step is compiled, so steps cannot be seen; for hang detection, "
                    "call resil.timers.heartbeat() in the loop"
                )
            case "cold_start":
                self._log_once(f"attempt {self._attempt} starts cold: {report['reason']}")
            case "first_step" if not self._has_stepped:
                self._has_stepped = True
                recovery_s = None if self.failed_at is None else report["at"] - self.failed_at
                event = events.FirstStep(recovery_s, **report["origin"])
                if self.failed_at is not None:
                    event.phases = _phases(self.failed_at, slot.began, report)
                self.write_in_attempt(event)
                if recovery_s is not None:
                    kind = "warm" if all(worker.status.warm for worker in active) else "cold"
                    kind = "standby" if slot.was_on_standby else kind
                    took = format_duration(recovery_s)
                    _log.info("training again %s after the failure (%s start)", took, kind)

    def _record_lapse(self, fields: Message) -> None:
        """Each rank may report it, and a full disk does so at each save."""
        problem, traceback = (mask_message(fields.get(key, "")) for key in ("problem", "traceback"))
        if problem != self._latest_lapse:
            self._latest_lapse = problem
            self.write_in_attempt(event_from(fields | {"problem": problem, "traceback": traceback}))
        if (kind := re.sub(r"\d+", "#", problem)) not in self._logged:
            self._logged.add(kind)
            _log.warning("%s", problem)
            if traceback:
                self._folder.log(traceback)

    def _log_once(self, text: str, topic: str | None = None) -> None:
        if (topic or text) not in self._logged:
            self._logged.add(topic or text)
            _log.info("%s", text)


def _phases(failed_at: float, started_at: float, first_step: Message) -> dict[str, float]:
    """Divide a recovery. The first step counts from the last phase that the worker has timed."""
    script_at, timed = first_step["script_began_at"] or started_at, first_step["phases"]
    ready_at = first_step["last_phase_ended_at"] or first_step["at"]
    seconds = {
        "stop": started_at - failed_at,
        "start": script_at - started_at,
        "set-up": ready_at - script_at - sum(timed.values()),
        **timed,
        "first step": first_step["at"] - ready_at,
    }
    return {name: round(took_s, 4) for name, took_s in seconds.items() if took_s > 0}
