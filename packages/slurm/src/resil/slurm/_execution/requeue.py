"""Whether a job goes back into the queue. Pure; docs/slurm.md has the table."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from resil.core import ExitStatus
from resil.core.processes import NOTICE_SIGNALS
from resil.slurm._state.batch import Plan, Record

_MOST_FRUITLESS_LOSSES = 3
_EARLY_WARNING_S = 60  # Slurm looks at time limits only now and then
_DEATHS_BY_NOTICE = {128 + signum for signum in NOTICE_SIGNALS}

Reason = Literal["preemption", "time limit", "notice", "lost node"]


class Ending(NamedTuple):
    status: int | None  # of srun; None while it still runs
    job: Mapping[str, str]  # what scontrol shows
    now: float
    lost_node: bool = False


class Decision(NamedTuple):
    requeue: Reason | None = None
    note: str = ""


def is_being_killed(job: Mapping[str, str]) -> bool:
    return job.get("JobState") not in ("RUNNING", "SUSPENDED", "CONFIGURING", "SIGNALING")


def decide(ending: Ending, record: Record, plan: Plan) -> Decision:
    job = ending.job
    if ending.status == 0:
        return Decision()
    if is_being_killed(job):
        # A cancel looks like Slurm's own requeue, and ours would bring that job back to life.
        was_requeued = int(job.get("Restarts", 0)) > record.requeues
        timed_out = job.get("Reason") == "TimeLimit" and not was_requeued
        return _counted("time limit", record, plan) if timed_out else Decision()
    preempted = job.get("PreemptTime", "None") != "None"
    end = job.get("EndTime", "")
    warned = end.isdecimal() and ending.now > int(end) - plan.lead_s - _EARLY_WARNING_S
    # A notice kills a task that has only just started.
    if ending.status == ExitStatus.STOPPED or (
        ending.status in _DEATHS_BY_NOTICE and (preempted or warned)
    ):
        if preempted:
            return Decision("preemption")
        return _counted("time limit" if warned else "notice", record, plan)
    if ending.lost_node:
        if record.fruitless_losses < _MOST_FRUITLESS_LOSSES:
            return Decision("lost node")
        return Decision(
            note=f"it lost a node {record.fruitless_losses + 1} times with no step between"
        )
    return Decision()


def _counted(reason: Reason, record: Record, plan: Plan) -> Decision:
    if record.timeouts < plan.max_num_timeout:
        return Decision(reason)
    return Decision(
        note=f"out of time, and --max-num-timeout is {plan.max_num_timeout}; --retry goes on"
    )
