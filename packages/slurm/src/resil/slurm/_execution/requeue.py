"""Decide whether a job goes back into the queue. docs/guides/slurm.md has the rules as a table."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from resil.core import ExitStatus
from resil.core.system.processes import NOTICE_SIGNALS
from resil.slurm._execution.allocations import Allocation, stalled_requeues
from resil.slurm._state.batch import BatchPlan, JobRecord

_MOST_FRUITLESS_LOSSES = 3
_EARLY_NOTICE_S = 60  # Slurm checks time limits only now and then, so a notice can come early.
_DEATHS_BY_NOTICE = {128 + signum for signum in NOTICE_SIGNALS}

Reason = Literal["preemption", "time limit", "notice", "lost node", "failure"]


class Ending(NamedTuple):
    status: int | None  # This is srun's exit status, or None while srun still runs.
    job: Mapping[str, str]  # These are the fields that `scontrol show job` prints.
    now: float
    lost_node: bool = False
    is_preempted_for_good: bool = False  # Its partition has PreemptMode=CANCEL.
    allocations: Sequence[Allocation] = ()  # The one that is ending comes last.


class Decision(NamedTuple):
    requeue: Reason | None = None
    note: str = ""


def is_being_killed(job: Mapping[str, str]) -> bool:
    return job.get("JobState") not in ("RUNNING", "SUSPENDED", "CONFIGURING", "SIGNALING")


def is_preempted(job: Mapping[str, str]) -> bool:
    return job.get("PreemptTime", "None") != "None"


def was_requeued(job: Mapping[str, str], record: JobRecord) -> bool:
    return int(job.get("Restarts", 0)) > record.requeues


def decide(ending: Ending, record: JobRecord, plan: BatchPlan) -> Decision:
    job = ending.job
    if ending.status == 0:
        return Decision()
    if is_being_killed(job):
        # A cancel looks like Slurm's own requeue, and requeueing would revive a cancelled job.
        if was_requeued(job, record):
            return Decision()
        if ending.is_preempted_for_good:
            return Decision("preemption")
        timed_out = job.get("Reason") == "TimeLimit"
        return _counted("time limit", ending, record, plan) if timed_out else Decision()
    preempted = is_preempted(job)
    end = job.get("EndTime", "")
    warned = end.isdecimal() and ending.now > int(end) - plan.lead_s - _EARLY_NOTICE_S
    # A task that has only just started has no handler yet, so a notice kills it.
    died_of_notice = ending.status in _DEATHS_BY_NOTICE and (preempted or warned)
    if ending.status == ExitStatus.STOPPED or died_of_notice:
        if preempted:
            return Decision("preemption")
        return _counted("time limit" if warned else "notice", ending, record, plan)
    if ending.lost_node:
        if record.fruitless_losses < _MOST_FRUITLESS_LOSSES:
            return Decision("lost node")
        losses = record.fruitless_losses + 1
        return Decision(note=f"it lost a node {losses} times with no step between")
    return Decision("failure") if record.failures < plan.dependents else Decision()


def _counted(reason: Reason, ending: Ending, record: JobRecord, plan: BatchPlan) -> Decision:
    if (stalled := stalled_requeues(ending.allocations)) >= plan.max_stalled_requeues:
        latest = ending.allocations[-1]
        problem = f"it has not got past step {max(latest.resume_steps)} in {stalled} requeues"
        return Decision(note=f"{problem}: {latest.why_it_kept_nothing}; mend that, and retry")
    if record.timeouts < max(plan.max_num_timeout, plan.dependents):
        return Decision(reason)
    limit = f"--max-num-timeout is {plan.max_num_timeout}"
    return Decision(note=f"out of time, and {limit}; --retry goes on")
