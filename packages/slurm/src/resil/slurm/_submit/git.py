"""Run from a clone of the commit, so that later edits cannot change a job."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from resil.core import UsageError
from resil.core.system.files import make_private_folder
from resil.slurm._state.experiment import Experiment, paths_in


@dataclass(frozen=True)
class Clone:
    top: Path
    commit: str
    path: Path
    tracked: frozenset[str]

    @classmethod
    def of(cls, experiment: Experiment, parent: Path) -> "Clone":
        """Check the repository and describe its clone, which `make` creates later."""
        has_path = experiment.kind in ("script", "call") and os.path.isabs(experiment.target)
        start = os.path.dirname(experiment.target) if has_path else experiment.cwd
        top = Path(_git(start, "rev-parse", "--show-toplevel").strip())
        if changes := _git(top, "status", "--porcelain", "--untracked-files=normal").splitlines():
            names = ", ".join(line[3:] for line in changes[:5])
            raise UsageError(f"--git-save needs a clean tree; commit or ignore {names}")
        if experiment.kind in ("module", "function") and sys.version_info < (3, 11):
            raise UsageError("--git-save with a module needs Python 3.11; name a script instead")
        commit = _git(top, "rev-parse", "HEAD").strip()
        tracked = _git(top, "ls-files", "-z", "--recurse-submodules").split("\0")
        return cls(top, commit, parent / commit, frozenset(tracked))

    def make(self) -> None:
        """Create the clone if it does not exist yet. The caller must hold the ledger's lock."""
        if self.path.exists():
            return
        draft = self.path.with_suffix(".partial")
        shutil.rmtree(draft, ignore_errors=True)
        make_private_folder(draft.parent)
        _clone(self.top, self.commit, draft)
        # The files are made read-only, as jobs share them and may name one as their output.
        for file in (draft / name for name in self.tracked if name):
            if file.is_file() and not file.is_symlink():
                file.chmod(file.stat().st_mode & ~0o222)
        draft.rename(self.path)

    def file(self, path: str, cwd: str) -> str | None:
        """Return the path of a file's copy in the clone, or None if git does not track it."""
        relative = os.path.relpath(os.path.realpath(os.path.join(cwd, path)), self.top)
        return str(self.path / relative) if relative in self.tracked else None

    def argument(self, word: str, experiment: Experiment) -> str:
        for path in paths_in(word):
            exists = os.path.lexists(os.path.join(experiment.cwd, path))
            if exists and (copy := self.file(path, experiment.cwd)):
                return word.removesuffix(path) + copy
        return word

    def python_path(self, cwd: str) -> list[str]:
        """Return the clone's folders that must hide the live tree and its editable install."""
        given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        return self.folders([cwd, *given, str(self.top), f"{self.top}/src"])

    def folders(self, live: Iterable[str]) -> list[str]:
        """Return the clone's copies of those folders that are in the repository."""
        folders = (Path(folder).resolve() for folder in live)
        inside = (f for f in folders if f.is_dir() and f.is_relative_to(self.top))
        return list(dict.fromkeys(str(self.path / f.relative_to(self.top)) for f in inside))


def _clone(source: Path, commit: str, target: Path) -> None:
    """Clone a commit. Submodules come from their local copies, so that no network is needed."""
    _git(source, "clone", "--quiet", "--no-checkout", "--", str(source), str(target))
    _git(target, "checkout", "--quiet", "--detach", commit)
    for entry in _git(target, "ls-files", "-z", "--stage").split("\0"):
        details, _, name = entry.partition("\t")
        if details.startswith("160000 ") and (source / name / ".git").exists():
            _clone(source / name, details.split()[1], target / name)


def _git(folder: str | Path, *arguments: str) -> str:
    argv = ["git", "-C", str(folder), *arguments]
    try:
        result = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=600)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"--git-save cannot run git: {error}") from None
    if result.returncode:
        said = os.fsdecode(result.stderr).strip().partition("\n")[0]
        raise UsageError(f"--git-save needs a git repository with a commit: {said}")
    return os.fsdecode(result.stdout)
