"""The containers that run on this node, and the processes that are kept between attempts."""

import logging
import os
import resource
import shutil
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from resil.core import UsageError
from resil.core.ipc.channel import Message
from resil.core.ipc.headers import RestoreDirectives
from resil.core.ipc.link import COUNTERS_FD
from resil.core.system.logs import unless_stalled
from resil.launch._output.relay import Relay
from resil.launch._output.routes import STDERR, STDOUT, Route, Router
from resil.launch._output.run_folder import RunFolder
from resil.launch._process.loop import Loop
from resil.launch._process.slot import Slot
from resil.launch._process.snapshot_memory import SnapshotMemory
from resil.launch._process.spawners import BOOT_FILE, Reaper, Template, boot_environment
from resil.launch._process.standby import Launch, Standby
from resil.launch._process.worker_store import HOST, Listener, WorkerStore
from resil.launch._spec.entrypoint import python_with_torch
from resil.launch._spec.job import Container
from resil.launch._spec.options import LaunchOptions
from resil.launch._spec.status import ContainerStatus

_log = logging.getLogger("resil.launch")

_DESCRIPTORS_PER_SLOT = 32

# A check is an init command or a health check. A spare runs only the script's imports.
Purpose = Literal["work", "check", "spare"]


class Workers:
    def __init__(
        self,
        options: LaunchOptions,
        folder: RunFolder,
        listener: Listener,
        loop: Loop,
        on_report: Callable[[Slot, Message], None],
        undo: ExitStack,
    ) -> None:
        self._options, self._loop, self._on_report = options, loop, on_report
        self._router = Router(options.output, options.role, folder)
        self._slots: dict[int | str, Slot] = {}  # The key is a position, as a rank can change.
        self._emptied_logs: set[object] = set()
        self._store_is_fresh = False
        self.active: list[Slot] = []
        self.environment: dict[str, str] = {}  # Every container gets these variables.
        self.directives = RestoreDirectives()
        self._relay = Relay()
        undo.callback(self._relay.close)
        self.reaper = Reaper(loop, self._on_exit)
        start_host = partial(self.start_helper, "store_host")
        self._store = WorkerStore(listener, loop, start_host, self._end_for_lack_of)
        self._usual_port = listener.port
        self._standby: Standby | None = None
        if options.restart_mode == "standby" and options.may_start_again:
            undo.callback((second := Listener(listener.address, 0)).socket.close)
            second_store = WorkerStore(second, loop, start_host, self._end_for_lack_of)
            self._standby = Standby(loop, second_store)
        self._attempt = 0
        undo.callback(self._shut_down)
        loop.on_signal(signal.SIGWINCH, self._on_resize, undo)
        if signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
            loop.on_signal(signal.SIGTSTP, self._suspend, undo)

    @property
    def statuses(self) -> list[ContainerStatus]:
        self._replace_a_lost_reaper()
        for slot in self.active:
            slot.notice_lost_template()
        return [slot.status for slot in self.active]

    @property
    def running(self) -> list[Slot]:
        return [slot for slot in self.active if slot.status.running]

    @property
    def all_ended(self) -> bool:
        return not any(status.running for status in self.statuses)

    def renew_store(self) -> None:
        """Call this before telling other nodes that we are ready. Their workers may start first."""
        if not self._store_is_fresh:
            self._store.renew()
            self._store_is_fresh = True

    def serve_store(self) -> None:
        """Fork the store's host now, so that it is ready when the workers come."""
        self.renew_store()
        if self._template_with_torch():
            self._store.serve_now()

    def begin_start(
        self, containers: Sequence[Container], attempt: int | None, purpose: Purpose
    ) -> None:
        self._replace_a_lost_reaper()
        self.renew_store()
        self._store_is_fresh = attempt is None
        self.active = [
            self._slot_for(container.name if purpose == "check" else index, container, attempt)
            for index, container in enumerate(containers)
        ]
        standby_pids = []
        if purpose == "work":
            self._attempt = attempt or 0
            standby_pids = self._turn_to_standby(containers)
        for index, (slot, container) in enumerate(zip(self.active, containers, strict=True)):
            if purpose == "check":
                env = {**os.environ, **self.environment, **container.env}
                route = Route(files=(container.log,) if container.log else ())
                routes: Mapping[int, Route] = {STDOUT: route, STDERR: route}
                env.pop("TORCHELASTIC_ERROR_FILE", None)
            else:
                env = self._environment(container, index, attempt or 0, self._store)
                routes = self._router.routes(container, index, attempt or 0)
            pid = standby_pids[index] if standby_pids else 0
            slot.begin_start(container, env, routes, is_spare=purpose == "spare", standby_pid=pid)
        if self._standby and standby_pids:
            self._standby.let_go(to_train=True)

    def finish_start(self) -> None:
        """Wait for each container's pid. The loop runs meanwhile, and so do the first of them."""
        for slot in self.active:
            slot.finish_start()

    @property
    def standby_is_due(self) -> bool:
        """A script that loads its own checkpoint would load an old one, so it gets no standby."""
        options = self._options
        has_more = options.renew_restarts or options.nonfinite == "rollback"
        if not self._standby or self._standby.is_off:
            return False
        if self._attempt >= options.max_restarts and not has_more:
            return False
        return all(slot.counters.steps and slot.snapshot_memory.files for slot in self.active)

    def start_standby(self) -> None:
        assert self._standby
        attempt = self._attempt + 1
        following = {"TORCHELASTIC_RESTART_COUNT": str(attempt)}
        containers = [
            replace(s.container, env={**s.container.env, **following}) for s in self.active
        ]
        self._standby.store.renew()
        self._standby.begin(self.active, self._launches(containers, attempt, self._standby.store))

    def kill(self) -> None:
        for slot in self.running:
            slot.send_signal(signal.SIGKILL, whole_group=True)

    def sweep(self) -> None:
        """Kill whatever the ended containers have left behind, and complete their statuses."""
        for slot in self.active:
            slot.read_reports()
        self._replace_a_lost_reaper()
        templates = [slot.template.pid for slot in self._slots.values() if slot.template]
        if self._store.host_pid is None and not self._store_is_fresh:
            self._store.close()  # A host that is still importing torch is swept too.
        if self._standby and self._standby.store.host_pid is None:
            self._standby.store.close()
        hosts = [store.host_pid or 0 for store in self._stores]
        if survivors := self.reaper.sweep([*templates, *hosts]):
            _log.warning("pids %s outlived SIGKILL; they may be stuck in a driver", survivors)
        self._relay.drain()
        for slot in self.active:
            slot.read_reports()
            slot.collect()

    @property
    def memories(self) -> list[SnapshotMemory]:
        return [slot.snapshot_memory for slot in self._slots.values()]

    def start_helper(self, role: str, fd: int) -> None:
        """Call `_helpers.ROLE.main(fd)` in a process that has torch, or can import it."""
        self._replace_a_lost_reaper()
        if template := self._template_with_torch():
            template.send("helper", [fd], role=role)
            return
        env = {"TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ, **boot_environment(role, channel_fd=3)}
        self.reaper.request_spawn([python_with_torch(), BOOT_FILE], env, {3: fd}, quiet=True)

    def pass_on_error_file(self, name: str) -> None:
        """Copy that container's error file for whoever started the launcher, as torchrun does."""
        target = os.environ.get("TORCHELASTIC_ERROR_FILE")
        for slot in self.active:
            if target and slot.status.name == name:
                source = slot.env.get("TORCHELASTIC_ERROR_FILE", "")
                unless_stalled(partial(shutil.copyfile, source, target), Path(source))

    def _environment(
        self, container: Container, index: int, attempt: int, store: WorkerStore
    ) -> dict[str, str]:
        env = {**os.environ, **self.environment, **container.env}
        error_file = self._router.new_error_file(container, index, attempt)
        env["TORCHELASTIC_ERROR_FILE"] = str(error_file or "")
        if store.port != self._usual_port:
            env["MASTER_PORT"] = str(store.port)
        return env

    def _launches(
        self, containers: Sequence[Container], attempt: int, store: WorkerStore
    ) -> list[Launch]:
        return [
            Launch(c, self._environment(c, i, attempt, store)) for i, c in enumerate(containers)
        ]

    def _turn_to_standby(self, containers: Sequence[Container]) -> list[int]:
        """Return the standby workers that can make this attempt. Their store becomes ours."""
        if not (standby := self._standby) or standby.is_off:
            return []
        if self._options.rendezvous or any(
            c.env.get("GROUP_WORLD_SIZE") != "1" for c in containers
        ):
            standby.give_up("they need a collective job on one node")
        elif any(s.status.steps and not s.snapshot_memory.files for s in self.active):
            standby.give_up("they need a Checkpointer or --auto-resume")
        if pids := standby.pids_for(self._launches(containers, self._attempt, standby.store)):
            self._store, standby.store = standby.store, self._store
            self._store.serve_now()  # The sweep has closed it, if they have not met there yet.
        return pids

    @property
    def _stores(self) -> list[WorkerStore]:
        return [self._store, *([self._standby.store] if self._standby else [])]

    def _slot_for(self, key: int | str, container: Container, attempt: int | None) -> Slot:
        if key not in self._slots:
            shared = self._options, self._loop, self.reaper, self._relay, self.directives
            self._slots[key] = Slot(container.name, *shared, self._on_report)
        is_first = attempt == 0 and container.log not in self._emptied_logs
        if container.log and self._options.output.log_overwrite and is_first:
            self._emptied_logs.add(container.log)
            unless_stalled(partial(os.truncate, container.log, 0), container.log)
        return self._slots[key]

    def _on_exit(self, pid: int, returncode: int) -> None:
        for slot in self.active:
            slot.record_exit(pid, returncode)

    def _end_for_lack_of(self, store: WorkerStore) -> None:
        """This is one more failure to restart from. Standby workers meet it in their turn."""
        if store is self._store:
            for slot in self.running:
                slot.status.died_with = HOST
                slot.signal_quietly(signal.SIGKILL, whole_group=True)

    def _template_with_torch(self) -> Template | None:
        for slot in self._slots.values():
            slot.read_reports()  # A worker offers its template before it connects to the store.
            if (template := slot.template) and template.has_torch and not template.gone:
                return template
        return None

    def _replace_a_lost_reaper(self) -> None:
        """The job's processes have died with it, which is one more failure to restart from."""
        if self.reaper.gone:
            for slot in self._slots.values():
                slot.record_death_with("resil's reaper process")
                slot.drop_template()
            for store in self._stores:
                store.close()
            self._store_is_fresh = False
            self.reaper.replace()

    def _on_resize(self, signum: int) -> None:
        for slot in self.active:
            slot.copy_window_size()
        for slot in self.running:
            slot.signal_quietly(signum, whole_group=True)

    def _suspend(self, signum: int) -> None:
        """Ctrl-Z reaches the launcher alone, because the workers have sessions of their own."""
        for slot in self.running:
            slot.signal_quietly(signal.SIGSTOP, whole_group=True)
        os.kill(os.getpid(), signal.SIGSTOP)
        for slot in self.running:
            slot.signal_quietly(signal.SIGCONT, whole_group=True)

    def _shut_down(self) -> None:
        if self._standby:
            self._standby.let_go(to_train=False)
        for store in self._stores:
            store.close()
        for slot in self._slots.values():
            slot.close()
        if not self.reaper.shut_down():
            _log.warning("gave up waiting for the job's last processes to die")


def check_descriptor_limit(containers: int) -> None:
    needed = max(COUNTERS_FD + 15, _DESCRIPTORS_PER_SLOT * (containers + 2))
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= limit < needed:
        raise UsageError(f"the limit on open files is {limit}; raise it with ulimit -n {needed}")
