"""What a job reads, all written before sbatch, and the little that it writes back."""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from resil.core import ResilError
from resil.core.files import replacing
from resil.slurm._state.ledger import FORMAT_VERSION, write_privately

LOG_NAME = "job.log"


class Task(Struct, kw_only=True):
    sig: str
    run_id: str
    folder: str
    cwd: str
    command: list[str]  # what follows `resil launch`, or else Python
    files: dict[str, str]


class Plan(Struct, kw_only=True):
    version: int = FORMAT_VERSION
    submitted_at: float
    tasks: list[Task]
    env: dict[str, str]
    python_path: list[str]  # ahead of the job's own
    launch_options: list[str] | None  # None for no launcher
    srun_options: list[str]
    lead_s: int
    max_num_timeout: int
    parallelism: int


class Record(Struct, kw_only=True):
    """A job's own word. It finds a job that Slurm has forgotten, and outlasts a requeue."""

    version: int = FORMAT_VERSION
    job_id: str
    requeues: int = 0
    timeouts: int = 0
    fruitless_losses: int = 0
    exit_status: int | None = None  # once it is over for good
    note: str = ""


class Batch:
    """The folder of one submission."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.script = path / "job.sbatch"
        self.alive = path / "alive"  # locked by what runs a local one

    def write(self, plan: Plan, script: str) -> None:
        self.path.mkdir(parents=True)
        for index, task in enumerate(plan.tasks):
            Path(task.folder).mkdir(parents=True, exist_ok=True)
            # Slurm can name an array's output only by number.
            self.output(index).symlink_to(f"../../experiments/{task.sig}/{LOG_NAME}")
        write_privately(self.path / "plan.json", msgspec.json.encode(plan))
        write_privately(self.script, script.encode())

    def plan(self) -> Plan:
        plan = msgspec.json.decode((self.path / "plan.json").read_bytes(), type=Plan)
        if plan.version > FORMAT_VERSION:
            raise ResilError(f"{self.path} was written by a newer resil; upgrade")
        return plan

    def output(self, index: int | str) -> Path:
        return self.path / f"{index}.out"

    def record(self, index: int) -> Record | None:
        with (
            suppress(OSError, msgspec.MsgspecError),
            open(f"{self.path}/{index}.json", "rb") as file,
        ):
            return msgspec.json.decode(file.read(), type=Record)
        return None

    def any_record(self) -> Record | None:
        indices = (int(file.stem) for file in self.path.glob("[0-9]*.json"))
        return next(filter(None, map(self.record, indices)), None)

    def write_record(self, index: int, record: Record) -> None:
        with replacing(self.path / f"{index}.json") as draft:
            draft.write_bytes(msgspec.json.encode(record))

    def cancel(self, index: int | None = None) -> None:
        """One element or all of them. It then never runs again, whatever Slurm does."""
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / f"{'all' if index is None else index}.cancelled").touch()

    def is_cancelled(self, index: int) -> bool:
        return any((self.path / f"{name}.cancelled").exists() for name in (index, "all"))

    def stop_mark(self, index: int, requeues: int) -> Path:
        return self.path / f"{index}.stopped-{requeues}"
