"""The ledger lists each experiment's jobs. It is one file, so an array is recorded in one step."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from resil.core import ResilError
from resil.core.records.checks import DamagedRecordError
from resil.core.system.files import hide_from_git, is_shared, make_private_folder, take_lock
from resil.core.text import format_duration
from resil.slurm._state.experiment import Experiment
from resil.slurm._state.moves import has_moved, moved
from resil.slurm._state.stored import FORMAT_VERSION, read_stored, reason_of, write_stored
from resil.slurm._state.upgrade import root_in_plan

LOCK_WAIT_S = 300.0


class Choices(Struct, kw_only=True, omit_defaults=True):
    """What a command asked for beyond resil.toml, which a retry asks for again."""

    config: dict[str, Any] = {}  # These are fields of a SlurmConfig.
    profile: str | None = None
    settings: bool = True


class Submission(Struct, kw_only=True, omit_defaults=True):
    """One call of sbatch. It is recorded first, and gets its id afterwards."""

    cluster: Literal["slurm", "local"]
    is_array: bool = False
    id: str | None = None
    void: bool = False  # If set, its job was never found, and must not run if it turns up.
    uid: int | None = None
    choices: Choices | None = None
    after: list[str] = []  # The experiments with these signatures must complete first.
    awaited: list[str] = []  # Slurm has been told that these are their jobs.


class Job(Struct, kw_only=True, omit_defaults=True):
    tag: str  # This is the tag of the job's submission, which also ends the job's name.
    index: int = 0
    ended_as: str | None = None  # The final state is kept here, because Slurm forgets it.
    code: str | None = None  # For an Executor's call, this is the fingerprint of its function.

    @property
    def key(self) -> str:
        """It names the job even before Slurm has given it an id."""
        return f"{self.tag}_{self.index}"


class LedgerEntry(Struct, kw_only=True):
    experiment: Experiment
    run_id: str
    jobs: list[Job]  # The latest job comes last.
    is_fresh: bool = False  # --fresh has begun this run, so no state of an earlier one is for it.


class Ledger(Struct, kw_only=True):
    version: int = FORMAT_VERSION
    entries: dict[str, LedgerEntry]
    submissions: dict[str, Submission]
    root: str = ""  # The ledger was last saved in this folder.

    def id_of(self, job: Job) -> str | None:
        submission = self.submissions[job.tag]
        return submission.id and submission.id + (f"_{job.index}" if submission.is_array else "")

    def __post_init__(self) -> None:
        """Version 1 has no check, so its damage shows only where the parts do not fit together."""
        for sig, entry in self.entries.items():
            tags = {job.tag for job in entry.jobs}
            if sig != entry.experiment.sig or not tags or not tags <= self.submissions.keys():
                raise ValueError(f"the entry {sig} does not fit the rest")


class Root:
    """The experiment root, which holds the ledger. See docs/reference/formats.md."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self._file = self.path / "ledger.json"
        self._experiments, self._batches = self.path / "experiments", self.path / "batches"

    def folder(self, sig: str) -> Path:
        return self._experiments / sig

    def batch(self, tag: str) -> Path:
        return self._batches / tag

    def owner(self, ledger: Ledger, tag: str) -> int:
        if (uid := ledger.submissions[tag].uid) is not None:
            return uid
        batch = self.batch(tag)
        return batch.stat().st_uid if batch.exists() else os.getuid()

    def load(self, *, must_exist: bool = False) -> Ledger:
        try:
            return self._following_a_move(read_stored(self._file, Ledger))
        except FileNotFoundError:
            if must_exist:
                raise ResilError(f"{self._file} has gone") from None
            return Ledger(entries={}, submissions={})
        except PermissionError:
            raise ResilError(
                f"cannot read {self._file}, as it is not shared with you; its owner can run: "
                f"chmod -R g+rwX {self.path}; find {self.path} -type d -exec chmod g+s {{}} +"
            ) from None
        except OSError as error:
            raise ResilError(f"cannot read {self._file} ({error.strerror}); try again") from None
        except DamagedRecordError as error:
            raise ResilError(
                f"cannot read {self._file} ({reason_of(error)}); put a copy back, or move it away "
                "once squeue shows none of its jobs. The same commands then find their checkpoints"
            ) from None

    def save(self, ledger: Ledger) -> None:
        """Write the ledger. The caller must hold its lock."""
        ledger.root = str(self.path)
        write_stored(self._file, ledger)

    def _following_a_move(self, ledger: Ledger) -> Ledger:
        old_root = Path(ledger.root or self.path)
        if not ledger.root and ledger.submissions:
            old_root = root_in_plan(self.batch(list(ledger.submissions)[-1])) or old_root
        if has_moved(old_root, self.path):
            for entry in ledger.entries.values():
                entry.experiment = moved(entry.experiment, old_root.parent, self.path.parent)
        ledger.root = str(self.path)
        return ledger

    @contextmanager
    def locked(self, wait_s: float = LOCK_WAIT_S) -> Iterator[int]:
        """Hold the ledger's lock, and yield its descriptor. An OSError becomes a ResilError."""
        try:
            if not self.path.exists():
                make_private_folder(self.path)
            with ExitStack() as undo:
                if is_shared(self.path):  # The jobs inherit this mask too.
                    mask = os.umask(0o077)
                    undo.callback(os.umask, mask)
                    os.umask(mask & ~0o070)
                if self.path.name == ".resil" or not any(self.path.iterdir()):
                    hide_from_git(self.path)
                lock = undo.enter_context(open(self.path / "ledger.lock", "a"))
                if not take_lock(lock.fileno(), wait_s):
                    raise ResilError(
                        f"waited {format_duration(wait_s)} for another resil command, or its "
                        f"sbatch, to release {lock.name}"
                    )
                yield lock.fileno()
        except OSError as error:
            raise ResilError(
                f"cannot use {error.filename or self.path} ({error.strerror}); --root must be a "
                "folder that you can write, on a file system with locks"
            ) from None
