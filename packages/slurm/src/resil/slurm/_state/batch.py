"""A submission's files: the plan that its jobs read, and the records that they write back."""

import hashlib
import os
import sys
from pathlib import Path

from msgspec import Struct

from resil.core import ResilError
from resil.core.records.checks import DamagedRecordError
from resil.core.system.files import make_private_folder
from resil.slurm._state.ledger import Root
from resil.slurm._state.stored import (
    FORMAT_VERSION,
    read_stored,
    reason_of,
    touch_privately,
    write_privately,
    write_stored,
)

LOG_NAME = "job.log"
RESTART_IF_RESUMABLE = "--restart-if-resumable"  # This is an option of `resil launch`.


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
    declared_configs: list[str] = []  # --config-files has named these of its files.
    launch_options: list[str] = []  # These come after the plan's.


class BatchPlan(Struct, kw_only=True):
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
    max_stalled_requeues: int = 3
    commit: str | None = None  # The code is a clone of this.


class JobRecord(Struct, kw_only=True):
    """What a job records about itself. It outlasts a requeue, and Slurm's memory of the job."""

    version: int = FORMAT_VERSION
    job_id: str
    requeues: int = 0
    timeouts: int = 0
    fruitless_losses: int = 0  # This counts the nodes that were lost with no step in between.
    failures: int = 0
    may_be_revived: bool = False  # It has requeued itself during a preemption's grace.
    exit_status: int | None = None  # This is set only when the job is over for good.
    note: str = ""

    @property
    def is_unreadable(self) -> bool:
        """Whether this only stands in for a record that is damaged, as its note says."""
        return not self.job_id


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

    def write(self, plan: BatchPlan, script: str) -> None:
        make_private_folder(self.path)
        for index, task in enumerate(plan.tasks):
            make_private_folder(Path(task.folder))
            touch_privately(Path(task.folder, LOG_NAME))  # Slurm would make it readable to all.
            # Slurm can name an array's output only by number.
            os.symlink(f"../../experiments/{task.sig}/{LOG_NAME}", f"{self.path}/{index}.out")
        write_stored(self.path / "plan.json", plan)
        write_privately(self.script, script.encode())

    @property
    def root(self) -> Root:
        return Root(self.path.parents[1])

    def plan(self) -> BatchPlan:
        path = self.path / "plan.json"
        try:
            return read_stored(path, BatchPlan)
        except (OSError, DamagedRecordError) as error:
            fix = "resil retry writes a new one, and keeps the checkpoints"
            raise ResilError(f"cannot read {path} ({reason_of(error)}); {fix}") from None

    def task_command(self, plan: BatchPlan) -> list[str]:
        """Under a wrapper, the task begins outside it, and the plan's Python is for the inside."""
        python = plan.python if plan.python and not plan.wrap else [sys.executable]
        return [*python, "-m", "resil.slurm._task", str(self.path)]

    def output(self, index: int | str) -> Path:
        return self.path / f"{index}.out"

    def record(self, index: int) -> JobRecord | None:
        """Return None if the job has not started."""
        path = self.path / f"{index}.json"
        try:
            return read_stored(path, JobRecord)
        except FileNotFoundError:
            return None
        except (OSError, DamagedRecordError) as error:
            return JobRecord(job_id="", note=f"cannot read {path} ({reason_of(error)})")

    def any_record(self) -> JobRecord | None:
        records = (self.record(int(file.stem)) for file in self.path.glob("[0-9]*.json"))
        return next((record for record in records if record and not record.is_unreadable), None)

    def has_finished(self, index: int) -> bool:
        """Whether the job has recorded an exit status of 0. That counts, whatever Slurm shows."""
        record = self.record(index)
        return record is not None and record.exit_status == 0

    def write_record(self, index: int, record: JobRecord) -> None:
        write_stored(self.path / f"{index}.json", record)

    def cancel(self, index: int | None = None) -> None:
        """Mark one element or all as cancelled, so that they never run, whatever Slurm does."""
        make_private_folder(self.path)
        (self.path / f"{'all' if index is None else index}.cancelled").touch()

    def is_cancelled(self, index: int) -> bool:
        return any(os.path.exists(f"{self.path}/{name}.cancelled") for name in (index, "all"))

    def stop_mark(self, index: int, requeues: int) -> Path:
        return self.path / f"{index}.stopped-{requeues}"

    def acceptance_mark(self, index: int, fingerprint: str | None) -> Path:
        """`--accept-changes` leaves this file, to let the job start with a config that is new."""
        digest = hashlib.sha256(ascii(fingerprint).encode()).hexdigest()[:16]
        return self.path / f"{index}.accepted-{digest}"
