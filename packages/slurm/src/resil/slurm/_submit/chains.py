"""`--after`: have a job wait for an experiment, whichever job that has by now.

Slurm's `afterok` waits through requeues, but it is tied to one job, and stays failed if that
fails. So whenever an experiment gets a new job, those that wait for it are pointed at that one.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from resil.core import UsageError
from resil.slurm import _commands
from resil.slurm._commands import SlurmError
from resil.slurm._state.ledger import Job, Ledger
from resil.slurm._state.states import SUBMITTING, UNKNOWN, is_over
from resil.slurm._state.survey import Survey


def jobs_in_chains(ledger: Ledger) -> list[Job]:
    """Return the jobs that may still be waiting, and those that they wait for."""
    waiting = _unfinished_followers(ledger)
    sigs = {sig for job in waiting for sig in ledger.submissions[job.tag].after}
    return [*waiting, *(ledger.entries[sig].jobs[-1] for sig in sigs if sig in ledger.entries)]


def awaited_jobs(ledger: Ledger, found: Survey, sigs: Sequence[str], cluster: str) -> list[str]:
    """Return the jobs that Slurm must see complete. Raises UsageError if one never will."""
    ids = []
    for sig in sigs:
        if sig not in ledger.entries:
            raise UsageError(f"--after: {sig} has no job; submit it first")
        job = ledger.entries[sig].jobs[-1]
        if (state := found.of(job).state) == "COMPLETED":
            continue
        if is_over(state) or state in (UNKNOWN, SUBMITTING):
            fix = f"first run resil retry {sig}" if is_over(state) else "try again later"
            others = ", or name only those to wait for, by signature" if len(sigs) > 1 else ""
            raise UsageError(f"--after: {sig} is {state}; {fix}{others}")
        if cluster == "slurm" and ledger.submissions[job.tag].cluster == "local":
            raise UsageError(f"--after: Slurm cannot wait for {sig}, which runs on this machine")
        ids.append(ledger.id_of(job) or "")
    return ids if cluster == "slurm" else []


def point_at_new_jobs(ledger: Ledger, found: Survey, warn: Callable[[str], None]) -> None:
    """Every commit does this, so it makes up for one that was killed just before it."""
    pending = defaultdict(list)
    for job in _unfinished_followers(ledger):
        if found.of(job).state == "PENDING":
            pending[job.tag].append(found.of(job).job_id)
    for tag, job_ids in pending.items():
        submission = ledger.submissions[tag]
        if submission.cluster == "local":  # Its runner reads the ledger.
            continue
        try:
            awaited = awaited_jobs(ledger, found, submission.after, "slurm")
        except UsageError:  # One of them has yet to be retried.
            continue
        if set(awaited) != set(submission.awaited):
            waits = ":".join(["afterok", *awaited]) if awaited else ""
            words = ["scontrol", "update", f"JobId={','.join(job_ids)}", f"Dependency={waits}"]
            try:
                _commands.run(*words)
                submission.awaited = awaited
            except SlurmError as error:
                warn(
                    f"job {job_ids[0]} still waits for an old job until its owner submits: {error}"
                )


def _unfinished_followers(ledger: Ledger) -> list[Job]:
    latest = (entry.jobs[-1] for entry in ledger.entries.values())
    return [job for job in latest if not job.ended_as and ledger.submissions[job.tag].after]
