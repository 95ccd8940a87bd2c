"""What a job's events show of its allocations, which are its runs from one requeue to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from resil.core.records import events
from resil.core.records.event_files import load_events

Kind = TypeVar("Kind", bound=events.Event)
ResumeSteps = tuple[int, ...]

_SAVES = (events.Save, events.TrainerSaved, events.SnapshotSaved)
_KINDS: tuple[type[events.Event], ...] = (events.JobStart, events.Requeue, events.End, *_SAVES)
_KINDS += (events.Attempt, events.Restore, events.FirstStep, events.WorkerAgreedStop)
_KINDS += (events.Nonfinite, events.Unprotected)


@dataclass
class Allocation:
    job_id: str
    record: list[events.Event] = field(default_factory=list)

    def of(self, *kinds: type[Kind]) -> list[Kind]:
        return [event for event in self.record if isinstance(event, kinds)]

    @property
    def requeued_for(self) -> str | None:
        """resil's reason to requeue the job after it. If Slurm did that, there is none."""
        return next((requeue.reason for requeue in self.of(events.Requeue)), None)

    @property
    def keeps_state(self) -> bool:
        """Whether the script has used a Checkpointer or one of resil's callbacks."""
        return bool(self.of(events.Restore, *_SAVES))

    @property
    def resume_steps(self) -> ResumeSteps:
        """The steps from which its first attempt went on. They are empty if resil cannot know.

        A script with several loops restores each of them, and may get further in any one.
        """
        first = min((attempt.attempt for attempt in self.of(events.Attempt)), default=0)
        steps = [restore.step for restore in self.of(events.Restore) if restore.attempt == first]
        # A checkpoint that holds only weights leaves the optimizer's own count at 0.
        had_checkpoint = any(attempt.checkpoint for attempt in self.of(events.Attempt))
        for start in self.of(events.FirstStep):
            count = start.from_step
            if start.attempt == first and isinstance(count, int) and (count or not had_checkpoint):
                steps.append(count)
        return tuple(sorted(set(steps)))

    @property
    def why_it_kept_nothing(self) -> str:
        if bad_numbers := self.of(events.Nonfinite):
            return f"its weights stop being finite at step {bad_numbers[0].step}"
        if problems := self.of(events.Unprotected):
            return problems[-1].problem
        if self.of(*_SAVES):
            return "it does not find what it has saved"
        if not self.of(events.FirstStep):
            return "it is stopped before its first step"
        return "it keeps nothing to resume from"


def allocations_of_latest_job(folder: Path) -> list[Allocation]:
    """Return at least one allocation, and the oldest first."""
    allocations = [Allocation(job_id="")]
    for event in load_events(folder, *_KINDS):
        if not isinstance(event, events.JobStart):
            allocations[-1].record.append(event)
        elif event.requeues and event.job_id == allocations[-1].job_id:
            allocations.append(Allocation(event.job_id))
        else:
            allocations = [Allocation(event.job_id)]
    return allocations


def stalled_requeues(allocations: Sequence[Allocation]) -> int:
    """Count the requeues for want of time after which the job has gone on from the same step.

    A preemption can come too soon for any save, which says nothing of the next allocation.
    """
    stalled, earlier = 0, None
    for allocation in allocations:
        if not allocation.resume_steps:
            continue
        if earlier is None or allocation.resume_steps != earlier.resume_steps:
            stalled = 0
        elif earlier.requeued_for in ("time limit", "notice"):
            stalled += 1
        earlier = allocation
    return stalled if earlier and earlier is allocations[-1] else 0
