"""The base of all controllers, which says what this node starts and gets the node ready."""

import glob
import logging
import os
import re
import socket
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import FrameType

from resil.core import ExitStatus, ResilError, UsageError
from resil.core.masking import mask_command, mask_environment, mask_message, mask_text
from resil.core.storage.stores.requests import StoreError
from resil.core.system import proc
from resil.core.system.environment import LAUNCH_VARIABLE, RUN_DIR_VARIABLE
from resil.core.text import short_path
from resil.launch._agent import checks, supervision
from resil.launch._agent.agent import Agent
from resil.launch._agent.auto_resume import ResumableRun
from resil.launch._agent.coordinator import coordinator_for
from resil.launch._agent.resume_args import ResumePoint
from resil.launch._controllers.attempts import AttemptLoop
from resil.launch._monitoring.usage import Watcher
from resil.launch._output.run_folder import RunFolder
from resil.launch._policy.outcome import JobOver, Outcome, given_up
from resil.launch._process.placement import Placement, place_workers
from resil.launch._process.workers import check_descriptor_limit
from resil.launch._rendezvous.master import Master
from resil.launch._rendezvous.node import LocalNode
from resil.launch._spec.entrypoint import Entrypoint, check_runnable, command_line
from resil.launch._spec.job import Container, Job, Pod, PodInfo
from resil.launch._spec.options import LaunchOptions

_log = logging.getLogger("resil.launch")

_PLACEHOLDER = re.compile(r"\$\{local_rank\}|(?<!\$)\{(?:run_dir|run_id|checkpoint)\}")


class Controller(ABC):
    """Runs this node's part of a job. Override `build_pod` to say what it starts, and call `run`.

    Each attempt goes through `build_job`, `build_pod`, `deploy_pod`, `watch` and `stop`. `finalize`
    is called once, at the end. Pods meet through `master`, if one is given.
    """

    job: Job
    pod: Pod

    def __init__(self, options: LaunchOptions | None = None, master: Master | None = None) -> None:
        self.options = options or LaunchOptions()
        self._coordinator = coordinator_for(self.options, master)
        self.master = self._coordinator.master
        self._folder = RunFolder(self.options.run_dir, self.options.run_id, self._coordinator.host)
        self._resume: ResumePoint | None = None
        self._resumable: ResumableRun | None = None
        self._checkpoint: str | None = None
        self._resources = ExitStack()

    @property
    def run_dir(self) -> Path:
        return self._folder.path

    def build_job(self) -> None:
        """Set `self.job` for the next attempt, by calling `join_job`."""
        self.join_job(workers=1)

    @abstractmethod
    def build_pod(self) -> None:
        """Fill the empty `self.pod` by calling `add_container`."""

    def join_job(self, workers: int, ports: Sequence[int] = ()) -> None:
        """Tell the master how many workers this pod has, and set `self.job` from its answer."""
        info = PodInfo(
            name=socket.gethostname(),
            workers=workers,
            store_address=self._coordinator.address,
            store_port=self._listener.port,
            ports=tuple(ports),
        )
        self.job = self.master.join(self._folder.run_id, info)

    def add_container(
        self,
        command: Container | Entrypoint | Sequence[str],
        *,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        log: str | os.PathLike[str] | None = None,
        cpus: Collection[int] = (),
        init: bool = False,
        service: bool = False,
    ) -> Container:
        """Add a process to the pod. `log` may be relative to the run folder. Init containers run
        first, one by one. A service is stopped once all the job's other containers are done."""
        made = command if isinstance(command, Container) else self.new_container(command)
        siblings = self.pod.init_containers if init else self.pod.containers
        name = name or made.name or f"{'init' if init else 'container'}-{len(siblings)}"
        taken = {
            "pod",
            *(added.name for added in (*self.pod.containers, *self.pod.init_containers)),
        }
        if name in taken or not re.fullmatch(r"\w[\w.-]*", name):
            raise UsageError(f"{name!r} cannot name a container; use a new name that suits a file")
        suffix = self._folder.node_suffix if init else ""
        container = replace(
            made,
            name=name,
            env={variable: str(value) for variable, value in {**made.env, **(env or {})}.items()},
            log=self.run_dir / log if log else made.log or self._folder.log_path(name + suffix),
            cpus=cpus or made.cpus,
            service=service or made.service,
        )
        siblings.append(container)
        return container

    def new_container(
        self,
        command: Entrypoint | Sequence[str] | None = None,
        *,
        env: Mapping[str, str] | None = None,
        log: str | os.PathLike[str] | None = None,
    ) -> Container:
        """Describe a process for `add_container`. The default is the options' entry point."""
        command = self.entrypoint_for(len(self.pod.containers)) if command is None else command
        if isinstance(command, str) or not command:
            raise UsageError("a container's command is a list of words, or an Entrypoint")
        return Container(
            name="",
            entrypoint=command if isinstance(command, Entrypoint) else Entrypoint.command(*command),
            env={"POD_NAME": self.pod.name, RUN_DIR_VARIABLE: str(self.run_dir), **(env or {})},
            log=self.run_dir / log if log else None,
        )

    def pod_replicas(self) -> int:
        """Return how many workers the options ask for on this node."""
        return len(self._placements)

    def save_pod_log(self, info: object) -> None:
        """Add a line to `pod.log`, with its secrets masked."""
        self._folder.log(mask_text(mask_message(str(info))))

    def save_pod_env(self) -> None:
        """Write each container's variables to `env/`, as a cold start does by itself."""
        for container in (*self.pod.init_containers, *self.pod.containers):
            self._folder.record_environment(container.name, {**os.environ, **container.env})

    @property
    def watcher(self) -> Watcher:
        """It samples what the workers use. It exists from the first `deploy_pod` on."""
        return self._agent.watcher

    @cached_property
    def _placements(self) -> list[Placement]:
        return place_workers(self.options)

    def entrypoint_for(self, local_rank: int) -> Entrypoint:
        """Return the options' entry point, with its placeholders and resume arguments filled in."""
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
        """Start the containers of `self.pod`."""
        if self.job.pod_rank == 0:
            self._agent.workers.serve_store()
        self._agent.start(self.pod.containers, self.job.attempt, "work")

    def watch(self) -> None:
        """Return when all containers have ended, one has failed, or the job must stop."""
        supervision.watch(self._agent)

    def stop(self) -> None:
        """Return when no container is running."""
        supervision.stop(self._agent)

    def signal_handler(self, sigint: int, frame: FrameType | None) -> None:
        """Ask the job to stop, on the signal with this number. `frame` is always None, because this
        is called from the launcher's loop, and not at the moment of the signal."""
        self._agent.notices.stop_on_signal(sigint)

    def finalize(self) -> None:
        """Release everything. No process of the job outlives this."""
        self._resources.close()

    def run(self) -> int:
        """Run the job to its end, and return the exit status.

        Raises UsageError, having started nothing, if it cannot be run as described.
        """
        try:
            self._agent = agent = Agent(self.options, self._coordinator, self._resources)
            agent.notices.on_signal = lambda signum: self.signal_handler(signum, None)
            try:
                agent.reach_out()
                self._prepare()
                if outcome := self._connect():
                    has_lost_a_node = outcome.blames_a_node
                else:
                    attempts = AttemptLoop(
                        self, agent, self._rebuild_pod, self._resume, self._resumable
                    )
                    outcome = attempts.run()
                    has_lost_a_node = attempts.has_lost_a_node(outcome)
            except ResilError as error:
                status = ExitStatus.USAGE if isinstance(error, UsageError) else 1
                agent.sinks.on_end(status, str(error))
                raise
            status, failure = int(outcome.exit_status), outcome.failure
            if status == ExitStatus.STOPPED or has_lost_a_node:
                status = self.options.stopped_exit_code or status
            agent.sinks.on_end(status, failure.summary if failure else None, outcome.remark)
            return status
        finally:
            self.finalize()

    def describe(self) -> str:
        """Return a description of what `run` would start. Nothing is started or written."""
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
        if proc.read_link("self") != str(os.getpid()):
            fix = "mount a new one, as unshare --mount-proc does"
            raise UsageError(f"/proc is missing, or shows another PID namespace; {fix}")
        self._listener = self._coordinator.listen()
        self._resources.callback(self._listener.socket.close)
        self._find_resume_point()
        self.build_job()
        self._rebuild_pod()
        check_descriptor_limit(len(self.pod.containers))
        # An init container may be what fetches the script.
        for container in self.pod.init_containers[:1] or self.pod.containers:
            check_runnable(container.entrypoint)

    def _connect(self) -> Outcome | None:
        """Find the job and get this node ready. There is an outcome only if that fails."""
        agent, folder, undo = self._agent, self._folder, self._resources
        try:
            self._coordinator.connect(folder, agent.loop, agent.notices, undo)
        except KeyboardInterrupt:
            return Outcome(exit_status=ExitStatus.INTERRUPTED)
        except JobOver as over:
            _log.error("%s", over.outcome.failure.summary if over.outcome.failure else over)
            return over.outcome
        self._find_resume_point()
        if self.job.provisional:
            self.build_job()  # The job's names and our address are known only now.
        launch = self._coordinator.meeting or os.urandom(8).hex()
        plan, run = {LAUNCH_VARIABLE: launch}, None
        if self.options.auto_resume and self.options.entrypoint:
            self._resumable = ResumableRun(self.options, self.run_dir, folder.run_id, launch)
            try:
                run = self._resumable.claim(self._coordinator.speaks_for_job, undo)
            except StoreError as error:  # Like a lost node, this may be over by the next launch.
                _log.error("%s", error)
                return given_up(str(error))
            plan |= self._resumable.variables()
            folder.state = run.folder
        folder.create(undo, self.options)
        agent.open(folder, self._listener, self.job)
        agent.workers.environment |= plan
        node = LocalNode(
            agent.workers,
            agent.hangs,
            lambda: checks.check_health(agent, self.pod),
            self._warm_up,
            run,
        )
        self._coordinator.attach(node, undo)
        if folder.writable:
            _log.info("logs are in %s", short_path(self.run_dir))
        return None

    def _find_resume_point(self) -> None:
        if pattern := self.options.resume_if:
            self._resume = ResumePoint(self._substitute(pattern, {}, glob.escape))

    def _rebuild_pod(self) -> str | None:
        """Return the file that --resume-if has chosen for it."""
        self._checkpoint = self._resume.choose() if self._resume else None
        self.pod = Pod(name=self.job.pods[self.job.pod_rank].name)
        for command in self.options.init:
            self.add_container(["sh", "-c", command], init=True)
        self.build_pod()
        if not self.pod.containers:
            raise UsageError("the pod has no container; call add_container in build_pod")
        return self._checkpoint

    def _warm_up(self) -> None:
        if self.job.provisional:  # A node that has run before has its templates already.
            checks.warm_up(self._agent, self.pod)

    def _substitute(
        self, text: str, values: Mapping[str, str], quote: Callable[[str], str] = str
    ) -> str:
        values = {"{run_dir}": str(self.run_dir), "{run_id}": self._folder.run_id, **values}
        return _PLACEHOLDER.sub(lambda m: quote(values[m[0]]) if m[0] in values else m[0], text)


ControllerBase = Controller
"""Another name for `Controller`, since PaddlePaddle divides that class in two."""
