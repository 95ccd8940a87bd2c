"""The life of a job on one node."""

import glob
import logging
import os
import re
import socket
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from resil.core import ExitStatus, UsageError
from resil.core._durations import format_duration
from resil.core._events import EventWriter
from resil.core._link import RUN_DIR_VARIABLE
from resil.core._memory import oom_kill_count
from resil.core._places import short_path
from resil.core._signal_names import signal_name
from resil.launch import _supervision
from resil.launch._entrypoint import Entrypoint, check_runnable, command_line
from resil.launch._job import Container, Job, Pod, PodInfo
from resil.launch._master import InMemoryMaster, Master
from resil.launch._node import Node, check_descriptor_limit
from resil.launch._options import LaunchOptions
from resil.launch._restart import GiveUp, decide, error_identity
from resil.launch._resume import ResumePoint
from resil.launch._run_folder import RunFolder, copying_messages_to
from resil.launch._secrets import mask_command, mask_environment, mask_message
from resil.launch._stop_signals import noting_notices
from resil.launch._store import Listener
from resil.launch._summary import headline, summarize
from resil.launch._verdict import Verdict, judge

_log = logging.getLogger("resil.launch")

_PLACEHOLDER = re.compile(r"\$\{local_rank\}|(?<!\$)\{(?:run_dir|run_id|checkpoint)\}")


class Controller(ABC):
    """Subclass it and override `build_pod`, and perhaps `build_job`; then call `run` once.

    Each attempt goes through `build_job`, `build_pod`, `deploy_pod`, `watch` and `stop`.
    `finalize` is called once, at the end.
    """

    job: Job
    pod: Pod

    def __init__(self, options: LaunchOptions | None = None, master: Master | None = None) -> None:
        self.options = options or LaunchOptions()
        self.master = master or InMemoryMaster()
        self._folder = RunFolder(self.options.run_dir, self.options.run_id)
        pattern = self.options.resume_if
        self._resume = ResumePoint(self._substitute(pattern, {}, glob.escape)) if pattern else None
        self._checkpoint: str | None = None
        self._resources = ExitStack()

    @property
    def run_dir(self) -> Path:
        return self._folder.path

    def build_job(self) -> None:
        """Set `self.job`, by meeting the other pods."""
        self.join_job(workers=1)

    @abstractmethod
    def build_pod(self) -> None:
        """Fill the empty `self.pod`, with `add_container`."""

    def join_job(self, workers: int) -> None:
        listener = self._listener
        info = PodInfo(
            name=socket.gethostname(),
            workers=workers,
            store_address=listener.address,
            store_port=listener.port,
        )
        self.job = self.master.join(self._folder.run_id, info)

    def add_container(
        self,
        command: Entrypoint | Sequence[str],
        *,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        log: str | os.PathLike[str] | None = None,
        cpus: Collection[int] = (),
        init: bool = False,
    ) -> Container:
        """`log` may be relative to the run folder. Init containers run first, one by one."""
        if isinstance(command, str) or not command:
            raise UsageError("a container's command is a list of words, or an Entrypoint")
        siblings = self.pod.init_containers if init else self.pod.containers
        name = name or f"{'init' if init else 'container'}-{len(siblings)}"
        taken = {"pod", *(each.name for each in (*self.pod.containers, *self.pod.init_containers))}
        if name in taken or not re.fullmatch(r"\w[\w.-]*", name):
            raise UsageError(f"{name!r} cannot name a container; use a new name that suits a file")
        given = {variable: str(value) for variable, value in (env or {}).items()}
        container = Container(
            name=name,
            entrypoint=command if isinstance(command, Entrypoint) else Entrypoint.command(*command),
            env={"POD_NAME": self.pod.name, RUN_DIR_VARIABLE: str(self.run_dir), **given},
            log=self.run_dir / log if log else self._folder.log_path(name),
            cpus=cpus,
        )
        siblings.append(container)
        return container

    def entrypoint_for(self, local_rank: int) -> Entrypoint:
        """The options' entry point, with placeholders filled in and resume arguments added."""
        entrypoint = self.options.entrypoint
        if entrypoint is None:
            raise UsageError("there is nothing to run; set LaunchOptions.entrypoint")
        values = {"${local_rank}": str(local_rank)}
        args = [self._substitute(arg, values) for arg in entrypoint.args]
        if self._checkpoint:
            values["{checkpoint}"] = self._checkpoint
            args += [self._substitute(arg, values) for arg in self.options.resume_args]
        return entrypoint.with_args(args)

    def deploy_pod(self) -> None:
        self._node.start(self.pod.containers, self.job.attempt, is_init=False)

    def watch(self) -> None:
        """Return when all containers have ended, one has failed, or the job must stop."""
        _supervision.watch(self._node, self.options.grace_s)

    def stop(self) -> None:
        """Return when no container is running."""
        _supervision.stop(self._node, self.options.grace_s)

    def finalize(self) -> None:
        """Release everything. No process of the job outlives this."""
        self._resources.close()

    def run(self) -> int:
        """Run the job to its end, and return the exit status.

        Raises UsageError, having started nothing, if it cannot be run as described.
        """
        try:
            early_notices = self._resources.enter_context(noting_notices())
            self._prepare()
            self._open()
            for signum in early_notices[:1]:
                self._node.signals.ask(signum, f"got {signal_name(signum)}")
            status = self._run_init_containers() or self._run_attempts()
            self._events.write("end", status=int(status))
            return int(status)
        finally:
            self.finalize()

    def describe(self) -> str:
        """What `run` would start. It starts and writes nothing."""
        with self._resources:
            self._prepare()
        lines = [f"pod {self.pod.name}, run folder {self.run_dir}"]
        for container in (*self.pod.init_containers, *self.pod.containers):
            lines.append(f"{container.name}: {mask_command(command_line(container.entrypoint))}")
            lines += [f"    {name}={v}" for name, v in mask_environment(container.env).items()]
            if container.cpus:
                lines.append(f"    on CPUs {','.join(map(str, sorted(container.cpus)))}")
        return "\n".join(lines)

    def _prepare(self) -> None:
        if sys.platform != "linux":
            raise UsageError("resil launch needs Linux to keep track of a job's processes")
        self._listener = Listener(self.options.master_addr, self.options.master_port)
        self._resources.callback(self._listener.socket.close)
        self.build_job()
        self._rebuild_pod()
        check_descriptor_limit(len(self.pod.containers))
        # An init container may be what fetches the script.
        for container in self.pod.init_containers[:1] or self.pod.containers:
            check_runnable(container.entrypoint)

    def _open(self) -> None:
        self._folder.create()
        if pod_log := self._folder.log_path("pod"):
            if self.options.output.log_overwrite:
                with suppress(OSError):
                    os.truncate(pod_log, 0)
            self._resources.enter_context(copying_messages_to(pod_log))
        self._events = EventWriter(self.run_dir if self._folder.writable else None, "launcher")
        self._resources.callback(self._events.close)
        self._node = Node(self.options, self._folder, self._listener, self._events)
        self._resources.callback(self._node.close)
        self._events.write(
            "launch",
            run_id=self.job.id,
            pod=self.pod.name,
            pid=os.getpid(),
            socket=self._node.inquiries.name,
        )
        if self._folder.writable:
            _log.info("logs are in %s", short_path(self.run_dir))

    def _rebuild_pod(self) -> None:
        self._checkpoint = self._resume.choose() if self._resume else None
        self.pod = Pod(name=self.job.pods[self.job.pod_rank].name)
        for command in self.options.init:
            self.add_container(["sh", "-c", command], init=True)
        self.build_pod()
        if not self.pod.containers:
            raise UsageError("the pod has no container; call add_container in build_pod")

    def _run_init_containers(self) -> int:
        self._rebuild_pod()  # the run folder may have turned out not to be writable
        for container in self.pod.init_containers:
            self._node.start([container], self.job.attempt, is_init=True)
            _supervision.watch(self._node, self.options.grace_s)
            _supervision.stop(self._node, self.options.grace_s)
            verdict = judge(self._node.clean_up(), self._node.signals.request)
            if verdict.outcome == "failed":
                self._explain(verdict, None)
                _log.error("no worker was started, as an init command failed")
            if verdict.outcome != "finished":
                return verdict.exit_status
        if self.pod.init_containers:
            self._rebuild_pod()  # they may have fetched a checkpoint
        return ExitStatus.FINISHED

    def _run_attempts(self) -> int:
        node = self._node
        failures: list[Verdict] = []
        while (verdict := self._attempt()).cause:
            cause = verdict.cause
            if self._resume and self._resume.has_moved_on():
                verdict = replace(verdict, progressed=True)
            failures.append(verdict)
            decision = decide(failures, self.options)
            if self._resume and verdict.progressed is False and not verdict.after_notice:
                self._resume.died_before_progress(will_restart=not isinstance(decision, GiveUp))
            if isinstance(decision, GiveUp):
                _log.error("not restarting: %s", decision.reason)
                node.pass_on_error_file(cause.name)
                return verdict.exit_status
            pause = f" in {format_duration(decision.delay_s)}" if decision.delay_s else ""
            _log.info("restart %d of %d%s", len(failures), self.options.max_restarts, pause)
            node.loop.wait_for(lambda: node.signals.request, decision.delay_s)
            if node.signals.request:
                return node.signals.request.exit_status
            node.failed_at = cause.went_wrong_at or cause.ended_at
            node.last_error = error_identity(verdict)
            self.build_job()
            self._rebuild_pod()
        if verdict.exit_status == ExitStatus.STOPPED:
            _log.info("stopped before the end (exit status 75); run it again to continue")
        return verdict.exit_status

    def _attempt(self) -> Verdict:
        attempt = self.job.attempt
        self._events.write("attempt", attempt=attempt, checkpoint=self._checkpoint)
        if self._checkpoint:
            _log.info("resuming from %s", self._checkpoint)
        oom_before = oom_kill_count()
        self.deploy_pod()
        self.watch()
        self.stop()
        request = self._node.signals.request
        verdict = judge(self.master.share(self.job, self._node.clean_up()), request)
        if verdict.cause:
            oom_now = oom_kill_count()
            unknown = oom_before is None or oom_now is None
            self._explain(verdict, None if unknown else (oom_now or 0) - (oom_before or 0))
        return verdict

    def _explain(self, verdict: Verdict, oom_kills: int | None) -> None:
        assert verdict.cause is not None
        _log.error("%s", mask_message(summarize(verdict, oom_kills)))
        self._events.write(
            "failure",
            attempt=self.job.attempt,
            container=verdict.cause.name,
            status=verdict.exit_status,
            cause=mask_message(headline(verdict.cause)),
            oom_kills=oom_kills,
        )

    def _substitute(
        self, text: str, values: Mapping[str, str], quote: Callable[[str], str] = str
    ) -> str:
        values = {"{run_dir}": str(self.run_dir), "{run_id}": self._folder.run_id, **values}
        return _PLACEHOLDER.sub(lambda m: quote(values[m[0]]) if m[0] in values else m[0], text)
