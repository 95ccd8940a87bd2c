"""A container's place on this node: its pipes, its template, and the process now running in it."""

import fcntl
import json
import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path

from resil.core import ExitStatus
from resil.core.ipc.channel import Channel, Message
from resil.core.ipc.counters import Counters
from resil.core.ipc.headers import RestoreDirectives
from resil.core.ipc.link import CHANNEL_FD, COUNTERS_FD, LINK_VARIABLE, link_identity
from resil.core.system import proc
from resil.core.system.files import anonymous_file
from resil.core.system.logs import unless_stalled
from resil.launch._output.console import console
from resil.launch._output.relay import Relay, Stream, Tail
from resil.launch._output.routes import STDERR, STDOUT, Route
from resil.launch._probes.stack_dump import STACKS_FD
from resil.launch._process.loop import Loop
from resil.launch._process.snapshot_memory import SnapshotMemory
from resil.launch._process.spawners import BOOT_FILE, Reaper, SpawnError, Template, boot_environment
from resil.launch._spec.entrypoint import command_line, sets_shell_traps
from resil.launch._spec.job import Container
from resil.launch._spec.options import LaunchOptions
from resil.launch._spec.status import ContainerStatus, Nonfinite, Raised
from resil.launch._warm.inputs import PER_ATTEMPT_VARIABLES, PLACE_VARIABLES


class Slot:
    def __init__(
        self,
        name: str,
        options: LaunchOptions,
        loop: Loop,
        reaper: Reaper,
        relay: Relay,
        directives: RestoreDirectives,
        on_report: Callable[["Slot", Message], None],
    ) -> None:
        self._options = options
        self._loop = loop
        self._reaper = reaper
        self._relay = relay
        self._on_report = on_report
        self._channel, self._workers_channel_fd = Channel.pair()
        self.counters, self._counters_fd = Counters.create()
        self.stacks_fd = anonymous_file("resil-stacks")
        fcntl.fcntl(self.stacks_fd, fcntl.F_SETFL, os.O_APPEND)  # So we can empty it safely.
        self._tail = Tail()
        self._streams: dict[int, Stream] = {}
        self._early_exits: dict[int, int] = {}
        self.snapshot_memory = SnapshotMemory()
        self._directives = directives
        self.flight_recorder: Channel | None = None
        self.is_shown, self.was_on_standby = True, False
        self._steps_at_stop = 0
        self.template: Template | None = None
        self.status = ContainerStatus(name=name, returncode=0)
        loop.on_readable(self._channel.fileno(), self.read_reports)

    def close(self) -> None:
        self.drop_template()
        self._loop.forget(self._channel.fileno())
        self._channel.close()
        self.counters.close()
        self._replace_recorder(None)
        self.snapshot_memory.free()
        os.close(self._workers_channel_fd)
        os.close(self._counters_fd)
        os.close(self.stacks_fd)

    def begin_start(
        self,
        container: Container,
        env: Mapping[str, str],
        routes: Mapping[int, Route],
        is_spare: bool,
        standby_pid: int = 0,
    ) -> None:
        """Ask the template for a fork. Every slot does so before any waits in `finish_start`."""
        self.container, self._is_spare, self.began = container, is_spare, time.monotonic()
        self.env = {**env, LINK_VARIABLE: link_identity(self._workers_channel_fd)}
        self.status = ContainerStatus(
            name=container.name,
            service=container.service,
            steps_are_hidden=not self.is_python,
            log=(container.log and str(container.log)) or None,
        )
        self._early_exits.clear()
        self._replace_recorder(None)
        self.is_shown = all(route.shown for route in routes.values())
        self.counters.reset()
        self._route(routes)
        self.was_on_standby = bool(standby_pid)
        if standby_pid:
            self.status.pid, self.status.warm = standby_pid, True
        elif self.template and (staleness := self._staleness(self.template)):
            self._start_cold_because(staleness)
        elif self.template:
            self.template.request_fork(self.env, container.entrypoint.args)

    def finish_start(self) -> None:
        if self.template and not self.was_on_standby:
            try:
                self.status.pid, self.status.warm = self.template.reply()["pid"], True
            except SpawnError as error:
                self._start_cold_because(str(error))
        if not self.status.warm:
            self._spawn()
        if self.status.pid in self._early_exits:
            self.record_exit(self.status.pid, self._early_exits[self.status.pid])

    def drop_template(self) -> None:
        if self.template:
            self.template.close()
            self.template = None

    def copy_window_size(self) -> None:
        for stream in self._streams.values():
            stream.copy_window_size()

    @property
    def is_python(self) -> bool:
        return self.container.entrypoint.kind != "command"

    @property
    def is_stopping(self) -> bool:
        """It has agreed to a stop, and has not trained on, but for a step or two to finish."""
        return self.status.agreed_stop and self.counters.steps <= self._steps_at_stop + 2

    def send_signal(self, signum: int, *, whole_group: bool) -> None:
        self.record_signal(signum)
        self.signal_quietly(signum, whole_group=whole_group)

    def record_signal(self, signum: int) -> None:
        status = self.status
        status.signals_sent.append(signum)
        status.first_signalled_at = status.first_signalled_at or time.monotonic()

    def kill(self) -> None:
        if self.status.running and signal.SIGKILL not in self.status.signals_sent:
            self.send_signal(signal.SIGKILL, whole_group=True)

    def signal_quietly(self, signum: int, *, whole_group: bool) -> None:
        """Send a signal that is not meant to end the process, and so is not put in its status."""
        if not self.status.pid:
            return
        with suppress(ProcessLookupError, PermissionError):
            try:
                (os.killpg if whole_group else os.kill)(self.status.pid, signum)
            except ProcessLookupError:
                if self.status.running:  # It was just forked, and does not lead a group yet.
                    os.kill(self.status.pid, signum)

    def group(self) -> list[int]:
        members = (p for p in proc.processes() if p.group == self.status.pid)
        return [member.pid for member in members if member.state != "Z" and self.status.pid]

    def record_exit(self, pid: int, returncode: int) -> None:
        status = self.status
        if not status.pid:  # The reply with its pid is still on its way to `finish_start`.
            self._early_exits[pid] = returncode
        if pid != status.pid or not status.running:
            return
        self.read_reports()
        status.returncode, status.ended_at = returncode, time.monotonic()
        if status.went_wrong_at is not None and not status.raised and returncode != -signal.SIGKILL:
            self._relay.drain()  # Its last words may show that it was a victim.
            self.collect()
            status.raised = _read_error_file(self.env.get("TORCHELASTIC_ERROR_FILE"), status)

    def notice_lost_template(self) -> None:
        """A worker dies with its template, and then nobody is left to report its exit."""
        if self.template and self.template.gone and self.status.warm:
            self.record_death_with("the template that it was forked from")

    def record_death_with(self, helper: str) -> None:
        if self.status.running and self.status.pid:
            self.status.died_with = helper
            self.record_exit(self.status.pid, -signal.SIGKILL)

    def last_line(self) -> str:
        return "".join(self._tail.lines()[-1:])

    def collect(self) -> None:
        self.status.steps = self.counters.steps
        self.status.snapshot_step = self.counters.snapshot_step
        self.status.ran_s = (self.status.ended_at or time.monotonic()) - self.began
        self.status.log_tail = self._tail.lines()

    def read_reports(self) -> None:
        while report := self._channel.receive(0):
            self._apply(report)
            self._on_report(self, report)

    def _apply(self, report: Message) -> None:
        status = self.status
        status.gpu = report.get("gpu") or status.gpu
        match report["kind"]:
            case "steps_hidden":
                status.steps_are_hidden = True
            case "training":
                status.loop_has_ended = report["has_ended"]
            case "first_step":
                status.restored_step = status.restored_step or report["origin"].get("from_step", 0)
                if self.template and self.template.has_torch and not self.template.complete:
                    self.template.complete = True
                    self.template.send("warm_up", settings=report["settings"])
            case "raised" if report["returncode"] != ExitStatus.STOPPED:
                fields = {key: report[key] for key in Raised.__dataclass_fields__}
                fields["place"] = report["place"] and tuple(report["place"])
                status.raised = status.raised or Raised(**fields)
            case "handler":
                status.handler_signals = report["signals"]
                status.handler_pid = report.get("pid", 0)
                status.left_handler = not report["signals"]
            case "lightning_handler":
                status.lightning_handler = report["active"]
            case "event":
                event = report["fields"]
                status.heard_notice |= event["event"] == "worker_notice"
                if event["event"] == "worker_agreed_stop":
                    self._steps_at_stop = self.counters.steps
                status.agreed_stop |= event["event"] == "worker_agreed_stop"
                status.keeps_state |= event["event"] in ("restore", "save", "trainer_saved")
                if event["event"] == "restore":
                    status.restored_step = event["step"]
            case "nonfinite" if report["action"] != "warn":
                status.nonfinite = Nonfinite(report["action"], tuple(report["position"]))
            case "snapshot_memory":
                status.keeps_state = True
                files = self.snapshot_memory.open(report["folder"])
                with closing(Channel(report["fds"][0])) as reply, suppress(OSError):
                    directives = asdict(self._directives)
                    reply.send("reply", [*files.values()], files=[*files], directives=directives)
            case "keep":
                self.snapshot_memory.keep(report["folder"], report["file"], report["fds"][0])
            case "release":
                self.snapshot_memory.release(report["folder"])
            case "flight_recorder":
                self._replace_recorder(Channel(report["fds"][0]))
            case "template":
                self._adopt_template(report)

    def _replace_recorder(self, channel: Channel | None) -> None:
        if self.flight_recorder:
            self.flight_recorder.close()
        self.flight_recorder = channel

    def _adopt_template(self, report: Message) -> None:
        self.drop_template()
        template = Template("its template", Channel(report["fds"][0]), self._loop, self.record_exit)
        template.pid, template.has_torch = report["pid"], report["has_torch"]
        template.complete = report["complete"] or not self._options.may_start_again
        template.made_for, template.env = self._template_identity(), self.env
        unused = PLACE_VARIABLES.difference(report["variables_used"])
        template.open_variables = {*PER_ATTEMPT_VARIABLES, *unused}
        self.template = template

    def _template_identity(self) -> object:
        entrypoint = self.container.entrypoint
        if self._options.resume_args:  # The template was kept from reading the arguments.
            entrypoint = entrypoint.with_args(())
        return entrypoint, set(self.env), set(self.container.cpus)

    def _staleness(self, template: Template) -> str | None:
        changed = {name for name, value in self.env.items() if template.env.get(name) != value}
        changed -= template.open_variables
        if template.made_for != self._template_identity() or changed - PLACE_VARIABLES:
            return "its command or environment has changed"
        return f"its imports use {min(changed)}, which has changed" if changed else None

    def _start_cold_because(self, reason: str) -> None:
        self.drop_template()
        self._on_report(self, {"kind": "cold_start", "reason": reason})

    def _route(self, routes: Mapping[int, Route]) -> None:
        if not self._streams:
            for number, route in routes.items():
                target = console(number)
                if number == STDERR and target is console(STDOUT) and route == routes[STDOUT]:
                    self._streams[STDERR] = self._streams[STDOUT]  # That keeps them in order.
                    continue
                as_terminal = route.shown and not route.prefix and os.isatty(number)
                self._streams[number] = Stream(target, self._tail, as_terminal=as_terminal)
        for number, stream in self._streams.items():
            self._relay.route(stream, routes[number])

    def _spawn(self) -> None:
        entrypoint, options = self.container.entrypoint, self._options
        argv, env = command_line(entrypoint), self.env
        if self.is_python:
            argv = [argv[0], "-u", BOOT_FILE, entrypoint.target, *entrypoint.args]
            coverage = env.get("WITH_COVERAGE", "").upper() == "ON"
            env = env | boot_environment(
                "worker",
                is_module=entrypoint.kind == "module",
                preload=list(options.preload),
                warm=options.restart_mode != "cold" and not coverage,
                will_restart=options.may_start_again,
                arguments_change=bool(options.resume_args),
                coverage=coverage,
                is_spare=self._is_spare,
            )
        fds = {number: stream.write_fd for number, stream in self._streams.items()}
        fds |= {CHANNEL_FD: self._workers_channel_fd, COUNTERS_FD: self._counters_fd}
        fds[STACKS_FD] = self.stacks_fd
        # Slurm sends its notice to every process, and an uncaught one kills, so it starts out
        # ignored. The exception is a shell with traps, which cannot trap an ignored signal.
        ignored = [] if sets_shell_traps(entrypoint) else [signal.SIGUSR1, signal.SIGUSR2]
        self._reaper.request_spawn(
            argv, env, fds, cpus=self.container.cpus, ignored_signals=ignored
        )
        try:
            self.status.pid = self._reaper.reply()["pid"]
        except SpawnError as error:
            now = time.monotonic()
            self.status.returncode, self.status.ended_at = 127, now
            self.status.raised = Raised(
                at=now, type="NotFoundError", message=f"{argv[0]}: {error}", before_script=True
            )


def _read_error_file(path: str | None, status: ContainerStatus) -> Raised | None:
    """Read what `@record` wrote. It is all we know of a Python that runs behind a shell script."""
    data = path and unless_stalled(Path(path).read_bytes, Path(path))
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        kind, _, message = json.loads(data or "")["message"]["message"].partition(": ")
        at = status.ended_at or 0.0
        return Raised(at=at, type=kind, message=message, returncode=status.exit_status)
    return None
