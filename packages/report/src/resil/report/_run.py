"""All that is known of one run, which may have taken several launches."""

from dataclasses import dataclass
from pathlib import Path

from resil.core import ExitStatus
from resil.core.events import Provenance
from resil.core.metrics import Point, read_metrics
from resil.core.runs import stored_field
from resil.report._account import Account, account_for
from resil.report._reading import Record, read_run


@dataclass
class Run:
    title: str
    folders: list[Path]
    account: Account | None  # This is None if no launcher has run.
    metrics: dict[str, list[Point]]
    checkpoint: tuple[int | None, str] | None  # This is the step and the place of the newest.
    provenance: Provenance | None
    note: str  # This says why its Slurm job was not requeued.


def load_run(folder: Path, title: str) -> Run:
    folders = _launches_up_to(folder)
    record = read_run(*folders)
    account = account_for(record)
    newest = max(record.checkpoints, key=lambda each: each[0], default=None)
    ended_at, note = max(record.job_ends, default=(0.0, ""))
    return Run(
        title=title,
        folders=folders,
        account=account,
        metrics=read_metrics(folders),
        checkpoint=newest[1:] if newest else None,
        provenance=max(record.provenance, key=lambda each: each.time, default=None),
        note=note if all(at < ended_at for at, _ in record.job_starts) else "",
    )


def _launches_up_to(folder: Path) -> list[Path]:
    """Each launch gets a new folder by default. It goes on from the last of the same command if
    that one had been stopped by a notice, or if it resumed where that one had not finished."""
    if not (signature := stored_field(folder, "signature")):
        return [folder]
    siblings = (
        each for each in folder.parent.iterdir() if each != folder and not each.is_symlink()
    )
    alike = [each for each in siblings if stored_field(each, "signature") == signature]
    chain, later = [folder], read_run(folder)
    began = {each: _began(each) for each in (folder, *alike)}
    for earlier in sorted(alike, key=began.__getitem__, reverse=True):
        if began[earlier] > began[chain[0]]:
            continue
        if stored_field(chain[0], "fresh") or not _goes_on(later, record := read_run(earlier)):
            break
        chain, later = [earlier, *chain], record
    return chain


def _began(folder: Path) -> float:
    return (folder / "run.json").stat().st_mtime


def _goes_on(later: Record, earlier: Record) -> bool:
    if not (later.launchers and earlier.launchers):
        return False
    if max(each.ended for each in earlier.launchers) > min(each.began for each in later.launchers):
        return False
    statuses = {each.status for each in earlier.launchers}
    attempts = (attempt for each in later.launchers for attempt in each.attempts.values())
    first = min(attempts, key=lambda each: each.began, default=None)
    if ExitStatus.FINISHED in statuses:
        return False
    return ExitStatus.STOPPED in statuses or bool(first and first.from_step)
