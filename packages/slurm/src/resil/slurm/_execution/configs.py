"""Keep a job from training under an experiment's name with another config."""

import os
from collections.abc import Iterator
from pathlib import Path

from resil.core.records.event_files import event_files
from resil.slurm._state.batch import Task
from resil.slurm._state.config_folders import CONFIG_SUFFIXES


def edited_configs(task: Task, changed: list[str], has_run: bool) -> Iterator[str]:
    """Yield the changed files that are configs. Any other may well be some job's output."""
    for path in changed:
        # JSON also holds results, so after a requeue such a file may be the script's own work.
        may_be_result = has_run and path.endswith(".json") and _was_written_in_the_job(task, path)
        is_config = path.endswith((*CONFIG_SUFFIXES, ".py")) and not may_be_result
        if is_config or path in task.declared_configs:
            yield path


def _was_written_in_the_job(task: Task, path: str) -> bool:
    """Whether it is no newer than the last sign of the job's life. One clock has set both times."""
    signs = [*map(str, Path(task.folder).glob("rank-*.log")), *event_files(task.folder)]
    try:
        written_at = os.path.getmtime(os.path.join(task.cwd, os.path.expanduser(path)))
        return written_at <= max(map(os.path.getmtime, signs), default=0)
    except FileNotFoundError:
        return False
