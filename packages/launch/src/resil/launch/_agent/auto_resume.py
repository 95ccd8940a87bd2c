"""Take up a run under `--auto-resume` for one job at a time, and mark it once it is finished."""

import errno
import json
import logging
import os
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from resil.core import UsageError
from resil.core.storage import resumable
from resil.core.storage.claims import LEASE_S, Claim
from resil.core.storage.run_home import LOCK, RunHome, RunRecord
from resil.core.storage.stores import Url
from resil.core.storage.stores.fence import Fence, ReplacedError
from resil.core.storage.stores.requests import ADVICE, StoreError, waiting_out_outages
from resil.core.system.environment import STATE_DIR_VARIABLE
from resil.core.system.files import hide_from_git, make_private_folder, take_lock
from resil.core.system.mounts import has_local_locks
from resil.core.text import format_size, short_path
from resil.launch._agent.run_lookup import RunLookup
from resil.launch._spec.job import RunClaim
from resil.launch._spec.options import LaunchOptions
from resil.launch._spec.status import ContainerStatus

_log = logging.getLogger("resil.launch")

_TURN_WAIT_S = LEASE_S + 30  # The node before us may be waiting out a dead node's lock.
_LEADER_WAIT_S, _POLL_S = 30.0, 0.2
_STORE_WAIT_S = 60.0
_LONGEST_COMMAND = 300


class ResumableRun:
    _home: RunHome
    _record: RunRecord

    def __init__(self, options: LaunchOptions, run_dir: Path, run_id: str, job: str) -> None:
        self._options, self._run_id, self._job = options, run_id, job
        self._lookup = RunLookup(options, run_dir)

    def claim(self, leads: bool, undo: ExitStack) -> RunClaim:
        """Every node calls this, and the first to have its turn decides for all."""
        parent = self._lookup.parent
        try:
            if isinstance(parent, Url):
                self._claim_in_store(leads)
            else:
                if has_local_locks(parent):  # No lock would make the nodes take turns.
                    self._await_the_leader(leads)
                self._claim_on_disk(parent, undo)
        except StoreError as error:
            kind = StoreError if error.may_pass else UsageError
            raise kind(f"{error}; {ADVICE}") from None
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            fix = (
                "free some space there" if is_full else "name another folder with --checkpoint-dir"
            )
            place = short_path(error.filename or parent)
            raise UsageError(f"cannot write {place} ({error.strerror}); {fix}") from None
        command = self._lookup.command[:_LONGEST_COMMAND]
        return RunClaim(self._record.token, command, str(self._home.folder))

    def variables(self) -> dict[str, str]:
        """Return those that the workers need."""
        options, record, folder = self._options, self._record, str(self._home.folder)
        plan = resumable.ResumePlan(
            folder=folder,
            seed=record.seed,
            began_at=record.began_at,
            began_anew=record.began_anew,
            anyway=options.resume_anyway,
            is_elastic=options.elasticity > 0,
            has_checkpoint_dir=bool(options.checkpoint_dir),
            save_every_s=options.save_every_s,
            overhead=options.overhead,
        )
        # The order of a set of strings, and so of many a vocabulary, depends on this seed.
        hash_seed = os.environ.get("PYTHONHASHSEED", "")
        return {
            resumable.PLAN_VARIABLE: json.dumps(plan),
            STATE_DIR_VARIABLE: folder,
            "PYTHONHASHSEED": hash_seed if hash_seed.isdigit() else str(record.seed),
        }

    def finish(self, statuses: Sequence[ContainerStatus]) -> None:
        """One node calls this once the script has exited 0, which alone does not finish a run."""
        endings = {status.loop_has_ended for status in statuses}
        try:
            with waiting_out_outages(_STORE_WAIT_S):
                if False in endings or (True not in endings and self._home.has_state()):
                    _log.warning(
                        "the script exited before its training loop had ended, so the run is not "
                        "finished. The same command resumes it, and --fresh starts anew"
                    )
                    return
                if isinstance(self._home.folder, Url):
                    Fence(self._home.folder, self._job).check()
                self._home.write(replace(self._record, is_finished=True))
        except (OSError, StoreError, ReplacedError) as error:
            problem = f"cannot mark the run as finished ({getattr(error, 'strerror', error)})"
            _log.warning("%s; add --fresh to run it again", problem)

    def _claim_on_disk(self, parent: Path, undo: ExitStack) -> None:
        if not self._options.checkpoint_dir and not self._lookup.is_experiment:
            make_private_folder(parent.parent)
            make_private_folder(parent)
            hide_from_git(parent)
        parent.mkdir(parents=True, exist_ok=True)
        locks: dict[RunHome, Claim] = {}

        def lock_of(home: RunHome) -> Claim:
            if home not in locks:
                folder = parent / home.folder.name
                make_private_folder(folder)
                locks[home] = undo.enter_context(closing(Claim(folder / LOCK)))
            return locks[home]

        def keep_others_out(home: RunHome) -> None:
            lock = lock_of(home)
            with suppress(OSError):  # The Checkpointer points out a file system that has no locks.
                if not lock.take():
                    raise UsageError(
                        "the same command is already running, with its state in "
                        f"{short_path(home.folder)}; wait for it, or give this one its own "
                        "--checkpoint-dir"
                    )

        with (parent / f".{self._lookup.name_on_any_machine}.turn").open("a") as turn:
            with suppress(OSError):
                if not take_lock(turn.fileno(), _TURN_WAIT_S):
                    raise UsageError(f"waited {_TURN_WAIT_S:g} s for the lock {turn.name}")
            if not self._is_taken_up():
                self._take_up(keep_others_out)
            for home in locks.keys() - {self._home}:
                locks[home].close()
            lock = lock_of(self._home)
            with suppress(OSError):
                lock.take(shared=True)

    def _claim_in_store(self, leads: bool) -> None:
        def keep_others_out(home: RunHome) -> None:
            assert isinstance(home.folder, Url)
            fence = Fence(home.folder, self._job)
            fence.join()
            fence.check()

        if not self._await_the_leader(leads):
            self._take_up(keep_others_out)
        _log.info("the run's state is in %s", self._home.folder)

    def _await_the_leader(self, leads: bool) -> bool:
        """Return whether it has taken the run up. It may have died, or be this very node."""
        deadline = time.monotonic() + _LEADER_WAIT_S
        while not self._is_taken_up():
            if leads or time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_S)
        return True

    def _is_taken_up(self) -> bool:
        """Find the run, and return whether another node of this job has been there."""
        self._home = self._lookup.find()
        record = self._home.read().record
        if record and record.job == self._job:
            self._record = record
            return True
        return False

    def _take_up(self, keep_others_out: Callable[[RunHome], None]) -> None:
        keep_others_out(self._home)
        record, damage = self._home.read()
        if reason := self._reason_to_start_anew(record):
            record = None
            if not self._home.is_blank():
                self._set_aside(reason)
                self._home = RunHome.next_of(self._lookup.parent, self._lookup.name)
                keep_others_out(self._home)
        elif record and damage:
            _log.warning("%s; it is mended from its copy", damage[0])
        elif record and record.is_finished:
            _log.warning("this run has finished before; add --fresh to train it anew")
        elif not record and self._home.has_state():
            self._refuse_to_guess_the_seed(damage[0])
        if not self._home.has_state():
            self._name_unfinished_siblings()
        self._record = RunRecord(
            command=self._lookup.command,
            job=self._job,
            token=secrets.token_hex(8),
            seed=record.seed if record else secrets.randbits(32),
            began_at=record.began_at if record else time.time(),
            began_anew=record.began_anew if record else bool(reason),
            run_id=record.run_id if record else self._run_id,
            project=self._lookup.project,
            signature_in_project=self._lookup.signature_in_project,
        )
        self._home.write(self._record)

    def _reason_to_start_anew(self, record: RunRecord | None) -> str | None:
        is_experiment = self._lookup.is_experiment
        # Each allocation of a submitted job has the flag, and only the first is to act on it.
        has_begun = is_experiment and record and record.run_id == self._run_id
        if self._options.fresh and not has_begun:
            return "as --fresh says"
        # Slurm and clouds may run a command once more, with nobody there to have meant it.
        is_typed = not (is_experiment or isinstance(self._lookup.parent, Url))
        return (
            "as the last run has finished" if record and record.is_finished and is_typed else None
        )

    def _set_aside(self, reason: str) -> None:
        home = self._home
        home.set_aside()
        size, place = format_size(home.size()), short_path(home.folder)
        export = ", where resil checkpoints can export it" if home.has_loops() else ""
        _log.warning(
            "starting anew, %s. The old state (%s) is set aside in %s%s",
            reason,
            size,
            place,
            export,
        )

    def _refuse_to_guess_the_seed(self, damage: str) -> None:
        problem = f"{damage} and has no whole copy, so the run's seed is lost"
        if not self._options.resume_anyway:
            raise UsageError(
                f"{problem}. Put the file back, or add --resume-anyway, which is exact if the "
                "script sets all its seeds itself. --fresh keeps the checkpoints, and starts anew"
            )
        _log.warning("%s; going on with a new one, as --resume-anyway says", problem)

    def _name_unfinished_siblings(self) -> None:
        if self._lookup.is_experiment or not (siblings := self._lookup.unfinished_siblings()):
            return
        home, record = siblings[-1]
        more = f", and {len(siblings) - 1} more" if len(siblings) > 1 else ""
        _log.warning(
            "this command starts at step 0, beside an unfinished run of the same script: `%s`, in "
            "%s%s. Only the same arguments resume a run",
            record.command,
            short_path(home.folder),
            more,
        )
