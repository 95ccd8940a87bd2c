"""All that is known of one run, which may have taken several launches."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from resil.core import ExitStatus
from resil.core.metrics import Point, read_metrics
from resil.core.records.events import Provenance
from resil.core.storage.runs import stored_field
from resil.report._account import Account
from resil.report._accounting import account_for
from resil.report._reading import EventLog, read_run


@dataclass
class ReportedRun:
    title: str
    folders: list[Path]
    account: Account | None  # This is None if no launcher has run.
    metrics: dict[str, list[Point]]
    checkpoint: tuple[int | None, str] | None  # This is the step and the place of the newest.
    provenance: Provenance | None
    note: str  # This says why its Slurm job was not requeued.


def load_run(folder: Path, title: str) -> ReportedRun:
    folders = _launches_up_to(folder)
    record = read_run(*folders)
    account = account_for(record)
    newest = max(record.checkpoints, key=lambda checkpoint: checkpoint[0], default=None)
    ended_at, note = max(record.job_ends, default=(0.0, ""))
    return ReportedRun(
        title=title,
        folders=folders,
        account=account,
        metrics=read_metrics(folders),
        checkpoint=newest[1:] if newest else None,
        provenance=max(record.provenance, key=lambda event: event.time, default=None),
        note=note if all(at < ended_at for at, _ in record.job_starts) else "",
    )


def runs_among(folders: Iterable[Path]) -> list[list[Path]]:
    """Each launch gets a new folder by default. Group them into runs, each with its first first.

    A launch goes on from the last of the same command if that one had been stopped by a notice, if
    it resumed where that one had not finished, or if that one was auto-resumed and has vanished.
    """
    runs: list[list[Path]] = []
    latest: dict[str, tuple[list[Path], EventLog]] = {}
    for folder in sorted(folders, key=_began):
        if not (command := _command_of(folder)):
            runs.append([folder])
            continue
        record = read_run(folder)
        run, earlier = latest.get(command, ([], EventLog()))
        is_auto_resumed = bool(stored_field(folder, "state"))
        if stored_field(folder, "fresh") or not _goes_on(record, earlier, is_auto_resumed):
            run = []
            runs.append(run)
        run.append(folder)
        latest[command] = run, record
    return runs


def _launches_up_to(folder: Path) -> list[Path]:
    if not (command := _command_of(folder)):
        return [folder]
    siblings = (sibling for sibling in folder.parent.iterdir() if not sibling.is_symlink())
    alike = {sibling for sibling in siblings if _command_of(sibling) == command}
    (run,) = (run for run in runs_among({folder, *alike}) if folder in run)
    return run[: run.index(folder) + 1]


def _command_of(folder: Path) -> str | None:
    """The name of an auto-resumed run's state stays the same when its project moves."""
    return stored_field(folder, "state") or stored_field(folder, "signature")


def _began(folder: Path) -> float:
    file = folder / "run.json"
    return (file if file.exists() else folder).stat().st_mtime


def _goes_on(later: EventLog, earlier: EventLog, is_auto_resumed: bool) -> bool:
    if not (later.launchers and earlier.launchers):
        return False
    if max(launcher.ended for launcher in earlier.launchers) > min(
        launcher.began for launcher in later.launchers
    ):
        return False
    statuses = {launcher.status for launcher in earlier.launchers}
    attempts = (attempt for launcher in later.launchers for attempt in launcher.attempts.values())
    first = min(attempts, key=lambda launcher: launcher.began, default=None)
    if ExitStatus.FINISHED in statuses:
        return False
    if is_auto_resumed and statuses == {None}:
        return True
    return ExitStatus.STOPPED in statuses or bool(first and first.from_step)
