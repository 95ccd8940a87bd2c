"""Decide which run a framework's callback belongs to, and so where its state is."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from resil.core.storage.resumable import ResumePlan
from resil.core.storage.stores import Location, names_in
from resil.core.system.environment import RUN_DIR_VARIABLE
from resil.core.text import short_path


def home_for(own: Location, name: str, *, is_named: bool) -> Location:
    """Choose between the callback's `own` place and the folder `name` of an `--auto-resume` run.

    Its own `is_named` if the script has chosen it. The command line counts before the script, but
    a run that has begun in one place is not left behind.
    """
    if not (plan := ResumePlan.of_this_worker()):
        return own
    flags = plan.home / name
    if is_named and not plan.has_checkpoint_dir:
        return own.parent / f"{own.name}-{plan.seed:08x}" if plan.began_anew else own
    has_begun_there = not plan.began_anew and names_in(own) and not names_in(flags)
    return own if has_begun_there else flags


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
