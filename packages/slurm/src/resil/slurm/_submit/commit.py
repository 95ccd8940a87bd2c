"""Carry out the submissions and cancels that a shepherd has collected, under the ledger's lock.

A submission is recorded before sbatch runs, and the job's name holds its tag. So wherever a
submitter dies, the next one either finds the job and adopts it, or voids the tag and submits anew.
"""

import os
import pwd
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile

from resil.core import ResilError, UsageError
from resil.core.options import Given
from resil.core.text import format_duration, format_size, short_path
from resil.slurm import _commands, _local
from resil.slurm._commands import JobStatus, NoAnswerError, SlurmError
from resil.slurm._config import SlurmConfig, SubmitRules
from resil.slurm._site import Site
from resil.slurm._state.batch import LOG_NAME, Batch
from resil.slurm._state.experiment import Experiment, Fingerprints
from resil.slurm._state.function_code import fingerprint_of_function
from resil.slurm._state.ledger import Choices, Job, Ledger, LedgerEntry, Root, Submission
from resil.slurm._state.states import SUBMITTING, UNKNOWN, decide, is_over
from resil.slurm._state.survey import Survey, survey
from resil.slurm._submit import chains
from resil.slurm._submit.draft import Draft, make_drafts

_STOP_WAIT_S = 300.0
_STOP_POLL_S = 0.5


@dataclass(frozen=True)
class Request:
    experiment: Experiment
    rules: SubmitRules
    known_tag: str | None  # This is the tag of the latest job when the request was made.


@dataclass
class Group:
    config: SlurmConfig
    choices: Choices
    requests: dict[str, Request]
    with_script: Callable[[Given], SlurmConfig]  # It makes the config anew, with #SBATCH lines.
    in_scripts: dict[str, Given] = field(default_factory=dict)  # The keys are the scripts.


class Commit:
    def __init__(self, root: Root, ledger: Ledger, warn: Callable[[str], None]) -> None:
        self._root = root
        self._ledger = ledger
        self._warn = warn
        self._fresh: set[str] = set()
        self._repeated: list[str] = []  # These have completed, and run again in their old folders.
        self._acceptance_marks: list[Path] = []
        self._code_of = cache(fingerprint_of_function)
        self._to_cancel: list[Job] = []
        self.found = Survey()
        self.submitted: dict[str, Draft] = {}  # The keys are signatures.

    def prepare(self, groups: Sequence[Group], cancels: Collection[str]) -> list[Draft]:
        """Ask Slurm and decide what to do. This changes nothing but the ledger in memory."""
        entries = self._ledger.entries
        sigs = {sig for group in groups for sig in group.requests if sig in entries}
        for job in (job for entry in entries.values() for job in entry.jobs):
            if self._ledger.id_of(job) in cancels or job.key in cancels:
                self._to_cancel.append(job)
        sigs |= {sig for group in groups for sig in group.config.after if sig in entries}
        latest = (entries[sig].jobs[-1] for sig in sigs)
        self._look([*self._to_cancel, *latest, *chains.jobs_in_chains(self._ledger)])
        self._voided = self._void_lost_submissions()
        site, drafts, fingerprints = Site(), list[Draft](), Fingerprints()
        for group in groups:
            wanted = [r for r in group.requests.values() if self._wants_job(r, fingerprints)]
            if wanted:
                experiments = [request.experiment for request in wanted]
                parts = make_drafts(self._root, experiments, group.config, site)
                coming = {experiment.sig for draft in drafts for experiment in draft.experiments}
                after = [sig for sig in group.config.after if sig not in coming]
                self._refuse_a_circle(experiments, group.config.after)
                for draft in parts:
                    draft.choices, draft.awaited = group.choices, self._awaited(after, draft)
                drafts += parts
        for draft in drafts:
            self._check_that_it_can_start_anew(draft)
            earlier = (entries[e.sig].jobs[-1] for e in draft.experiments if e.sig in entries)
            on_slurm = (self.found.of(job) for job in earlier if self._cluster(job) == "slurm")
            running = (job for job in on_slurm if job.state in ("RUNNING", "COMPLETING"))
            draft.predecessors = [job.job_id for job in running]
        return drafts

    def carry_out(self, drafts: Sequence[Draft], lock_fd: int) -> None:
        for tag in self._voided:
            Batch(self._root.batch(tag)).cancel()
        for draft in drafts:
            if draft.clone:
                draft.clone.make()
            if draft.cluster == "slurm" and (self._to_cancel or self._fresh):
                _try_out(draft, lock_fd)  # Nothing is cancelled for a job that Slurm would refuse.
        self._cancel()
        self._set_folders_aside()
        for mark in self._acceptance_marks:
            mark.touch()
        self._root.save(self._ledger)
        try:
            for draft in drafts:
                draft.awaited = self._awaited(draft.config.after, draft)
                self._submit(draft, lock_fd)
        finally:
            if chains.jobs_in_chains(self._ledger):
                chains.point_at_new_jobs(self._ledger, self.found, self._warn)
                self._root.save(self._ledger)
        if self._repeated:
            self._warn(
                f"{_named(self._repeated)} had completed, and will run again in the same folder: "
                "a script that resumes goes on from its last checkpoint, and --fresh starts anew. "
                "resil deletes nothing"
            )

    def _check_that_it_can_start_anew(self, draft: Draft) -> None:
        is_fresh = any(experiment.sig in self._fresh for experiment in draft.experiments)
        own_ids = draft.config.launch_flags & {"--rdzv-id", "--job-id"}
        if is_fresh and draft.keeps_state_elsewhere and own_ids:
            problem = "--fresh tells the new run from the one in --checkpoint-dir by its id"
            raise UsageError(f"{problem}; leave out {min(own_ids)}")

    def _awaited(self, sigs: Sequence[str], draft: Draft) -> list[str]:
        return chains.awaited_jobs(self._ledger, self.found, sigs, draft.cluster)

    def _refuse_a_circle(self, experiments: Sequence[Experiment], after: Sequence[str]) -> None:
        ledger, seen, new = self._ledger, set[str](), set(after)
        while new := new - seen:
            seen |= new
            jobs = [ledger.entries[sig].jobs[-1] for sig in new if sig in ledger.entries]
            waiting = (job for job in jobs if not job.ended_as)
            new = {sig for job in waiting for sig in ledger.submissions[job.tag].after}
        for experiment in experiments:
            if experiment.sig in seen:
                raise UsageError(f"--after: {experiment.sig} would wait for itself")

    def _cluster(self, job: Job) -> str:
        return self._ledger.submissions[job.tag].cluster

    def _look(self, jobs: Sequence[Job]) -> None:
        for job in jobs:  # If Slurm does not answer now, its earlier answer must not be used.
            self.found.seen.pop((job.tag, job.index), None)
        found = survey(self._root, self._ledger, jobs, self._warn)
        self.found = Survey(self.found.seen | found.seen, found.strays, found.unreachable)

    def _void_lost_submissions(self) -> set[str]:
        """Forget the submissions that never reached the queue. Under the lock, none still can."""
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
        self._to_cancel = [job for job in self._to_cancel if job.tag != tag]

    def _wants_job(self, request: Request, fingerprints: Fingerprints) -> bool:
        experiment, rules = request.experiment, request.rules
        entry = self._ledger.entries.get(experiment.sig)
        if entry is None:
            if rules.fresh:  # Its state can outlive its entry, as in a --checkpoint-dir.
                self._fresh.add(experiment.sig)
            return True
        job = entry.jobs[-1]
        is_known = (job.tag, job.index) in self.found.seen or job.ended_as or self.found.unreachable
        if not is_known:
            self._look([job])  # The job that was surveyed in its place has just been voided.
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
            state = UNKNOWN  # Even a job that had ended may have been requeued by hand.
        elif any(job is other for other in self._to_cancel) and not is_over(state):
            state = "CANCELLED"
        elif job.tag != request.known_tag and not is_over(state):
            return False  # Another submitter has just given the experiment a new job.
        if job.code and job.code != self._code_of(experiment.target):
            rules = self._rules_after_an_edit(experiment, job, state, rules)
        action = decide(state, rules)
        if action == "unsure":
            why = self.found.unreachable or "Slurm's accounting does not show it"
            if self.found.unreachable or not rules.replace:
                fix = "try again later" if self.found.unreachable else "--replace submits it anyway"
                problem = f"cannot tell how the job of {experiment.sig} stands ({why})"
                raise SlurmError(f"{problem}; {fix}")
            action = "submit"  # squeue did answer, so the job is not running.
        if action == "leave" and rules.fresh:
            raise UsageError(f"{experiment.sig} is {state}; add --replace to cancel it")
        if action == "replace":
            self._to_cancel.append(job)
        if action != "leave" and rules.fresh:
            self._fresh.add(experiment.sig)
        elif action != "leave" and state == "COMPLETED":
            self._repeated.append(experiment.sig)
        elif action == "leave" and rules.accept_changes and not is_over(state):
            batch = Batch(self._root.batch(job.tag))
            files = experiment.files | experiment.configs
            self._acceptance_marks += [
                batch.acceptance_mark(job.index, fingerprint) for fingerprint in files.values()
            ]
        return action != "leave"

    def _rules_after_an_edit(
        self, experiment: Experiment, job: Job, state: str, rules: SubmitRules
    ) -> SubmitRules:
        """A call's result is stale once its function has been edited, so the call runs again."""
        if rules.accept_changes:
            job.code = self._code_of(experiment.target)
            return rules
        if state == "COMPLETED":  # From its last checkpoint, it would only repeat the old result.
            return replace(rules, fresh=True)
        if is_over(state):  # The edit may be the mending, so its checkpoints are kept in use.
            return replace(rules, retry=True)
        if not rules.replace:
            raise UsageError(
                f"{os.path.basename(experiment.target)} has been edited, and its job "
                f"{self._ledger.id_of(job)} is {state}; add --replace to run the new code, or "
                "--accept-changes to wait for that job"
            )
        return rules

    def _cancel(self) -> None:
        """Cancel only jobs that the queue has just shown under one of this root's tags."""
        if self.found.unreachable and any(self._cluster(job) == "slurm" for job in self._to_cancel):
            raise SlurmError(f"nothing was cancelled; try again later ({self.found.unreachable})")
        live = [job for job in self._to_cancel if not is_over(self.found.of(job).state)]
        for job in live:
            owner = self._root.owner(self._ledger, job.tag)
            if os.getuid() not in (0, owner):  # root may cancel anyone's job.
                raise UsageError(
                    f"nothing was cancelled, as job {self._ledger.id_of(job)} belongs to "
                    f"{_user_name(owner)}; ask them, or leave it out"
                )
        for job in live:
            Batch(self._root.batch(job.tag)).cancel(job.index)
        on_slurm = [self.found.of(job) for job in live if self._cluster(job) == "slurm"]
        ids = [status.job_id for status in on_slurm if status.state != UNKNOWN]
        _commands.cancel([*ids, *self.found.strays])

    def _may_still_write(self, job: Job) -> bool:
        state = self.found.of(job).state
        return bool(self.found.unreachable) if state == UNKNOWN else not is_over(state)

    def _set_folders_aside(self) -> None:
        """Rename the folders for --fresh, once their jobs can no longer write into the new ones."""
        entries = self._ledger.entries
        jobs = [entries[sig].jobs[-1] for sig in self._fresh if sig in entries]
        deadline = time.monotonic() + _STOP_WAIT_S
        while jobs := list(filter(self._may_still_write, jobs)):
            if time.monotonic() > deadline:
                raise ResilError(
                    f"waited {format_duration(_STOP_WAIT_S)} for job {self._ledger.id_of(jobs[0])} "
                    "to stop; it is cancelled, so run this again"
                )
            time.sleep(_STOP_POLL_S)
            self._look(jobs)
        suffix = f".{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        sigs = [sig for sig in sorted(self._fresh) if self._root.folder(sig).exists()]
        aside = [self._root.folder(sig).rename(self._root.folder(sig + suffix)) for sig in sigs]
        if aside:
            where = self._root.folder((sigs[0] if len(sigs) == 1 else "*") + suffix)
            self._warn(
                f"{_named(sigs)} will start anew: the old state is set aside in "
                f"{short_path(where)} ({format_size(sum(map(_size_of, aside)))}), until resil clean"
            )

    def _submit(self, draft: Draft, lock_fd: int) -> None:
        ledger, tag = self._ledger, draft.tag
        submission = Submission(
            cluster=draft.cluster,
            is_array=draft.is_array,
            uid=os.getuid(),
            choices=draft.choices,
            after=list(draft.config.after),
            awaited=list(draft.awaited),
        )
        ledger.submissions[tag] = submission
        jobs, entries = [], []
        for index, experiment in enumerate(draft.experiments):
            new = LedgerEntry(experiment=experiment, run_id=f"{experiment.sig}-{tag}", jobs=[])
            entry = ledger.entries.setdefault(experiment.sig, new)
            if experiment.sig in self._fresh:
                entry.experiment, entry.run_id, entry.is_fresh = experiment, new.run_id, True
            code = self._code_of(experiment.target) if experiment.kind == "call" else None
            jobs.append(Job(tag=tag, index=index, code=code))
            entry.jobs.append(jobs[-1])
            entries.append(entry)
        draft.batch.write(draft.plan(entries), draft.script())
        self._root.save(ledger)
        try:
            if draft.cluster == "slurm":
                submission.id = _commands.submit(draft.batch.script, draft.options(), lock_fd)
            else:
                submission.id = _local.start(draft.batch)
        except SlurmError as error:
            self._look(jobs)  # sbatch can fail even though it has queued the job.
            if submission.id is None:
                raise self._give_up(draft, error) from None
        self._root.save(ledger)
        for job in jobs:
            self.found.seen[tag, job.index] = JobStatus(ledger.id_of(job) or "", "PENDING")
        self.submitted |= {experiment.sig: draft for experiment in draft.experiments}

    def _give_up(self, draft: Draft, error: SlurmError) -> SlurmError:
        if error.is_silence or self.found.unreachable:
            return NoAnswerError(
                f"{error}. The job may be queued all the same. Run this command again: it will "
                "find that job, or submit one"
            )
        draft.batch.cancel()
        self._forget(draft.tag)
        self._root.save(self._ledger)
        for experiment in draft.experiments:
            folder = self._root.folder(experiment.sig)
            with suppress(OSError):  # A folder that an earlier job has written in stays.
                if not (folder / LOG_NAME).stat().st_size:
                    (folder / LOG_NAME).unlink()
                folder.rmdir()
        return error


def check_files(
    earlier: Experiment, now: Experiment, rules: SubmitRules, fingerprints: Fingerprints
) -> None:
    """Refuse an experiment whose files have changed. A new file may be its output, so is fine."""
    if rules.fresh or rules.accept_changes:
        return
    if changed := fingerprints.changed(earlier.files | earlier.configs, now.cwd):
        raise UsageError(
            f"{short_path(changed[0])} is not what it was when {now.sig} was first submitted; add "
            "--name to run this as another experiment, --fresh to start that one again, or "
            "--accept-changes"
        )


def _named(sigs: Sequence[str]) -> str:
    return sigs[0] if len(sigs) == 1 else f"{sigs[0]} and {len(sigs) - 1} more"


def _size_of(folder: Path) -> int:
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sum(file.lstat().st_size for file in files)


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def _try_out(draft: Draft, lock_fd: int) -> None:
    with NamedTemporaryFile("w", dir=draft.root.path, prefix=".try-") as file:
        file.write(draft.script())
        file.flush()
        _commands.submit(Path(file.name), draft.options(), lock_fd, "--test-only")
