"""Run one attempt after another on this node, by calling a controller's documented steps."""

import logging
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from resil.core import ExitStatus, ResilError
from resil.core.records import events
from resil.core.system.logs import unless_stalled
from resil.launch._agent import checks, last_save
from resil.launch._agent.agent import Agent
from resil.launch._agent.auto_resume import ResumableRun
from resil.launch._agent.resume_args import ResumePoint
from resil.launch._policy.outcome import JobOver, Outcome, given_up
from resil.launch._probes import compile_cache
from resil.launch._rendezvous.master import Master
from resil.launch._spec.job import Job, Pod
from resil.launch._spec.status import ContainerStatus

_log = logging.getLogger("resil.launch")


class ControllerSteps(Protocol):
    """The members of `Controller` that an attempt goes through. A user may override each."""

    job: Job
    pod: Pod
    master: Master

    def build_job(self) -> None: ...
    def deploy_pod(self) -> None: ...
    def watch(self) -> None: ...
    def stop(self) -> None: ...


class AttemptLoop:
    def __init__(
        self,
        steps: ControllerSteps,
        agent: Agent,
        rebuild_pod: Callable[[], str | None],
        resume: ResumePoint | None,
        resumable: ResumableRun | None,
    ) -> None:
        """`rebuild_pod` returns the file that --resume-if has chosen for the new pod."""
        self._steps = steps
        self._agent = agent
        self._coordinator = agent.coordinator
        self._rebuild_pod = rebuild_pod
        self._resume = resume
        self._resumable = resumable
        self._began_at = time.monotonic()
        self._checkpoint: str | None = None
        self._furthest: Sequence[ContainerStatus] = ()  # These are of the last attempt with steps.
        self._is_broken = False  # A GPU of this node has failed.

    def run(self) -> Outcome:
        outcome = self._run_job()
        if outcome.exit_status == ExitStatus.FINISHED:
            folder = self._agent.folder.path
            unless_stalled(lambda: compile_cache.delete_from(folder), folder)
            if (
                self._resumable
                and self._steps.job.pod_rank == 0
                and not self._steps.job.provisional
            ):
                self._resumable.finish([slot.status for slot in self._agent.workers.active])
        end = events.End(int(outcome.exit_status), self.has_lost_a_node(outcome))
        if self._is_broken:
            end.broken_host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self._agent.recorder.write(end)
        return outcome

    def has_lost_a_node(self, outcome: Outcome) -> bool:
        return outcome.blames_a_node or self._is_broken

    def _run_job(self) -> Outcome:
        agent = self._agent
        try:
            self._rebuild_pod()  # The run folder may have other names now, or not be writable.
            checks.run_init_commands(agent, self._steps.pod)
            self._enter_attempt(is_first=True)
            while (outcome := self._run_attempt()).again:
                # Nodes that change may take their memory along, and a roll-back frees it.
                if not outcome.failure or (outcome.roll_back and outcome.roll_back.past_snapshots):
                    last_save.save_snapshots(agent, self._steps.job, outcome)
                self._roll_back(outcome)
                agent.loop.wait_for(lambda: agent.notices.request, outcome.delay_s)
                self._enter_attempt(is_first=False)
        except JobOver as over:
            outcome = over.outcome
            self._announce(outcome)
        except ResilError as error:
            last_save.save_snapshots(agent, self._steps.job, given_up(str(error)))
            raise
        last_save.save_snapshots(agent, self._steps.job, outcome)
        if outcome.exit_status != ExitStatus.FINISHED:
            last_save.report_loss(agent, self._furthest, was_stopped=not outcome.failure)
        if outcome.remark and not outcome.failure:
            _log.info("%s", outcome.remark)
        return outcome

    def _enter_attempt(self, is_first: bool) -> None:
        self._agent.workers.renew_store()
        self._coordinator.prepare_attempt()
        if self._steps.job.provisional or not is_first:
            self._steps.build_job()
        self._checkpoint = self._rebuild_pod()  # An init command may have fetched a checkpoint.

    def _run_attempt(self) -> Outcome:
        job, agent = self._steps.job, self._agent
        agent.recorder.write(
            events.Attempt(job.attempt, self._checkpoint, len(job.pods), job.pod_rank)
        )
        if self._checkpoint:
            _log.info("resuming from %s", self._checkpoint)
        directives = agent.workers.directives
        directives.attempt, directives.address = job.attempt, None
        directives.running_s = time.monotonic() - self._began_at
        if len(job.pods) > 1:
            directives.address = self._coordinator.address
        self._steps.deploy_pod()
        self._steps.watch()
        self._steps.stop()
        ours = agent.clean_up()
        if not self._furthest or any(s.steps or s.snapshot_step is not None for s in ours):
            self._furthest = ours
        ours[0].saved_more = bool(self._resume and self._resume.has_moved_on())
        outcome = self._coordinator.conclude(self._steps.master.share(job, ours))
        self._announce(outcome)
        seen_at = (status.went_wrong_at or status.ended_at for status in ours)
        agent.recorder.failed_at = min(filter(None, seen_at)) if outcome.failure else None
        failure = outcome.failure
        cause = failure and failure.cause
        self._is_broken = bool(failure) and any(status.gpu_fault for status in ours)
        if outcome.node_leaves and cause and any(status.name == cause.name for status in ours):
            outcome = replace(outcome, again=False)
            self._coordinator.withdraw(outcome)
        if failure and not outcome.again:
            if self._resume and failure.before_progress:
                self._resume.suggest_rolling_back()
            if cause:
                agent.workers.pass_on_error_file(cause.name)
        return outcome

    def _roll_back(self, outcome: Outcome) -> None:
        workers = self._agent.workers
        workers.directives.faults += bool(outcome.failure)
        workers.directives.skips = outcome.history.skips
        if retry := outcome.retry:
            self._agent.recorder.write_in_attempt(events.Rollback(retry.step, retry.skip))
        if outcome.roll_back and outcome.roll_back.past_checkpoint and self._resume:
            self._resume.roll_back()
        if outcome.roll_back and outcome.roll_back.past_snapshots:
            workers.directives.distrust = True
            for memory in workers.memories:
                memory.free()
            _log.warning(
                "the same exception came again after step %d, so the snapshot may hold its "
                "cause; going back to the disk, or to step 0 if nothing is saved",
                outcome.history.snapshot_step,
            )

    def _announce(self, outcome: Outcome) -> None:
        if failure := outcome.failure:
            _log.error("%s", failure.summary)
            self._agent.recorder.write(failure.as_event(outcome, self._steps.job.attempt))
            if outcome.remark:
                _log.log(logging.INFO if outcome.again else logging.ERROR, "%s", outcome.remark)
