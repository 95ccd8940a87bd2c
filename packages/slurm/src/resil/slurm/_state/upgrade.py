"""Read what earlier versions of a root's records lack. See docs/reference/formats.md."""

import json
from contextlib import suppress
from pathlib import Path


def has_check(version: int) -> bool:
    return version != 1


def root_in_plan(batch: Path) -> Path | None:
    """A ledger of version 1 does not say where it was, but the plan of a submission may."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        task = json.loads((batch / "plan.json").read_bytes())["tasks"][0]
        return Path(task["folder"]).parents[1]
    return None
