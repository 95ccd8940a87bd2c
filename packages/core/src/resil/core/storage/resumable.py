"""What the launcher and its workers both know of a run under `--auto-resume`."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from resil.core._errors import UsageError
from resil.core.records.checks import DamagedRecordError, verify, with_check
from resil.core.storage.stores import Location, location, read_whole
from resil.core.text import short_path

FORMAT_VERSION = 2
DEFAULT_PARENT = Path(".resil", "resume")
OBJECTS, VARIABLES = "objects.json", "variables.json"
LOOP = "loop-"  # Each training loop has a Checkpointer's folder whose name begins so.
PLAN_VARIABLE = "RESIL_RESUME"


class ResumePlan(NamedTuple):
    """What the launcher tells its workers."""

    folder: str
    seed: int  # This seeds the generators that the script does not seed itself.
    began_at: float
    began_anew: bool  # The run has taken the place of any earlier one, as with --fresh.
    anyway: bool
    is_elastic: bool  # The job was started to go on with another number of ranks.
    # These say what was given on the command line.
    has_checkpoint_dir: bool
    save_every_s: float | None
    overhead: float | None

    @property
    def home(self) -> Location:
        return location(self.folder)

    @staticmethod
    def of_this_worker() -> "ResumePlan | None":
        """Return None without `--auto-resume`."""
        return _adopted[0] if _adopted else None

    def adopt(self) -> None:
        _adopted[:] = [self]


_adopted: list[ResumePlan] = []


def output_record(train_folder: Path) -> Path:
    """The file that says where a transformers Trainer writes its own checkpoints.

    It is beside the folder, since anything in there would count as a state to resume from.
    """
    return train_folder.with_name(f"{train_folder.name}.json")


def read_record(file: Location, *required: str) -> dict[str, Any] | None:
    """Return None if there is no such file. Raises DamagedRecordError, which names the file."""
    try:
        data = read_whole(file)
        record: dict[str, Any] = json.loads(data)
        verify(data, must_have_check=record["version"] != 1)
        if record["version"] > FORMAT_VERSION:
            raise UsageError(f"{short_path(file)} was written by a newer resil; upgrade")
        if missing := [field for field in required if field not in record]:
            raise DamagedRecordError(f"it has no {missing[0]}")
        return record
    except FileNotFoundError:
        return None
    except (DamagedRecordError, json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise DamagedRecordError(f"{short_path(file)} is damaged ({error})") from None


def record_text(fields: dict[str, Any]) -> bytes:
    return with_check(json.dumps({"version": FORMAT_VERSION, **fields}, indent=1).encode())
