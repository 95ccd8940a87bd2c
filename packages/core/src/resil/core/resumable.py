"""The folder of a run under `--auto-resume`. See docs/reference/formats.md."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from resil.core._errors import UsageError
from resil.core.stores import Location
from resil.core.text import short_path

FORMAT_VERSION = 1
DEFAULT_PARENT = Path(".resil", "resume")
RUN, OBJECTS = "resume.json", "objects.json"
LOOP = "loop-"  # Each training loop has a Checkpointer's folder whose name begins so.
PLAN_VARIABLE = "RESIL_RESUME"


class Plan(NamedTuple):
    """What the launcher tells its workers."""

    folder: str
    seed: int  # This seeds the generators that the script does not seed itself.
    began_at: float
    save_every_s: float
    anyway: bool
    is_elastic: bool  # The job was started to go on with another number of ranks.


def read_record(file: Location, *fields: str) -> dict[str, Any] | None:
    try:
        record: dict[str, Any] = json.loads(file.read_bytes())
        if record["version"] > FORMAT_VERSION:
            raise UsageError(f"{short_path(file)} was written by a newer resil; upgrade")
        return {field: record[field] for field in fields}
    except FileNotFoundError:
        return None
    except (OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise UsageError(f"cannot read {short_path(file)}; add --fresh to start anew") from None


def record_text(fields: dict[str, Any]) -> bytes:
    return json.dumps({"version": FORMAT_VERSION, **fields}, indent=1).encode()
