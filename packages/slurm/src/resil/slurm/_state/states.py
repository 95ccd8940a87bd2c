"""Work out which state a job is in, and whether its experiment should get another job."""

from typing import Literal

from resil.slurm._commands import JobStatus
from resil.slurm._config import SubmitRules
from resil.slurm._state.batch import JobRecord

UNKNOWN, MISSING, SUBMITTING = "UNKNOWN", "MISSING", "SUBMITTING"
_FINAL = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"}
# sacct also shows these during a requeue. But it is asked only once squeue has dropped the job, and
# squeue shows a requeue as COMPLETING and then PENDING.
_FINAL |= {"PREEMPTED", "NODE_FAIL", MISSING}
STATES = _FINAL | {"PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "COMPLETING", "REQUEUED"}
STATES |= {UNKNOWN, SUBMITTING}


def is_over(state: str | None) -> bool:
    return state in _FINAL


def state_after_queue(
    accounted: JobStatus | None, has_accounting: bool, record: JobRecord | None, cancelled: bool
) -> str:
    """Return the state of a job that squeue no longer lists, from whatever else is known."""
    if record and record.exit_status == 0:
        return "COMPLETED"
    if accounted and is_over(accounted.state):
        return accounted.state
    if cancelled:
        return "CANCELLED"
    if record and record.exit_status is not None:
        return "FAILED"
    return MISSING if has_accounting else UNKNOWN


def decide(
    state: str | None, rules: SubmitRules
) -> Literal["submit", "replace", "leave", "unsure"]:
    if state is None:
        return "submit"
    if state in (UNKNOWN, SUBMITTING):
        return "leave" if not rules.resubmits and state == UNKNOWN else "unsure"
    if not is_over(state):
        return "replace" if rules.replace else "leave"
    again = rules.replace_done if state == "COMPLETED" else rules.retry or rules.replace
    return "submit" if again or rules.fresh else "leave"
