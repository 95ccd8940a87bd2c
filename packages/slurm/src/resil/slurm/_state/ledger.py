"""The ledger lists each experiment's jobs. It is one file, so an array is recorded in one step."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from resil.core import ResilError
from resil.core.files import hide_from_git, replacing, take_lock
from resil.core.text import format_duration
from resil.slurm._state.experiment import Experiment

FORMAT_VERSION = 1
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
        self._experiments, self._batches = self.path / "experiments", self.path / "batches"

    def folder(self, sig: str) -> Path:
        return self._experiments / sig

    def batch(self, tag: str) -> Path:
        return self._batches / tag

    @property
    def is_shared(self) -> bool:
        """Whether its group can write it and inherits what is made in it, as after chmod g+rws."""
        wanted = stat.S_ISGID | stat.S_IWGRP
        return self.path.stat().st_mode & wanted == wanted

    def owner(self, ledger: Ledger, tag: str) -> int:
        if (uid := ledger.submissions[tag].uid) is not None:
            return uid
        batch = self.batch(tag)
        return batch.stat().st_uid if batch.exists() else os.getuid()

    def load(self) -> Ledger:
        try:
            data = self._file.read_bytes()
            if msgspec.json.decode(data, type=_Heading).version > FORMAT_VERSION:
                raise ResilError(f"{self._file} was written by a newer resil; upgrade")
            return msgspec.json.decode(data, type=Ledger)
        except FileNotFoundError:
            return Ledger()
        except PermissionError:
            raise ResilError(
                f"cannot read {self._file}, as it is not shared with you; its owner can run: "
                f"chmod -R g+rwX {self.path}; find {self.path} -type d -exec chmod g+s {{}} +"
            ) from None
        except (OSError, msgspec.MsgspecError) as error:
            raise ResilError(
                f"cannot read {self._file} ({getattr(error, 'strerror', error)}); mend it, or move "
                "it away once squeue shows none of its jobs"
            ) from None

    def save(self, ledger: Ledger) -> None:
        """Write the ledger. The caller must hold its lock."""
        write_privately(self._file, msgspec.json.encode(ledger), self.is_shared)

    @contextmanager
    def locked(self, wait_s: float = LOCK_WAIT_S) -> Iterator[int]:
        """Hold the ledger's lock, and yield its descriptor. An OSError becomes a ResilError."""
        try:
            if not self.path.exists():
                self.path.mkdir(parents=True, exist_ok=True)
            with ExitStack() as undo:
                if self.is_shared:  # The jobs inherit this mask too.
                    undo.callback(os.umask, mask := os.umask(0o077))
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


def write_privately(path: Path, data: bytes, is_shared: bool) -> None:
    """Keep a file from all but the root's users, as a script's arguments may hold secrets."""
    with replacing(path) as draft:
        draft.touch(0o660 if is_shared else 0o600)
        draft.write_bytes(data)
