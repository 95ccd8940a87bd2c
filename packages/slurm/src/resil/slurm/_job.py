"""The batch step of a job: it runs srun, and is the one process that may requeue."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from resil.core import ExitStatus
from resil.core.events import End, Event, FirstStep, WorkerAgreedStop
from resil.core.events.files import load_events
from resil.core.processes import shell_status
from resil.slurm import _commands
from resil.slurm._commands import SlurmError
from resil.slurm._execution import requeue
from resil.slurm._execution.requeue import Ending
from resil.slurm._execution.run import Run
from resil.slurm._state.batch import Batch

_CONTROLLER_WAIT_S = 600.0
_KILL_WAIT_S = 3600.0  # This is far above any site's KillWait, in which workers may be saving.
_RETRY_S = 2.0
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
        self._run = Run(batch, self._plan, self._index, self._job_id, requeues)
        self._signals: list[int] = []
        self._terminated = False

    def main(self) -> int:
        for signum in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(signum, self._on_signal)
        if not self._run.begin(lambda: self._terminated):
            return 1
        earlier = set(map(repr, self._events()))
        srun = subprocess.Popen(self._srun_command(), stdin=subprocess.DEVNULL)
        job = self._watch(srun)
        status = None if srun.returncode is None else shell_status(srun.returncode)
        events = [each for each in self._events() if repr(each) not in earlier]
        kinds, ends = set(map(type, events)), [each for each in events if isinstance(each, End)]
        steps, stops = FirstStep in kinds, WorkerAgreedStop in kinds
        status = _launchers_status(ends) if status == 1 else status
        stop_mark = self._batch.stop_mark(self._index, self._run.record.requeues)
        if status == 0 and self._plan.launch_options is None and (stops or stop_mark.exists()):
            status = ExitStatus.STOPPED
        if status == 0:
            return self._run.end(0)
        if steps:
            self._run.record.fruitless_losses = 0
        try:
            job, lost_node = job or self._show_job(), any(each.lost_node for each in ends)
            ending = Ending(status, job, time.time(), lost_node, _is_cancelled_by_preemption(job))
            status = self._settle(ending, {each.broken_host for each in ends if each.broken_host})
        except SlurmError as error:
            note = f"it could not be requeued: {error}; --retry goes on"
            status = self._run.end(status or 1, note)
        try:
            srun.wait(_KILL_WAIT_S)  # If srun still runs, Slurm is about to send it SIGKILL.
        except subprocess.TimeoutExpired:
            self._run.say(f"waited {_KILL_WAIT_S:g} s for Slurm to end srun; leaving it to Slurm")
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

    def _events(self) -> list[Event]:
        return [*load_events(self._run.folder, FirstStep, WorkerAgreedStop, End)]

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
        self._run.note_requeue(decision.requeue)
        self._requeue(ending)
        if broken_nodes:
            self._exclude(broken_nodes, ending.job.get("ExcNodeList", ""))
        return status

    def _requeue(self, ending: Ending) -> None:
        """Requeue the job, and look at it again after any failure. Slurm may have killed scontrol
        as part of the requeue, and a retry must not revive a job that was cancelled meanwhile."""
        deadline = time.monotonic() + _CONTROLLER_WAIT_S
        timed_out = requeue.is_being_killed(ending.job)
        while timed_out or not requeue.is_being_killed(self._show_job()):
            try:
                _commands.run("scontrol", "requeue", self._job_id)
                return
            except SlurmError as error:
                if requeue.is_being_killed(self._show_job()):
                    return
                if not error.is_silence or time.monotonic() > deadline:
                    raise
                time.sleep(_RETRY_S)

    def _exclude(self, nodes: set[str], earlier: str) -> None:
        """Slurm allows this only once the job is pending, and starts it only after we have gone."""
        listed = ",".join([*[earlier] * (earlier not in ("", "(null)")), *sorted(nodes)])
        command = "scontrol", "update", f"JobId={self._job_id}", f"ExcNodeList={listed}"
        # Slurm is signalling all of our processes now, and scontrol inherits this mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            _commands.run(*command)
            self._run.say(f"job {self._job_id} will keep off {listed}")
        except SlurmError as error:
            self._run.say(f"warning: the job may come back to {listed} ({error})")

    def _show_job(self) -> dict[str, str]:
        deadline = time.monotonic() + _CONTROLLER_WAIT_S
        while True:
            try:
                answer = _commands.run("scontrol", "--oneliner", "show", "job", self._job_id)
                return _commands.fields(answer)
            except SlurmError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_POLL_S if self._terminated else _RETRY_S)


def _launchers_status(ends: list[End]) -> int:
    """srun exits 1 after any out-of-memory kill in its step, even one that resil recovered from."""
    statuses = {each.status for each in ends}
    is_from_all = len(ends) == int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    return statuses.pop() if is_from_all and len(statuses) == 1 else 1


def _is_cancelled_by_preemption(job: dict[str, str]) -> bool:
    if job.get("PreemptTime", "None") == "None":
        return False
    partition = _commands.Site().partition(job.get("Partition"))
    return bool(partition and partition.cancels_on_preemption)


if __name__ == "__main__":
    sys.exit(Supervisor(Batch(Path(sys.argv[1]))).main())
