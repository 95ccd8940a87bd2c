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
from resil.core.environment import RUN_DIR_VARIABLE
from resil.core.events import EventWriter
from resil.core.processes import signal_name
from resil.core.text import short_path
from resil.launch._agent import checks, supervision
from resil.launch._agent.agent import Node, check_descriptor_limit
from resil.launch._agent.coordinator import Company
from resil.launch._agent.notices import noting_notices
from resil.launch._agent.resume_args import ResumePoint
from resil.launch._output.run_folder import RunFolder, copying_messages_to
from resil.launch._output.secrets import mask_command, mask_environment
from resil.launch._policy.outcome import JobOver, Outcome, failure_of, stopped
from resil.launch._rendezvous.local import InMemoryMaster, Master
from resil.launch._spec.entrypoint import Entrypoint, check_runnable, command_line
from resil.launch._spec.job import Container, Job, Pod, PodInfo
from resil.launch._spec.options import LaunchOptions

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
        self.master, self._company = master or InMemoryMaster(), Company(self.options)
        if self.options.rendezvous and not master:
            from resil.launch._rendezvous.distributed import (
                Rendezvous,  # one node starts sooner without
            )

            self.master = self._company = Rendezvous(self.options)
        shared = self._company.exists
        self._folder = RunFolder(self.options.run_dir, self.options.run_id, shared=shared)
        self._resume: ResumePoint | None = None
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

    def join_job(self, workers: int, ports: Sequence[int] = ()) -> None:
        info = PodInfo(
            name=socket.gethostname(),
            workers=workers,
            store_address=self._company.address(),
            store_port=self._listener.port,
            ports=tuple(ports),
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
        service: bool = False,
    ) -> Container:
        """`log` may be relative to the run folder. Init containers run first, one by one. A service
        is stopped once all the other containers of the job are done."""
        if isinstance(command, str) or not command:
            raise UsageError("a container's command is a list of words, or an Entrypoint")
        siblings = self.pod.init_containers if init else self.pod.containers
        name = name or f"{'init' if init else 'container'}-{len(siblings)}"
        taken = {"pod", *(each.name for each in (*self.pod.containers, *self.pod.init_containers))}
        if name in taken or not re.fullmatch(r"\w[\w.-]*", name):
            raise UsageError(f"{name!r} cannot name a container; use a new name that suits a file")
        given = {variable: str(value) for variable, value in (env or {}).items()}
        suffix = self._folder.node_suffix if init else ""
        container = Container(
            name=name,
            entrypoint=command if isinstance(command, Entrypoint) else Entrypoint.command(*command),
            env={"POD_NAME": self.pod.name, RUN_DIR_VARIABLE: str(self.run_dir), **given},
            log=self.run_dir / log if log else self._folder.log_path(name + suffix),
            cpus=cpus,
            service=service,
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
        job = self.job
        self._node.start(
            self.pod.containers, job.attempt, purpose="work", serves_store=not job.pod_rank
        )

    def watch(self) -> None:
        """Return when all containers have ended, one has failed, or the job must stop."""
        supervision.watch(self._node, self.options.grace_s)

    def stop(self) -> None:
        """Return when no container is running."""
        supervision.stop(self._node, self.options.grace_s)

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
            if early_end := self._connect(early_notices):
                return early_end
            self._open()
            for signum in early_notices[:1]:
                self._node.signals.ask(signum, f"got {signal_name(signum)}")
            outcome = self._run_job()
            lost_node = bool(outcome.failure and not outcome.failure.cause)
            self._events.write("end", status=int(outcome.exit_status), lost_node=lost_node)
            return int(outcome.exit_status)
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
        self._listener = self._company.listen()
        self._resources.callback(self._listener.socket.close)
        self._find_resume_point()
        self.build_job()
        self._rebuild_pod()
        check_descriptor_limit(len(self.pod.containers))
        # An init container may be what fetches the script.
        for container in self.pod.init_containers[:1] or self.pod.containers:
            check_runnable(container.entrypoint)

    def _connect(self, notices: Sequence[int]) -> int | None:
        """The exit status, if the job cannot be reached."""
        self._resources.callback(self._company.close)
        try:
            self._company.connect(self._folder, notices)
        except KeyboardInterrupt:
            return ExitStatus.INTERRUPTED
        except JobOver as over:
            _log.error("%s", over.outcome.failure.summary if over.outcome.failure else over)
            return over.outcome.exit_status
        self._find_resume_point()
        if self.job.provisional:
            self.build_job()  # with the names and the address that we know now
        return None

    def _find_resume_point(self) -> None:
        if pattern := self.options.resume_if:
            self._resume = ResumePoint(self._substitute(pattern, {}, glob.escape))

    def _open(self) -> None:
        self._folder.create()
        if pod_log := self._folder.log_path(f"pod{self._folder.node_suffix}"):
            if self.options.output.log_overwrite:
                with suppress(OSError):
                    os.truncate(pod_log, 0)
            self._resources.enter_context(copying_messages_to(pod_log))
        self._events = EventWriter(self.run_dir if self._folder.writable else None, "launcher")
        self._resources.callback(self._events.close)
        self._node = Node(self.options, self._folder, self._listener, self._events, self._company)
        self._resources.callback(self._node.close)
        self._company.attach(self._node, self._warm_up)
        self._resources.callback(self._company.detach)
        self._events.write(
            "launch",
            run_id=self.job.id,
            pod=self.pod.name,
            meeting=self._company.meeting,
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

    def _run_job(self) -> Outcome:
        try:
            self._run_init_containers()
            self._enter_attempt(is_first=True)
            while (outcome := self._attempt()).again:
                self._pause(outcome.delay_s)
                self._enter_attempt(is_first=False)
        except JobOver as over:
            outcome = over.outcome
            self._announce(outcome)
        return outcome

    def _run_init_containers(self) -> None:
        self._rebuild_pod()  # the run folder may have other names now, or not be writable
        for container in self.pod.init_containers:
            verdict = checks.run_init(self._node, container, self.options)
            if verdict.outcome != "finished":
                outcome = stopped(verdict.exit_status)
                if verdict.cause:
                    verdict.cause.host = self.pod.name if self._company.exists else ""
                    remark = "no worker was started, as an init command failed"
                    outcome = replace(outcome, failure=failure_of(verdict), remark=remark)
                self._company.withdraw(outcome)
                raise JobOver(outcome)

    def _enter_attempt(self, is_first: bool) -> None:
        self._node.renew_store()
        self._company.check_health_with(self._check_health)
        if self.job.provisional or not is_first:
            self.build_job()
        self._rebuild_pod()  # an init command may have fetched a checkpoint

    def _check_health(self) -> str | None:
        if not self.options.health_check:
            return None
        container = Container(
            name="health-check",
            entrypoint=Entrypoint.command("sh", "-c", self.options.health_check),
            env={"POD_NAME": self.pod.name, RUN_DIR_VARIABLE: str(self.run_dir)},
            log=self._folder.log_path(f"health-check{self._folder.node_suffix}"),
        )
        trouble = checks.check_health(self._node, container, self.options)
        if trouble:
            self._events.write("unfit", reason=trouble)
        return trouble

    def _warm_up(self) -> None:
        if self.job.provisional:  # or it has its templates
            checks.warm_up(self._node, self.pod.containers, self.options)

    def _attempt(self) -> Outcome:
        job, node = self.job, self._node
        self._events.write(
            "attempt",
            attempt=job.attempt,
            checkpoint=self._checkpoint,
            nodes=len(job.pods),
            node_rank=job.pod_rank,
        )
        if self._checkpoint:
            _log.info("resuming from %s", self._checkpoint)
        self.deploy_pod()
        self.watch()
        self.stop()
        ours = node.clean_up()
        ours[0].saved_more = bool(self._resume and self._resume.has_moved_on())
        outcome = self._company.conclude(self.master.share(job, ours))
        self._announce(outcome)
        node.failed_at = node.last_error = None
        if failure := outcome.failure:
            if self._resume and failure.before_progress:
                self._resume.died_before_progress(will_restart=outcome.again)
            if failure.cause and not outcome.again:
                node.pass_on_error_file(failure.cause.name)
            seen_at = (status.went_wrong_at or status.ended_at for status in ours)
            node.failed_at, node.last_error = min(filter(None, seen_at)), outcome.tally.error
        return outcome

    def _pause(self, delay_s: float) -> None:
        signals = self._node.signals
        self._node.loop.wait_for(lambda: signals.request, delay_s)
        if signals.request and not self._company.exists:
            raise JobOver(Outcome(exit_status=signals.request.exit_status))

    def _announce(self, outcome: Outcome) -> None:
        if failure := outcome.failure:
            _log.error("%s", failure.summary)
            self._events.write(
                "failure",
                attempt=self.job.attempt,
                container=failure.cause and failure.cause.name,
                status=outcome.exit_status,
                cause=failure.headline,
                oom_kills=failure.cause and failure.cause.oom_kills,
            )
        if outcome.remark:
            level = logging.ERROR if failure and not outcome.again else logging.INFO
            _log.log(level, "%s", outcome.remark)

    def _substitute(
        self, text: str, values: Mapping[str, str], quote: Callable[[str], str] = str
    ) -> str:
        values = {"{run_dir}": str(self.run_dir), "{run_id}": self._folder.run_id, **values}
        return _PLACEHOLDER.sub(lambda m: quote(values[m[0]]) if m[0] in values else m[0], text)
