"""Carry out a shepherd's plans. All of it happens under the ledger's lock.

The intent is recorded before sbatch, and the job's name holds its tag. So wherever a submitter
dies, the next one either finds the job and adopts it, or voids the tag and submits anew.
"""

import os
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

from resil.core import ResilError, UsageError
from resil.core.text import format_duration
from resil.slurm import _commands, _local
from resil.slurm._commands import Sighting, Site, SlurmError
from resil.slurm._config import SlurmConfig, SubmitRules
from resil.slurm._state.batch import Batch
from resil.slurm._state.experiment import Experiment, Fingerprints
from resil.slurm._state.ledger import Entry, Job, Ledger, Root, Submission
from resil.slurm._state.states import SUBMITTING, UNKNOWN, decide, is_over
from resil.slurm._state.survey import Survey, survey
from resil.slurm._submit.draft import Draft, make_drafts

_STOP_WAIT_S = 300.0
_STOP_POLL_S = 0.5


@dataclass(frozen=True)
class Wish:
    experiment: Experiment
    rules: SubmitRules
    known_tag: str | None  # of the job that its author saw


@dataclass
class Group:
    config: SlurmConfig
    wishes: dict[str, Wish]


class Commit:
    def __init__(self, root: Root, ledger: Ledger, warn: Callable[[str], None]) -> None:
        self._root = root
        self._ledger = ledger
        self._warn = warn
        self._fresh: set[str] = set()
        self._doomed: list[Job] = []
        self.found = Survey()
        self.submitted: list[str] = []

    def prepare(self, groups: Sequence[Group], cancels: Collection[str]) -> list[Draft]:
        """Asks and decides, and changes nothing but the ledger in memory."""
        entries = self._ledger.entries
        sigs = {sig for group in groups for sig in group.wishes if sig in entries}
        self._doomed = [
            job
            for entry in entries.values()
            for job in entry.jobs
            if self._ledger.id_of(job) in cancels or f"{job.tag}_{job.index}" in cancels
        ]
        self._look([*self._doomed, *(entries[sig].jobs[-1] for sig in sigs)])
        self._voided = self._void_lost_submissions()
        site, drafts, fingerprints = Site(), [], Fingerprints()
        for group in groups:
            wanted = [
                w.experiment for w in group.wishes.values() if self._wants_job(w, fingerprints)
            ]
            drafts += make_drafts(self._root, wanted, group.config, site) if wanted else []
        for draft in drafts:
            earlier = (entries[e.sig].jobs[-1] for e in draft.experiments if e.sig in entries)
            draft.after = [
                self.found.of(job).job_id
                for job in earlier
                if self._cluster(job) == "slurm"
                and self.found.of(job).state in ("RUNNING", "COMPLETING")
            ]
        return drafts

    def carry_out(self, drafts: Sequence[Draft], lock_fd: int) -> None:
        for tag in self._voided:
            Batch(self._root.batch(tag)).cancel()
        for draft in drafts:
            if draft.snapshot:
                draft.snapshot.make()
            if draft.cluster == "slurm" and (self._doomed or self._fresh):
                _try_out(draft, lock_fd)  # before anything is given up for it
        self._cancel()
        self._set_folders_aside()
        self._root.save(self._ledger)
        for draft in drafts:
            self._submit(draft, lock_fd)

    def _cluster(self, job: Job) -> str:
        return self._ledger.submissions[job.tag].cluster

    def _look(self, jobs: Sequence[Job]) -> None:
        for job in jobs:  # with no answer, the last one must not stand
            self.found.seen.pop((job.tag, job.index), None)
        found = survey(self._root, self._ledger, jobs, self._warn)
        self.found = Survey(self.found.seen | found.seen, found.strays, found.unreachable)

    def _void_lost_submissions(self) -> set[str]:
        """With the lock held, no sbatch is under way: what is not in the queue never got there."""
        tags = {tag for (tag, _), seen in self.found.seen.items() if seen.state == SUBMITTING}
        for tag in tags:
            self._forget(tag)
        return tags

    def _forget(self, tag: str) -> None:
        self._ledger.submissions[tag].void = True
        for sig, entry in list(self._ledger.entries.items()):
            entry.jobs = [job for job in entry.jobs if job.tag != tag]
            if not entry.jobs:
                del self._ledger.entries[sig]
        self._doomed = [job for job in self._doomed if job.tag != tag]

    def _wants_job(self, wish: Wish, fingerprints: Fingerprints) -> bool:
        experiment, rules = wish.experiment, wish.rules
        entry = self._ledger.entries.get(experiment.sig)
        if entry is None:
            return True
        job = entry.jobs[-1]
        if (job.tag, job.index) not in self.found.seen and not (
            job.ended_as or self.found.unreachable
        ):
            self._look([job])  # it was behind one that is void now
        check_files(entry.experiment, experiment, rules, fingerprints)
        if rules.accept_changes:
            entry.experiment = experiment
        elif entry.experiment.cwd != experiment.cwd and not rules.fresh:
            self._warn(
                f"this was first submitted from another folder: {entry.experiment.cwd}. If its "
                "relative paths make it another experiment, add --name"
            )
        state = self.found.of(job).state
        if self._ledger.id_of(job) is None:
            state = SUBMITTING
        elif self.found.unreachable and self._cluster(job) == "slurm" and rules.resubmits:
            state = UNKNOWN  # it may have been requeued by hand
        elif any(job is each for each in self._doomed) and not is_over(state):
            state = "CANCELLED"
        elif job.tag != wish.known_tag and not is_over(state):
            return False  # another submitter has just done what this one came for
        action = decide(state, rules)
        if action == "unsure":
            why = self.found.unreachable or "Slurm's accounting does not answer"
            if self.found.unreachable or not rules.replace:
                fix = "try again later" if self.found.unreachable else "--replace submits it anyway"
                raise SlurmError(
                    f"cannot tell how the job of {experiment.sig} stands ({why}); {fix}"
                )
            action = "submit"  # the queue has answered, so it is not running
        if action == "leave" and rules.fresh:
            raise UsageError(f"{experiment.sig} is {state}; add --replace to cancel it")
        if action == "replace":
            self._doomed.append(job)
        if action != "leave" and rules.fresh:
            self._fresh.add(experiment.sig)
        return action != "leave"

    def _cancel(self) -> None:
        """Only what the queue has just shown under one of our tags."""
        if self.found.unreachable and any(self._cluster(job) == "slurm" for job in self._doomed):
            raise SlurmError(f"nothing was cancelled; try again later ({self.found.unreachable})")
        live = [job for job in self._doomed if not is_over(self.found.of(job).state)]
        for job in live:
            Batch(self._root.batch(job.tag)).cancel(job.index)
        ids = [self.found.of(job) for job in live if self._cluster(job) == "slurm"]
        _commands.cancel(
            [*(seen.job_id for seen in ids if seen.state != UNKNOWN), *self.found.strays]
        )

    def _may_still_write(self, job: Job) -> bool:
        state = self.found.of(job).state
        return bool(self.found.unreachable) if state == UNKNOWN else not is_over(state)

    def _set_folders_aside(self) -> None:
        """Their jobs must have ended first, or they would write into the new ones."""
        jobs = [self._ledger.entries[sig].jobs[-1] for sig in self._fresh]
        deadline = time.monotonic() + _STOP_WAIT_S
        while jobs := list(filter(self._may_still_write, jobs)):
            if time.monotonic() > deadline:
                raise ResilError(
                    f"waited {format_duration(_STOP_WAIT_S)} for job {self._ledger.id_of(jobs[0])} "
                    "to stop; it is cancelled, so run this again"
                )
            time.sleep(_STOP_POLL_S)
            self._look(jobs)
        for sig in self._fresh:
            folder = self._root.folder(sig)
            with suppress(FileNotFoundError):
                folder.rename(f"{folder}.{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")

    def _submit(self, draft: Draft, lock_fd: int) -> None:
        ledger, tag = self._ledger, draft.tag
        submission = ledger.submissions[tag] = Submission(
            cluster=draft.cluster, is_array=draft.is_array
        )
        jobs, run_ids = [], []
        for index, experiment in enumerate(draft.experiments):
            new = Entry(experiment=experiment, run_id=f"{experiment.sig}-{tag[:4]}", jobs=[])
            entry = ledger.entries.setdefault(experiment.sig, new)
            if experiment.sig in self._fresh:
                entry.experiment, entry.run_id = experiment, new.run_id
            jobs.append(Job(tag=tag, index=index))
            entry.jobs.append(jobs[-1])
            run_ids.append(entry.run_id)
        draft.batch.write(draft.plan(run_ids), draft.script())
        self._root.save(ledger)
        try:
            submission.id = (
                _commands.submit(draft.batch.script, draft.options(), lock_fd)
                if draft.cluster == "slurm"
                else _local.start(draft.batch)
            )
        except SlurmError as error:
            self._look(jobs)  # it can fail, and have queued the job
            if submission.id is None:
                raise self._give_up(draft, error) from None
        self._root.save(ledger)
        for job in jobs:
            self.found.seen[tag, job.index] = Sighting(ledger.id_of(job) or "", "PENDING")
        self.submitted += [experiment.sig for experiment in draft.experiments]

    def _give_up(self, draft: Draft, error: SlurmError) -> SlurmError:
        if error.is_silence or self.found.unreachable:
            return SlurmError(
                f"{error}. The job may be queued all the same. Run this command again: it will "
                "find that job, or submit one"
            )
        draft.batch.cancel()
        self._forget(draft.tag)
        self._root.save(self._ledger)
        for experiment in draft.experiments:
            with suppress(OSError):
                self._root.folder(experiment.sig).rmdir()
        return error


def check_files(
    earlier: Experiment, now: Experiment, rules: SubmitRules, fingerprints: Fingerprints
) -> None:
    """A file that is new since then may be the job's own output."""
    if rules.fresh or rules.accept_changes:
        return
    if changed := fingerprints.changed(earlier.files, now.cwd):
        raise UsageError(
            f"{changed[0]} is not what it was when {now.sig} was first submitted; add --name to "
            "run this as another experiment, --fresh to start that one again, or --accept-changes"
        )


def _try_out(draft: Draft, lock_fd: int) -> None:
    with NamedTemporaryFile("w", dir=draft.root.path, prefix=".try-") as file:
        file.write(draft.script())
        file.flush()
        _commands.submit(Path(file.name), draft.options(), lock_fd, "--test-only")
