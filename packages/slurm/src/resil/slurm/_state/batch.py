"""A submission's files: the plan that its jobs read, and the records that they write back."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from resil.core import ResilError
from resil.core.files import replacing
from resil.slurm._state.ledger import FORMAT_VERSION, Root, write_privately

LOG_NAME = "job.log"


class Task(Struct, kw_only=True, omit_defaults=True):
    sig: str
    run_id: str
    folder: str
    cwd: str
    command: list[str]  # These words follow `resil launch`, or `python` if there is no launcher.
    files: dict[str, str]
    env: dict[str, str] = {}
    python_path: list[str] = []  # These come after the plan's.
    source: str = ""  # The code is in this folder.


class Plan(Struct, kw_only=True):
    version: int = FORMAT_VERSION
    submitted_at: float
    tasks: list[Task]
    env: dict[str, str]
    python_path: list[str]  # These folders go ahead of the job's own PYTHONPATH.
    launch_options: list[str] | None  # None means that the tasks run with no launcher.
    srun_options: list[str]
    lead_s: int
    max_num_timeout: int
    parallelism: int
    wrap: list[str] = []
    python: list[str] = []  # The default is the Python that submitted it.
    after: list[str] = []
    dependents: int = 0
    commit: str | None = None  # The code is a clone of this.


class Record(Struct, kw_only=True):
    """What a job records about itself. It outlasts a requeue, and Slurm's memory of the job."""

    version: int = FORMAT_VERSION
    job_id: str
    requeues: int = 0
    timeouts: int = 0
    fruitless_losses: int = 0  # This counts the nodes that were lost with no step in between.
    failures: int = 0
    exit_status: int | None = None  # This is set only when the job is over for good.
    note: str = ""


class Batch:
    """The folder of one submission."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def script(self) -> Path:
        return self.path / "job.sbatch"

    @property
    def alive(self) -> Path:
        """The runner of a local submission keeps this file locked."""
        return self.path / "alive"

    def write(self, plan: Plan, script: str) -> None:
        self.path.mkdir(parents=True)
        for index, task in enumerate(plan.tasks):
            os.makedirs(task.folder, exist_ok=True)
            # Slurm can name an array's output only by number.
            os.symlink(f"../../experiments/{task.sig}/{LOG_NAME}", f"{self.path}/{index}.out")
        is_shared = self.root.is_shared
        write_privately(self.path / "plan.json", msgspec.json.encode(plan), is_shared)
        write_privately(self.script, script.encode(), is_shared)

    @property
    def root(self) -> Root:
        return Root(self.path.parents[1])

    def plan(self) -> Plan:
        plan = msgspec.json.decode((self.path / "plan.json").read_bytes(), type=Plan)
        if plan.version > FORMAT_VERSION:
            raise ResilError(f"{self.path} was written by a newer resil; upgrade")
        return plan

    def task_command(self, plan: Plan) -> list[str]:
        """Under a wrapper, the task begins outside it, and the plan's Python is for the inside."""
        python = plan.python if plan.python and not plan.wrap else [sys.executable]
        return [*python, "-m", "resil.slurm._task", str(self.path)]

    def output(self, index: int | str) -> Path:
        return self.path / f"{index}.out"

    def record(self, index: int) -> Record | None:
        path = f"{self.path}/{index}.json"
        with suppress(OSError, msgspec.MsgspecError), open(path, "rb") as file:
            return msgspec.json.decode(file.read(), type=Record)
        return None

    def any_record(self) -> Record | None:
        indices = (int(file.stem) for file in self.path.glob("[0-9]*.json"))
        return next(filter(None, map(self.record, indices)), None)

    def write_record(self, index: int, record: Record) -> None:
        with replacing(self.path / f"{index}.json") as draft:
            draft.write_bytes(msgspec.json.encode(record))

    def cancel(self, index: int | None = None) -> None:
        """Mark one element or all as cancelled, so that they never run, whatever Slurm does."""
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / f"{'all' if index is None else index}.cancelled").touch()

    def is_cancelled(self, index: int) -> bool:
        return any((self.path / f"{name}.cancelled").exists() for name in (index, "all"))

    def stop_mark(self, index: int, requeues: int) -> Path:
        return self.path / f"{index}.stopped-{requeues}"
