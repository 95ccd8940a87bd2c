"""Find the folder of a run under `--auto-resume`, and keep it for one job at a time."""

import json
import logging
import os
import secrets
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from resil.core import UsageError, resumable, signature
from resil.core._signature import signature_on_any_machine
from resil.core.claims import LEASE_S, Claim
from resil.core.environment import EXPERIMENT_VARIABLE, STATE_DIR_VARIABLE, task_suffix
from resil.core.files import hide_from_git, take_lock
from resil.core.masking import mask_command
from resil.core.stores import Location, Url, for_saving, location, names_in, remove, write_whole
from resil.core.stores.fence import JOBS, Fence, ReplacedError
from resil.core.stores.requests import ADVICE, StoreError, waiting_out_outages
from resil.core.text import short_path
from resil.launch._spec.options import LaunchOptions

_log = logging.getLogger("resil.launch")

_FIELDS = ("command", "job", "seed", "began_at", "is_finished")
_TURN_WAIT_S = LEASE_S + 120  # Another node may also be deleting the state of a finished run.
_STORE_WAIT_S, _POLL_S = 60.0, 0.2


class ResumableRun:
    def __init__(self, options: LaunchOptions, run_dir: Path) -> None:
        assert options.entrypoint
        self._options = options
        self._command = [options.entrypoint.target, *options.entrypoint.args]
        experiment = os.environ.get(EXPERIMENT_VARIABLE)
        parent = location(options.checkpoint_dir or resumable.DEFAULT_PARENT)
        if experiment and not options.checkpoint_dir:
            parent, experiment = run_dir, "resume"
        if str(parent).startswith("memory://"):
            raise UsageError(
                "memory:// ends with each process; name a store, as in s3://bucket/run"
            )
        sign = signature_on_any_machine if isinstance(parent, Url) else signature
        name = sign(self._command[0], self._command[1:])
        name += task_suffix(is_one_node=not options.rendezvous)
        self._folder = for_saving(parent / (experiment or name))
        self._record: dict[str, Any] = {}
        self._fence: Fence | None = None

    def claim(self, job: str, leads: bool, undo: ExitStack) -> dict[str, str]:
        """Every node calls this, and one decides for all. Returns the workers' variables."""
        folder, options = self._folder, self._options
        if isinstance(folder, Url):
            self._claim_in_store(folder, job, leads)
        else:
            self._claim_on_disk(folder, job, undo)
        seed, began_at = self._record["seed"], self._record["began_at"]
        anyway, is_elastic = options.resume_anyway, options.elasticity > 0
        plan = resumable.Plan(str(folder), seed, began_at, options.save_every_s, anyway, is_elastic)
        # The order of a set of strings, and so of many a vocabulary, depends on this seed.
        hash_seed = os.environ.get("PYTHONHASHSEED", "")
        hash_seed = hash_seed if hash_seed.isdigit() else str(seed)
        variables = {STATE_DIR_VARIABLE: str(folder), "PYTHONHASHSEED": hash_seed}
        return {resumable.PLAN_VARIABLE: json.dumps(plan), **variables}

    def finish(self, leads: bool) -> None:
        """The checkpoints stay, so that the model can be exported."""
        if self._fence and not leads:  # GCS takes one write a second to a name.
            return
        try:
            with waiting_out_outages(_STORE_WAIT_S):
                if self._fence:
                    self._fence.check()
                self._write(self._record | {"is_finished": True})
        except (OSError, StoreError, ReplacedError) as error:
            problem = f"cannot mark the run as finished ({getattr(error, 'strerror', error)})"
            _log.warning("%s; add --fresh to run it again", problem)

    def _claim_on_disk(self, folder: Path, job: str, undo: ExitStack) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not self._options.checkpoint_dir:
                hide_from_git(folder.parent if folder.name != "resume" else folder)
            with (folder / ".turn").open("a") as turn:
                if not _lock(turn.fileno(), _TURN_WAIT_S):
                    raise UsageError(f"waited {_TURN_WAIT_S:g} s for the lock {turn.name}")
                claim = undo.enter_context(closing(Claim(folder / ".lock")))
                if not self._is_taken_up_by(job):
                    with suppress(OSError):
                        if not claim.take():
                            raise UsageError(
                                "the same command is already running, with its state in "
                                f"{short_path(folder)}; wait for it, or give this one its own "
                                "--checkpoint-dir"
                            )
                    is_new = not self._record or self._record["is_finished"]
                    self._take_up(job, is_new, (each for each in folder.iterdir() if each.is_dir()))
                with suppress(OSError):
                    claim.take(shared=True)
        except OSError as error:
            raise UsageError(
                f"cannot write {short_path(folder)} ({error.strerror}); name another folder with "
                "--checkpoint-dir"
            ) from None

    def _claim_in_store(self, folder: Url, job: str, leads: bool) -> None:
        """A machine may well run its command once more, so a finished run is not deleted."""
        self._fence, deadline = Fence(folder, job), time.monotonic() + _STORE_WAIT_S
        try:
            self._fence.join()
            self._fence.check()
            while not self._is_taken_up_by(job):
                if not leads and time.monotonic() < deadline:  # The leader may have died since.
                    time.sleep(_POLL_S)
                    continue
                state = [folder / name for name in names_in(folder) if name != JOBS]
                if state and not (self._record or self._options.fresh):
                    raise UsageError(
                        f"{folder} has a run's state, but no {resumable.RUN}; put that back, or "
                        "add --fresh to delete the state"
                    )
                if not self._record and (others := set(names_in(folder.parent)) - {folder.name}):
                    problem = f"{folder.parent} has no run of this script with these arguments"
                    _log.warning("%s, so it starts anew beside %s", problem, min(others))
                elif self._record.get("is_finished") and not self._options.fresh:
                    _log.warning("this run has finished before; add --fresh to train it anew")
                self._take_up(job, not self._record, state)
        except StoreError as error:
            kind = StoreError if error.may_pass else UsageError
            raise kind(f"{error}; {ADVICE}") from None
        _log.info("the run's state is in %s", folder)

    def _is_taken_up_by(self, job: str) -> bool:
        try:
            self._record = resumable.read_record(self._folder / resumable.RUN, *_FIELDS) or {}
        except UsageError:
            if not self._options.fresh:
                raise
        return self._record.get("job") == job

    def _take_up(self, job: str, is_new: bool, state: Iterable[Location]) -> None:
        if is_new or self._options.fresh:
            remove(self._folder / resumable.RUN)  # If we die now, the next start deletes the rest.
            for each in state:
                remove(each)
            self._record = {"seed": secrets.randbits(32), "began_at": time.time()}
        self._record |= {"command": mask_command(self._command), "job": job, "is_finished": False}
        self._write(self._record)

    def _write(self, record: dict[str, Any]) -> None:
        write_whole(self._folder / resumable.RUN, resumable.record_text(record))


def _lock(fd: int, wait_s: float) -> bool:
    try:
        return take_lock(fd, wait_s)
    except OSError:  # The file system has no locks, which the Checkpointer will point out.
        return True
