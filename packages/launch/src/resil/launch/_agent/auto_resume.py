"""Find the folder of a run under `--auto-resume`, and keep it for one job at a time."""

import json
import logging
import os
import secrets
import shutil
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from resil.core import UsageError, resumable, signature
from resil.core.claims import LEASE_S, Claim
from resil.core.environment import EXPERIMENT_VARIABLE, STATE_DIR_VARIABLE, redirected
from resil.core.files import hide_from_git, take_lock
from resil.core.text import short_path
from resil.launch._output.secrets import mask_command
from resil.launch._spec.options import LaunchOptions

_log = logging.getLogger("resil.launch")

_FIELDS = ("command", "job", "seed", "began_at", "is_finished")
_TURN_WAIT_S = LEASE_S + 120  # Another node may also be deleting the state of a finished run.


class ResumableRun:
    def __init__(self, options: LaunchOptions, run_dir: Path) -> None:
        assert options.entrypoint
        self._options = options
        self._command = [options.entrypoint.target, *options.entrypoint.args]
        name = signature(self._command[0], self._command[1:])
        if task := os.environ.get("SLURM_ARRAY_TASK_ID"):  # Those share one command line.
            name += f"-{task}"
        experiment = os.environ.get(EXPERIMENT_VARIABLE)
        parent = options.checkpoint_dir or resumable.DEFAULT_PARENT
        if experiment and not options.checkpoint_dir:
            parent, experiment = run_dir, "resume"
        self._folder = redirected(Path(parent, experiment or name).expanduser().resolve())
        self._record: dict[str, Any] = {}

    def claim(self, meeting: str | None, undo: ExitStack) -> dict[str, str]:
        """Every node calls this, and the first decides for all. Returns the workers' variables."""
        folder, options = self._folder, self._options
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not options.checkpoint_dir:
                hide_from_git(folder.parent if folder.name != "resume" else folder)
            with (folder / ".turn").open("a") as turn:
                if not _lock(turn.fileno(), _TURN_WAIT_S):
                    raise UsageError(f"waited {_TURN_WAIT_S:g} s for the lock {turn.name}")
                claim = undo.enter_context(closing(Claim(folder / ".lock")))
                self._take_up(meeting or secrets.token_hex(8), claim)
                with suppress(OSError):
                    claim.take(shared=True)
        except OSError as error:
            raise UsageError(
                f"cannot write {short_path(folder)} ({error.strerror}); name another folder with "
                "--checkpoint-dir"
            ) from None
        seed, began_at = self._record["seed"], self._record["began_at"]
        anyway, is_elastic = options.resume_anyway, options.elasticity > 0
        plan = resumable.Plan(str(folder), seed, began_at, options.save_every_s, anyway, is_elastic)
        # The order of a set of strings, and so of many a vocabulary, depends on this seed.
        hash_seed = os.environ.get("PYTHONHASHSEED", "")
        hash_seed = hash_seed if hash_seed.isdigit() else str(seed)
        variables = {STATE_DIR_VARIABLE: str(folder), "PYTHONHASHSEED": hash_seed}
        return {resumable.PLAN_VARIABLE: json.dumps(plan), **variables}

    def finish(self) -> None:
        """The checkpoints stay until the next start, so that the model can be exported."""
        try:
            resumable.write_record(
                self._folder / resumable.RUN, self._record | {"is_finished": True}
            )
        except OSError as error:
            problem = f"cannot mark the run as finished ({error.strerror})"
            _log.warning("%s; add --fresh to run it again", problem)

    def _take_up(self, job: str, claim: Claim) -> None:
        folder, file, record = self._folder, self._folder / resumable.RUN, None
        try:
            record = resumable.read_record(file, *_FIELDS)
        except UsageError:
            if not self._options.fresh:
                raise
        if record and record["job"] == job:
            self._record = record
            return
        with suppress(OSError):
            if not claim.take():
                raise UsageError(
                    f"the same command is already running, with its state in {short_path(folder)}; "
                    "wait for it, or give this one its own --checkpoint-dir"
                )
        if not record or record["is_finished"] or self._options.fresh:
            file.unlink(missing_ok=True)  # If we die half-way, the next start deletes the rest.
            for state in filter(Path.is_dir, folder.iterdir()):
                shutil.rmtree(state)
            record = {"seed": secrets.randbits(32), "began_at": time.time(), "is_finished": False}
        self._record = record | {"command": mask_command(self._command), "job": job}
        resumable.write_record(file, self._record)


def _lock(fd: int, wait_s: float) -> bool:
    try:
        return take_lock(fd, wait_s)
    except OSError:  # The file system has no locks, which the Checkpointer will point out.
        return True
