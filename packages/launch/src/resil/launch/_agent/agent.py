"""The parts of a running node, wired together. They last from one attempt to the next."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

from resil.core.ipc.channel import Message
from resil.core.records import events
from resil.core.system.environment import NONFINITE_VARIABLE, RESUME_ANYWAY_VARIABLE
from resil.core.system.processes import signal_name
from resil.launch._agent.coordinator import Coordinator
from resil.launch._agent.notices import Notices
from resil.launch._monitoring.hangs import HangWatch
from resil.launch._monitoring.prompts import PromptWatch
from resil.launch._monitoring.recorder import Recorder
from resil.launch._monitoring.stack_sampler import take_stacks
from resil.launch._monitoring.stacks_socket import StacksSocket
from resil.launch._monitoring.timer_service import TimerService
from resil.launch._monitoring.usage import UsageMonitor
from resil.launch._notifications.sinks import EventSinks
from resil.launch._output.run_folder import RunFolder
from resil.launch._output.terminal import flush_consoles, restore_terminal_later
from resil.launch._policy.stacks import describe
from resil.launch._policy.verdict import StopRequest
from resil.launch._process.loop import Loop
from resil.launch._process.slot import Slot
from resil.launch._process.worker_store import Listener
from resil.launch._process.workers import Purpose, Workers
from resil.launch._spec.job import Container, Job
from resil.launch._spec.options import LaunchOptions
from resil.launch._spec.status import ContainerStatus
from resil.timers.internal import TIMER_FILE_VARIABLE


class Agent:
    def __init__(self, options: LaunchOptions, coordinator: Coordinator, undo: ExitStack) -> None:
        """Until `open`, it only listens for notices. Closing `undo` releases all that it holds."""
        self.options, self.coordinator, self._undo = options, coordinator, undo
        self.loop = Loop(undo)
        self.notices = Notices(self.loop, options, undo)
        self.stop_by: float | None = None  # A stop that was asked for must be over at this time.
        self.sinks = EventSinks()

    def reach_out(self) -> None:
        """Begin to hear from the cloud, and to tell those who have asked."""
        self.sinks.gather(
            self.options,
            self.loop,
            lambda: self.coordinator.speaks_for_job,
            lambda: max((slot.counters.steps for slot in self.workers.running), default=0),
            self._undo,
        )
        if self.options.cloud_notices:
            self.notices.listen_to_the_cloud(self._undo)

    def open(self, folder: RunFolder, listener: Listener, job: Job) -> None:
        """Start the reaper and the monitors, once the job has been found."""
        options = self.options
        coordinator = self.coordinator
        loop = self.loop
        undo = self._undo
        self.folder = folder
        self.recorder = Recorder(folder, [self.sinks.on_event, self.notices.check_that_saves_fit])
        undo.callback(self.recorder.close)
        undo.callback(flush_consoles, options.grace_s)
        restore_terminal_later(undo)
        self.notices.listen_for_interrupts(undo)
        self.notices.on_request = self._on_notice
        self.workers = workers = Workers(options, folder, listener, loop, self._on_report, undo)
        self.hangs = HangWatch(
            options, loop, self.recorder, coordinator.raise_alarm, lambda: coordinator.ending
        )
        self.watcher = UsageMonitor(loop, self.recorder.write_in_attempt, coordinator.report_paces)
        undo.callback(self.watcher.close)
        PromptWatch(loop, lambda: workers.running)
        if options.nonfinite:
            workers.environment[NONFINITE_VARIABLE] = options.nonfinite
        if options.resume_anyway:
            workers.environment[RESUME_ANYWAY_VARIABLE] = "1"
        timers = TimerService(loop, lambda: workers.running, self.hangs.timer_expired)
        undo.callback(timers.stop)
        workers.environment[TIMER_FILE_VARIABLE] = timers.path
        stacks = StacksSocket(loop, lambda: describe(take_stacks(workers.active)))
        undo.callback(stacks.close)
        pod = job.pods[job.pod_rank].name
        self.recorder.write(
            events.Launch(pod, job.id, os.getpid(), stacks.name, coordinator.meeting)
        )

    def start(self, containers: Sequence[Container], attempt: int | None, purpose: Purpose) -> None:
        self.stop_by = None
        self.recorder.begin(attempt)
        self.workers.begin_start(containers, attempt, purpose)
        if purpose == "work":  # A timer can expire before the last container has started.
            self.hangs.begin(self.workers.active)
            self.watcher.begin(self.workers.active)
        self.workers.finish_start()
        self.recorder.record_starts(self.workers.active)

    def clean_up(self) -> list[ContainerStatus]:
        """Call this once the containers have ended. It returns their final statuses."""
        self.workers.sweep()
        for memory in self.workers.memories:
            memory.drop_unfinished_turns()
        self.watcher.end()
        self.recorder.record_exits(self.workers.active)
        return [slot.status for slot in self.workers.active]

    def _on_notice(self, request: StopRequest) -> None:
        self.recorder.write(events.Notice(request.reason, signal_name(request.signum)))
        self.coordinator.report_notice(request)

    def _on_report(self, slot: Slot, report: Message) -> None:
        self.recorder.record_report(slot, report, self.workers.active)
        if report["kind"] == "steps_hidden":
            self.hangs.steps_became_hidden()
        elif report["kind"] == "first_step" and not self.options.may_start_again:
            # They were kept only to fork helpers, and one is enough for the last save.
            is_needed = bool(slot.snapshot_memory.files)
            for other in self.workers.active[is_needed:]:
                if not other.status.warm:
                    other.drop_template()
