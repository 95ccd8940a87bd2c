"""Decide which run a framework's callback belongs to, and so where its state is."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from resil.core.ipc.remarks import log_once
from resil.core.storage.resumable import ResumePlan
from resil.core.storage.stores import Location, names_in, read_whole, write_whole
from resil.core.system.environment import RUN_DIR_VARIABLE
from resil.core.text import short_path

_REPLACED = "-replaced-by.txt"


def home_for(own: Location, name: str, *, is_named: bool) -> Location:
    """Choose between the callback's `own` place and the folder `name` of an `--auto-resume` run.

    Its own `is_named` if the script has chosen it. The command line counts before the script, but
    a run that has begun in one place is not left behind.
    """
    plan = ResumePlan.of_this_worker()
    # The note is beside the state, as that may outlast the folder of --auto-resume.
    note = own.parent / f"{own.name}{_REPLACED}"
    if plan and plan.began_anew and is_named and not plan.has_checkpoint_dir:
        if isinstance(note, Path):
            note.parent.mkdir(parents=True, exist_ok=True)
        write_whole(note, f"{own.name}-{plan.seed:08x}".encode())
    if note.name in names_in(own.parent):
        own = own.parent / os.path.basename(read_whole(note).decode().strip())
    if not plan or (is_named and not plan.has_checkpoint_dir):
        return own
    flags = plan.home / name
    if plan.began_anew or names_in(flags) or not names_in(own):
        return flags
    log_once(f"this run has begun in {short_path(own)}, and so keeps its state there")
    return own


def stable_arguments(arguments: Sequence[str]) -> list[str]:
    """Undo the launcher's `{run_dir}` and `{run_id}`, if they are new with each launch."""
    run_dir = Path(os.environ.get(RUN_DIR_VARIABLE, ""))
    if run_dir.parent.parts[-2:] != (".resil", "runs"):
        return list(arguments)
    return [
        argument.replace(str(run_dir), "{run_dir}").replace(run_dir.name, "{run_id}")
        for argument in arguments
    ]


def way_to_start(home: Location) -> str:
    """Say what makes the run begin anew."""
    return "add --fresh" if ResumePlan.of_this_worker() else f"delete {short_path(home)}"
