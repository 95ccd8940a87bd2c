"""The machinery that runs containers on this node, kept from one attempt to the next."""

import logging
import os
import resource
import shutil
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Literal

from resil.core import ResilError, UsageError
from resil.core.events import EventWriter
from resil.core.ipc import COUNTERS_FD, Channel, Message
from resil.core.text import format_duration
from resil.launch._agent.coordinator import Company
from resil.launch._agent.notices import StopSignals
from resil.launch._monitoring.hangs import HangWatch
from resil.launch._monitoring.stack_sampler import take_stacks
from resil.launch._monitoring.stacks_socket import InquiryDesk
from resil.launch._monitoring.timer_service import TimerService
from resil.launch._monitoring.usage import Monitor
from resil.launch._output.relay import Relay
from resil.launch._output.routes import STDERR, STDOUT, Route, Router
from resil.launch._output.run_folder import RunFolder
from resil.launch._output.secrets import mask_command
from resil.launch._output.terminal import flush_consoles, restore_terminal_later
from resil.launch._policy.stacks import describe
from resil.launch._process.loop import Loop
from resil.launch._process.slot import Slot, Template
from resil.launch._process.spawners import BOOT_FILE, Keeper, boot_environment
from resil.launch._process.worker_store import Listener, Store
from resil.launch._spec.entrypoint import command_line, python_with_torch
from resil.launch._spec.job import Container
from resil.launch._spec.options import LaunchOptions
from resil.launch._spec.status import ContainerStatus
from resil.timers import FileTimerRequest
from resil.timers._client import TIMER_FILE_VARIABLE

_log = logging.getLogger("resil.launch")

_DESCRIPTORS_PER_SLOT = 22


class Node:
    def __init__(
        self,
        options: LaunchOptions,
        folder: RunFolder,
        listener: Listener,
        events: EventWriter,
        company: Company,
    ) -> None:
        self.company = company
        self._options = options
        self._folder = folder
        self._events = events
        self._router = Router(options.output, options.role, folder)
        self._slots: dict[int | str, Slot] = {}  # by place in the pod, as a rank can change
        self._emptied_logs: set[object] = set()
        self._said: set[str] = set()
        self._attempt: int | None = 0
        self._store_is_fresh = False
        self._stepping = False
        self.active: list[Slot] = []
        self.failed_at: float | None = None  # when the attempt before this one went wrong
        self.last_error: str | None = None  # the exception that ended it, if one did
        with ExitStack() as undo:
            undo.callback(flush_consoles, options.grace_s)
            restore_terminal_later(undo)
            self.loop = Loop()
            undo.callback(self.loop.close)
            self.signals = StopSignals(self.loop, options, events)
            self._relay = Relay()
            undo.callback(self._relay.close)
            self.keeper = Keeper(self.loop, self._on_exit)
            self._store = Store(listener, self.loop, self._start_store_host)
            undo.callback(self._shut_down)
            self.hangs = HangWatch(options, self.loop, events, company)
            self._monitor = Monitor(self.loop, self._write)
            undo.callback(self._monitor.close)
            self._timers = TimerService(self.loop, self._is_worker, self._on_timer_expiry)
            undo.callback(self._timers.stop)
            self.inquiries = InquiryDesk(self.loop, self._describe_stacks)
            undo.callback(self.inquiries.close)
            self._undo = undo.pop_all()
        self.loop.on_signal(signal.SIGWINCH, self._on_resize)
        if signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
            self.loop.on_signal(signal.SIGTSTP, self._suspend)

    def close(self) -> None:
        self._undo.close()

    @property
    def statuses(self) -> list[ContainerStatus]:
        """Raises ResilError if the job can no longer be supervised."""
        if self.keeper.gone:
            raise ResilError("resil's keeper process was killed, and the workers with it")
        for slot in self.active:
            slot.notice_lost_template()
        return [slot.status for slot in self.active]

    @property
    def all_ended(self) -> bool:
        return not any(status.running for status in self.statuses)

    def renew_store(self) -> None:
        """Call before telling other nodes that we are ready: their workers may start first."""
        if not self._store_is_fresh:
            self._store.renew()
            self._store_is_fresh = True

    def start(
        self,
        containers: Sequence[Container],
        attempt: int | None,
        *,
        purpose: Literal["work", "init", "standby"],
        serves_store: bool = False,
    ) -> None:
        """What has no attempt is left out of the events."""
        self._attempt, self._stepping, is_init = attempt, False, purpose == "init"
        self.renew_store()
        self._store_is_fresh = attempt is None
        if serves_store and self.company.exists and self._template_with_torch():
            self._store.serve_now()  # later the template would be busy with its worker
        self.active = [
            self._slot_for(container.name if is_init else index, container)
            for index, container in enumerate(containers)
        ]
        for index, (slot, container) in enumerate(zip(self.active, containers, strict=True)):
            env = {**os.environ, TIMER_FILE_VARIABLE: self._timers.path, **container.env}
            if is_init:
                route = Route(files=(container.log,) if container.log else ())
                routes: Mapping[int, Route] = {STDOUT: route, STDERR: route}
                env.pop("TORCHELASTIC_ERROR_FILE", None)
            else:
                routes = self._router.routes(container, index, attempt or 0)
                error_file = self._router.new_error_file(container, index, attempt or 0)
                env["TORCHELASTIC_ERROR_FILE"] = str(error_file or "")
            slot.begin_start(container, env, routes, standby=purpose == "standby")
        for slot in self.active:
            slot.finish_start()
        if purpose == "work":
            self.hangs.begin(self.active)
            self._monitor.begin(self.active)
        for slot in self.active:
            status, command = slot.status, mask_command(command_line(slot.container.entrypoint))
            _log.debug("started %s (pid %d): %s", status.name, status.pid, command)
            self._write(
                "start", container=status.name, pid=status.pid, warm=status.warm, command=command
            )
            if not status.warm and attempt is not None:
                self._folder.record_environment(status.name, slot.env)

    def clean_up(self) -> list[ContainerStatus]:
        """Kill what the attempt has left, and complete its statuses."""
        for slot in self.active:
            slot.read_reports()
        templates = [slot.template.pid for slot in self._slots.values() if slot.template]
        if self._store.host_pid is None and not self._store_is_fresh:
            self._store.close()  # a host that is still importing torch is swept too
        if survivors := self.keeper.sweep([*templates, self._store.host_pid or 0]):
            _log.warning("pids %s outlived SIGKILL; they may be stuck in a driver", survivors)
        self._relay.drain()
        self._monitor.end()
        for slot in self.active:
            slot.read_reports()
            slot.collect()
            status = slot.status
            now = time.monotonic()
            self._write(
                "exit",
                container=status.name,
                returncode=status.returncode,
                steps=status.steps,
                ago_s=round(now - (status.went_wrong_at or status.ended_at or now), 3),
            )
        return [slot.status for slot in self.active]

    def pass_on_error_file(self, name: str) -> None:
        """As torchrun does, for whoever started the launcher."""
        target = os.environ.get("TORCHELASTIC_ERROR_FILE")
        for slot in self.active:
            if target and slot.status.name == name:
                with suppress(OSError, KeyError):
                    shutil.copyfile(slot.env["TORCHELASTIC_ERROR_FILE"], target)

    def _slot_for(self, place: int | str, container: Container) -> Slot:
        if place not in self._slots:
            self._slots[place] = Slot(
                container.name, self._options, self.loop, self.keeper, self._relay, self._on_report
            )
        is_first = self._attempt == 0 and container.log not in self._emptied_logs
        if container.log and self._options.output.log_overwrite and is_first:
            self._emptied_logs.add(container.log)
            with suppress(OSError):
                os.truncate(container.log, 0)
        return self._slots[place]

    def _write(self, event: str, **fields: object) -> None:
        if self._attempt is not None:
            self._events.write(event, attempt=self._attempt, **fields)

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            _log.info("%s", text)

    def _on_exit(self, pid: int, returncode: int) -> None:
        for slot in self.active:
            slot.note_exit(pid, returncode)

    def _on_report(self, slot: Slot, report: Message) -> None:
        match report["kind"]:
            case "remark":
                self._say_once(report["text"])
            case "event":
                self._write(report["name"], **report["fields"])
            case "borrow":
                with closing(Channel(report["fds"][0])) as reply, suppress(OSError):
                    files = slot.loans.lend(report["purpose"], report["count"])
                    reply.send("loan", files, last_error=self.last_error)
            case "steps_hidden":
                self.hangs.steps_became_hidden()
                self._say_once(
                    "optimizer.step is compiled, so steps cannot be seen; for hang detection, "
                    "call resil.timers.heartbeat() in the loop"
                )
            case "cold_start":
                self._say_once(f"attempt {self._attempt} starts cold: {report['reason']}")
            case "notice" | "agreed_stop" as kind:
                self._write(f"worker_{kind}", container=slot.status.name)
            case "first_step" if not self._stepping:
                self._stepping = True
                self._on_first_step(report["at"], report["origin"])

    def _is_worker(self, pid: int) -> bool:
        return any(slot.status.pid == pid and slot.status.running for slot in self.active)

    def _on_timer_expiry(self, request: FileTimerRequest) -> None:
        for slot in self.active:
            if slot.status.pid == request.worker_pid and slot.status.running:
                self.hangs.timer_expired(slot, request.scope_id)

    def _describe_stacks(self) -> str:
        return describe(take_stacks(self.active)) or "no worker is running at the moment"

    def _on_first_step(self, at: float, origin: Mapping[str, object]) -> None:
        recovery_s = None if self.failed_at is None else at - self.failed_at
        self._write("first_step", recovery_s=recovery_s, **origin)
        if recovery_s is not None:
            kind = "warm" if all(each.status.warm for each in self.active) else "cold"
            took = format_duration(recovery_s)
            _log.info("training again %s after the failure (%s start)", took, kind)
        if not self._options.may_start_again:  # they were only there to fork the store's host
            for each in self.active:
                each.drop_template()

    def _template_with_torch(self) -> Template | None:
        """One that is not waiting for a worker of its own."""
        for slot in self._slots.values():
            slot.read_reports()  # a worker offers its template before it connects
            template, status = slot.template, slot.status
            is_free = not (status.running and (status.warm or not status.pid))
            if template and template.has_torch and not template.gone and is_free:
                return template
        return None

    def _start_store_host(self, channel_fd: int) -> None:
        if template := self._template_with_torch():
            template.send("host_store", [channel_fd])
            return
        env = {**os.environ, **boot_environment("store_host", channel_fd=3)}
        self.keeper.request_spawn(
            [python_with_torch(), BOOT_FILE], env, {3: channel_fd}, quiet=True
        )

    def _on_resize(self, signum: int) -> None:
        for slot in self.active:
            slot.copy_window_size()
            if slot.status.running:
                slot.signal_quietly(signum, whole_group=True)

    def _suspend(self, signum: int) -> None:
        """Ctrl-Z reaches the launcher alone, as the workers have sessions of their own."""
        running = [slot for slot in self.active if slot.status.running]
        for slot in running:
            slot.signal_quietly(signal.SIGSTOP, whole_group=True)
        os.kill(os.getpid(), signal.SIGSTOP)
        for slot in running:
            slot.signal_quietly(signal.SIGCONT, whole_group=True)

    def _shut_down(self) -> None:
        if self.keeper.gone:  # so its sweep falls to us, as far as process groups reach
            for slot in self.active:
                slot.signal_quietly(signal.SIGKILL, whole_group=True)
        self._store.close()
        for slot in self._slots.values():
            slot.close()
        if not self.keeper.shut_down():
            _log.warning("gave up waiting for the job's last processes to die")


def check_descriptor_limit(containers: int) -> None:
    needed = max(COUNTERS_FD + 15, _DESCRIPTORS_PER_SLOT * (containers + 2))
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= limit < needed:
        raise UsageError(f"the limit on open files is {limit}; raise it with ulimit -n {needed}")
