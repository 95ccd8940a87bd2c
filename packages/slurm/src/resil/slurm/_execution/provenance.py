"""Record what a job runs with, so that its result can be traced back later."""

import os
import platform
import subprocess
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path

from resil.core.records.event_files import EventWriter
from resil.core.records.events import Provenance
from resil.slurm._state.batch import BatchPlan, Task

_GIT_WAIT_S = 20.0


def record_provenance(plan: BatchPlan, task: Task) -> None:
    """This runs in the job's own Python, which may be in a container."""
    commit, is_clean = (plan.commit, True) if plan.commit else _git_state(task.source or task.cwd)
    # Of two copies of a package, the first on the path is the one that is imported.
    found = [package.metadata for package in metadata.distributions()][::-1]
    packages = {package["Name"]: package["Version"] for package in found if "Name" in package}
    event = Provenance(
        nodes=os.environ.get("SLURM_JOB_NODELIST") or platform.node(),
        commit=commit,
        is_clean=is_clean,
        python=platform.python_version(),
        packages=dict(sorted(packages.items())),
    )
    with closing(EventWriter(Path(task.folder), "task")) as writer:
        writer.write(event)


def _git_state(folder: str) -> tuple[str | None, bool | None]:
    """Untracked files do not count, as a run's own outputs are such files."""
    # Without the first option, many jobs at once would take the lock from the user's own git.
    command = ["git", "--no-optional-locks", "-C", folder, "status", "--porcelain=v2", "--branch"]
    with suppress(OSError, subprocess.SubprocessError):
        said = subprocess.run(
            [*command, "--untracked-files=no"], capture_output=True, check=True, timeout=_GIT_WAIT_S
        )
        lines = said.stdout.splitlines()
        commit = lines[0].split()[-1].decode()
        if commit != "(initial)":
            return commit, all(line.startswith(b"#") for line in lines)
    return None, None
