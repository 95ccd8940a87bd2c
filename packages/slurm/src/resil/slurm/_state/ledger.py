"""The ledger lists each experiment's jobs. It is one file, so an array is recorded in one step."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from resil.core import ResilError
from resil.core.files import hide_from_git, replacing, take_lock
from resil.core.text import format_duration
from resil.slurm._state.experiment import Experiment

FORMAT_VERSION = 1
LOCK_WAIT_S = 300.0


class Submission(Struct, kw_only=True, omit_defaults=True):
    """One call of sbatch. It is recorded first, and gets its id afterwards."""

    cluster: Literal["slurm", "local"]
    is_array: bool = False
    id: str | None = None
    void: bool = False  # If set, its job was never found, and must not run if it turns up.


class Job(Struct, kw_only=True, omit_defaults=True):
    tag: str  # This is the tag of the job's submission, which also ends the job's name.
    index: int = 0
    ended_as: str | None = None  # The final state is kept here, because Slurm forgets it.


class Entry(Struct, kw_only=True):
    experiment: Experiment
    run_id: str
    jobs: list[Job]  # The latest job comes last.


class Ledger(Struct, kw_only=True):
    version: int = FORMAT_VERSION
    entries: dict[str, Entry] = {}
    submissions: dict[str, Submission] = {}

    def id_of(self, job: Job) -> str | None:
        submission = self.submissions[job.tag]
        return submission.id and submission.id + (f"_{job.index}" if submission.is_array else "")


class _Heading(Struct):
    version: int


class Root:
    """The experiment root, which holds the ledger. See docs/reference/formats.md."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self._file = self.path / "ledger.json"

    def folder(self, sig: str) -> Path:
        return self.path / "experiments" / sig

    def batch(self, tag: str) -> Path:
        return self.path / "batches" / tag

    def load(self) -> Ledger:
        try:
            data = self._file.read_bytes()
            if msgspec.json.decode(data, type=_Heading).version > FORMAT_VERSION:
                raise ResilError(f"{self._file} was written by a newer resil; upgrade")
            return msgspec.json.decode(data, type=Ledger)
        except FileNotFoundError:
            return Ledger()
        except (OSError, msgspec.MsgspecError) as error:
            raise ResilError(
                f"cannot read {self._file} ({getattr(error, 'strerror', error)}); mend it, or move "
                "it away once squeue shows none of its jobs"
            ) from None

    def save(self, ledger: Ledger) -> None:
        """Write the ledger. The caller must hold its lock."""
        write_privately(self._file, msgspec.json.encode(ledger))

    @contextmanager
    def locked(self, wait_s: float = LOCK_WAIT_S) -> Iterator[int]:
        """Hold the ledger's lock, and yield its descriptor. An OSError becomes a ResilError."""
        try:
            if not self.path.exists():
                self.path.mkdir(parents=True, exist_ok=True)
            if self.path.name == ".resil" or not any(self.path.iterdir()):
                hide_from_git(self.path)
            with open(self.path / "ledger.lock", "a") as lock:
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


def write_privately(path: Path, data: bytes) -> None:
    """Write a file that only its owner can read, as a script's arguments may hold secrets."""
    with replacing(path) as draft:
        draft.touch(0o600)
        draft.write_bytes(data)
