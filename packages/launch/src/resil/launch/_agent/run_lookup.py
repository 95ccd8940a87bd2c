"""Tell which of the runs in a folder is a command's own, even after its project has moved."""

import os
import shlex
from pathlib import Path

from resil.core import UsageError, signature
from resil.core._signature import signature_in_project, signature_on_any_machine
from resil.core.masking import MASK, mask_command
from resil.core.storage import resumable
from resil.core.storage.run_home import RunHome, RunRecord
from resil.core.storage.stores import Url, for_saving, location
from resil.core.system.environment import EXPERIMENT_VARIABLE, task_suffix
from resil.launch._spec.options import LaunchOptions

_MOST_READ_IN_A_STORE = 50  # Each run takes several requests, and a sweep may have thousands.


class RunLookup:
    def __init__(self, options: LaunchOptions, run_dir: Path) -> None:
        assert options.entrypoint
        script, args = options.entrypoint.target, options.entrypoint.args
        self.command, self._script_name = mask_command([script, *args]), os.path.basename(script)
        self._task = task_suffix(is_one_node=not options.rendezvous)
        experiment = os.environ.get(EXPERIMENT_VARIABLE)
        self.is_experiment = bool(experiment)
        parent = location(options.checkpoint_dir or resumable.DEFAULT_PARENT)
        if str(parent).startswith("memory://"):
            raise UsageError(
                "memory:// ends with each process; name a store, as in s3://bucket/run"
            )
        if experiment and not options.checkpoint_dir:
            parent, experiment = run_dir, "resume"
        self.parent = for_saving(parent)
        self.name_on_any_machine = experiment or signature_on_any_machine(script, args) + self._task
        self.name, self.project, self.signature_in_project = self.name_on_any_machine, "", ""
        if isinstance(self.parent, Path) and not experiment:  # Only this name depends on a path.
            self.name = signature(script, args) + self._task
            self.project = os.path.relpath(os.getcwd(), self.parent)
            self.signature_in_project = signature_in_project(script, args) + self._task

    def find(self) -> RunHome:
        """Return the command's run, or else the folder in which to begin one."""
        homes = RunHome.all_in(self.parent)
        for home in homes:
            if home.command_name == self.name and not home.is_set_aside():
                return home
        for home in homes if self.signature_in_project else ():
            record = _record_unless_set_aside(home)
            if record and self._has_moved_here(home, record):
                return home
        return RunHome.next_of(self.parent, self.name)

    def unfinished_siblings(self) -> list[tuple[RunHome, RunRecord]]:
        """Return the runs of the same script that could be resumed, the latest last."""
        homes, found = RunHome.all_in(self.parent), []
        for home in homes[:_MOST_READ_IN_A_STORE] if isinstance(self.parent, Url) else homes:
            record = _record_unless_set_aside(home)
            if record and not record.is_finished and home.has_state():
                script = shlex.split(record.command)[0]
                if os.path.basename(script) == self._script_name:
                    found.append((home, record))
        return sorted(found, key=lambda sibling: sibling[1].began_at)

    def _has_moved_here(self, home: RunHome, record: RunRecord) -> bool:
        assert isinstance(self.parent, Path)
        if not record.token:  # Version 1 has only the command, and so must lie in the project.
            _, dash, task = home.command_name.partition("-")
            is_same = record.command == self.command and dash + task == self._task
            return is_same and MASK not in self.command and self.parent.is_relative_to(Path.cwd())
        # Another project may keep its runs in the same folder. That one is still where it was.
        is_ours = record.project == self.project or not (self.parent / record.project).exists()
        return is_ours and record.signature_in_project == self.signature_in_project


def _record_unless_set_aside(home: RunHome) -> RunRecord | None:
    try:
        return None if home.is_set_aside() else home.read().record
    except (PermissionError, NotADirectoryError, UsageError):
        return None  # It is a colleague's, no run at all, or a newer release's.
