"""Wait for jobs, and say how they have ended."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from resil.core import ExitStatus, ResilError
from resil.core.masking import mask_message
from resil.core.records.event_files import load_events
from resil.core.records.events import Failure
from resil.core.text import short_path
from resil.slurm._state.batch import JobRecord
from resil.slurm._state.progress import Progress, read_progress
from resil.slurm._state.states import is_over
from resil.slurm._submit.shepherd import Sheep, Shepherd

_FIRST_GAP_S, _LONGEST_GAP_S = 0.5, 30.0
_GLANCE_S = 0.2


class JobError(ResilError):
    """A job has ended with no result. The message has the root cause, and its traceback."""


def gaps_s() -> Iterator[float]:
    """Yield the pauses between questions to Slurm, which grow so as to spare it."""
    gap_s = _FIRST_GAP_S
    while True:
        yield gap_s
        gap_s = min(gap_s * 1.1, _LONGEST_GAP_S)


def await_ends(
    shepherd: Shepherd,
    flock: Sequence[Sheep],
    log: Callable[[str], object],
    meanwhile: Callable[[], object] = lambda: None,
) -> None:
    """Wait for as long as the jobs take, and log whenever their states change."""
    logged = ""
    for gap_s in gaps_s():
        if not shepherd.tracker.update_while_waiting():
            time.sleep(gap_s)
            continue
        meanwhile()
        states = Counter(map(_state, flock))
        now = ", ".join(f"{n} {state}" if len(flock) > 1 else state for state, n in states.items())
        if now != logged:
            logged = now
            log(now)
        if all(sheep.is_done() or sheep.state() is None for sheep in flock):
            return
        ask_at = time.monotonic() + gap_s
        while time.monotonic() < ask_at:
            time.sleep(_GLANCE_S)
            meanwhile()


def _state(sheep: Sheep) -> str:
    reason = _obstacle(sheep) or sheep.reason
    return f"{sheep.state()} ({reason})" if reason else str(sheep.state())


def _obstacle(sheep: Sheep) -> str:
    """Name an experiment that this one waits for in vain."""
    if not sheep.submission or sheep.state() != "PENDING":
        return ""
    for sig in sheep.submission.after:
        if entry := sheep.tracker.ledger.entries.get(sig):
            state = sheep.tracker.status_of(entry.jobs[-1]).state
            if is_over(state) and state != "COMPLETED":
                return f"it waits for a retry of {sig}, which is {state}"
    return ""


def cause_of(sheep: Sheep, progress: Progress, record: JobRecord | None) -> str | None:
    return progress.cause if record and sheep.is_done() and sheep.state() != "COMPLETED" else None


def note_on(sheep: Sheep, known: tuple[Progress, JobRecord | None] | None = None) -> str:
    progress, record = known or (read_progress(str(sheep.folder)), sheep.record)
    notes = [cause_of(sheep, progress, record), record and record.note, _obstacle(sheep)]
    if record and progress.began_again:
        notes.append("requeued, with no sign of having resumed")
    if record and progress.unprotected:
        notes.append(f"unprotected: {progress.unprotected}")
    # A job that has refused to start on an edited config names that file in its own note.
    has_refused = record and record.note and record.exit_status == ExitStatus.USAGE
    if record and progress.changed_files and not has_refused:
        notes.append(f"{short_path(progress.changed_files[0])} has changed")
    if sheep.state() == "FAILED" and not any(notes):
        notes.append(f"see resil logs {sheep.sig}")
    return mask_message("; ".join(note for note in notes if note))


def error_of(sheep: Sheep) -> JobError:
    """Describe a job that is over, and has not completed."""
    note, failures = note_on(sheep), load_events(sheep.folder, Failure)
    lines = [f"job {sheep.job_id} is {sheep.state()}" + (f": {note}" if note else "")]
    if failures and failures[-1].traceback and failures[-1].cause in note:
        lines.append(failures[-1].traceback)
    lines.append(f"Its log is {short_path(sheep.log)}; resil retry {sheep.sig} runs it again.")
    return JobError("\n".join(lines))
