"""The batch step of a job: it runs srun, and is the one process that may requeue."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from resil.core import ExitStatus, ResilError
from resil.core.records.events import End, FirstStep, WorkerAgreedStop
from resil.core.system.processes import shell_status
from resil.slurm import _commands
from resil.slurm._commands import SlurmError
from resil.slurm._execution import requeue
from resil.slurm._execution.allocations import Allocation, allocations_of_latest_job
from resil.slurm._execution.followers import release_followers
from resil.slurm._execution.requeue import Ending
from resil.slurm._execution.run import JobRun
from resil.slurm._site import Site
from resil.slurm._state.batch import Batch

_CONTROLLER_WAIT_S = 600.0
_KILL_WAIT_S = 3600.0  # This is far above any site's KillWait, in which workers may be saving.
_RETRY_S = 2.0
_TRIES_AFTER_REFUSAL = 3
_POLL_S = 0.1


class Supervisor:
    def __init__(self, batch: Batch) -> None:
        env = os.environ
        self._batch, self._plan = batch, batch.plan()
        self._index = int(env.get("SLURM_ARRAY_TASK_ID", 0))
        self._job_id = env["SLURM_JOB_ID"]
        if "SLURM_ARRAY_JOB_ID" in env:  # An element's own job id can stand for the whole array.
            self._job_id = f"{env['SLURM_ARRAY_JOB_ID']}_{self._index}"
        requeues = int(env.get("SLURM_RESTART_COUNT", 0))
        self._run = JobRun(batch, self._plan, self._index, self._job_id, requeues)
        self._signals: list[int] = []
        self._terminated = False

    def main(self) -> int:
        for signum in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(signum, self._on_signal)
        if self._run.has_finished:
            problem = f"Slurm has started job {self._job_id} again, but it has finished"
            self._run.log(f"{problem}; only resil submit --replace-done runs it again")
            self._release_followers()
            return 0
        if self._run.record.requeues and self._finished_unrecorded():
            return self._finish()
        if (refusal := self._run.begin(lambda: self._terminated)) is not None:
            return refusal
        srun = subprocess.Popen(self._srun_command(), stdin=subprocess.DEVNULL)
        job = self._watch(srun)
        allocations = allocations_of_latest_job(self._run.folder)
        status = self._status_of(srun, allocations[-1])
        if status == 0:
            return self._finish()
        if allocations[-1].of(FirstStep):
            self._run.record.fruitless_losses = 0
        ends = allocations[-1].of(End)
        try:
            job = job or self._show_job()
            lost_node = any(end.lost_node for end in ends)
            for_good = _is_cancelled_by_preemption(job)
            ending = Ending(status, job, time.time(), lost_node, for_good, allocations)
            status = self._settle(ending, {end.broken_host for end in ends if end.broken_host})
        except SlurmError as error:
            status = self._run.end(status or 1, _not_requeued(error))
        try:
            srun.wait(_KILL_WAIT_S)  # If srun still runs, Slurm is about to send it SIGKILL.
        except subprocess.TimeoutExpired:
            self._run.log(f"waited {_KILL_WAIT_S:g} s for Slurm to end srun; leaving it to Slurm")
        return status

    def _on_signal(self, signum: int, frame: object) -> None:
        self._terminated |= signum == signal.SIGTERM
        self._signals.append(signum)

    def _srun_command(self) -> list[str]:
        options = ["--unbuffered", "--export=ALL", *self._plan.srun_options]
        return ["srun", *options, *self._batch.task_command(self._plan)]

    def _watch(self, srun: "subprocess.Popen[bytes]") -> dict[str, str] | None:
        """Wait for srun to end. If Slurm starts to kill the job first, return the job's fields."""
        while srun.poll() is None:
            if not self._signals:
                time.sleep(_POLL_S)
            elif (signum := self._signals.pop()) != signal.SIGTERM:
                srun.send_signal(signum)  # srun passes the signal on to the tasks.
            else:
                with suppress(SlurmError):
                    if requeue.is_being_killed(job := self._show_job()):
                        return job
        return None

    def _status_of(self, srun: "subprocess.Popen[bytes]", allocation: Allocation) -> int | None:
        """Return the status of this allocation, or None if its tasks are still running."""
        agreed = _launchers_status(allocation)
        if srun.returncode is None:
            return 0 if agreed == 0 else None
        status = shell_status(srun.returncode)
        if status == 1 and agreed is not None:
            # srun exits 1 after any out-of-memory kill, even one that resil has recovered from.
            return agreed
        if status == 0 and self._plan.launch_options is None:
            stop_mark = self._batch.stop_mark(self._index, self._run.record.requeues)
            if allocation.of(WorkerAgreedStop) or stop_mark.exists():
                return ExitStatus.STOPPED
        return status

    def _finished_unrecorded(self) -> bool:
        """Whether the launchers had finished when Slurm killed the batch step, or its node died."""
        last = allocations_of_latest_job(self._run.folder)[-1]
        is_ours = last.job_id == self._job_id == self._run.record.job_id
        return is_ours and _launchers_status(last) == 0 and last.requeued_for != "failure"

    def _finish(self) -> int:
        self._run.end(0)
        self._release_followers()
        return 0

    def _release_followers(self) -> None:
        try:
            if self._run.record.requeues or requeue.is_preempted(self._job_fields()):
                release_followers(self._job_id)
        except SlurmError as error:
            self._run.log(f"warning: what waits for this job may need a resil submit ({error})")

    def _settle(self, ending: Ending, broken_nodes: set[str]) -> int:
        record, status = self._run.record, ending.status or 128 + signal.SIGTERM
        decision = requeue.decide(ending, record, self._plan)
        if self._batch.is_cancelled(self._index):
            return self._run.end(status, "it was cancelled")
        if not decision.requeue:
            if requeue.is_being_killed(ending.job) and not decision.note:
                self._run.save()
                return status  # Slurm is ending the job, and decides whether it runs again.
            return self._run.end(status, decision.note)
        record.timeouts += decision.requeue in ("time limit", "notice")
        record.fruitless_losses += decision.requeue == "lost node"
        record.failures += decision.requeue == "failure"
        self._run.record_requeue(decision.requeue)
        self._requeue(ending)
        if broken_nodes:
            self._exclude(broken_nodes, ending.job.get("ExcNodeList", ""))
        return status

    def _requeue(self, ending: Ending) -> None:
        """Requeue the job, and look at it again after any failure. Slurm may have killed scontrol
        as part of the requeue, and a retry must not revive a job that was cancelled meanwhile."""
        deadline, refusals = time.monotonic() + _CONTROLLER_WAIT_S, 0
        was_being_killed = requeue.is_being_killed(ending.job)

        def is_due() -> bool:
            job = self._show_job()
            if requeue.was_requeued(job, self._run.record) or self._batch.is_cancelled(self._index):
                return False
            return was_being_killed or not requeue.is_being_killed(job)

        while is_due():
            try:
                _commands.run("scontrol", "requeue", self._job_id)
                return
            except SlurmError as error:
                if not is_due():
                    return
                refusals += not error.is_silence
                if refusals == _TRIES_AFTER_REFUSAL or time.monotonic() > deadline:
                    raise
                # Slurm may send SIGKILL before the next try. The job's next start clears the note.
                self._run.record.note = _not_requeued(error)
                self._run.save()
                time.sleep(_POLL_S if self._terminated else _RETRY_S)

    def _exclude(self, nodes: set[str], earlier: str) -> None:
        """Slurm allows this only once the job is pending, and starts it only after we have gone."""
        listed = ",".join(sorted(nodes))
        if earlier not in ("", "(null)"):
            listed = f"{earlier},{listed}"
        command = "scontrol", "update", f"JobId={self._job_id}", f"ExcNodeList={listed}"
        # Slurm is signalling all of our processes now, and scontrol inherits this mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            _commands.run(*command)
            self._run.log(f"job {self._job_id} will keep off {listed}")
        except SlurmError as error:
            self._run.log(f"warning: the job may come back to {listed} ({error})")

    def _job_fields(self) -> dict[str, str]:
        answer = _commands.run("scontrol", "--oneliner", "show", "job", self._job_id)
        return _commands.fields(answer)

    def _show_job(self) -> dict[str, str]:
        """Return the job's fields, and wait out a controller that does not answer."""
        deadline = time.monotonic() + _CONTROLLER_WAIT_S
        while True:
            try:
                return self._job_fields()
            except SlurmError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_POLL_S if self._terminated else _RETRY_S)


def _launchers_status(allocation: Allocation) -> int | None:
    """Return the status with which the launchers of all nodes have ended, if they have."""
    ends = allocation.of(End)
    statuses = {end.status for end in ends}
    is_from_all = len(ends) == int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    return statuses.pop() if is_from_all and len(statuses) == 1 else None


def _not_requeued(error: SlurmError) -> str:
    return f"it could not be requeued: {error}; --retry goes on"


def _is_cancelled_by_preemption(job: dict[str, str]) -> bool:
    if not requeue.is_preempted(job):
        return False
    partition = Site().partition(job.get("Partition"), job.get("QOS"))
    return bool(partition and partition.cancels_on_preemption)


if __name__ == "__main__":
    try:
        sys.exit(Supervisor(Batch(Path(sys.argv[1]))).main())
    except ResilError as error:
        sys.exit(f"resil: {error}")
