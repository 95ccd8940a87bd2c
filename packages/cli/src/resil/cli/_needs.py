"""Which folders unfinished jobs may need, as far as their commands and config files show."""

import os
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from resil.core import ResilError
from resil.core.records.event_files import load_events
from resil.core.records.events import Attempt, Start
from resil.slurm import Sheep
from resil.slurm.internal import Root

_CONFIG = re.compile(r"\.(ya?ml|json|toml|ini|cfg|gin|txt|sh)$")
_PATH = re.compile(r"""[^\s=,:'"\[\]{}()]+""")
_LARGEST_CONFIG = 1 << 20


class Needs:
    def __init__(self, root: Root) -> None:
        self._root, self._real_root = root, os.path.realpath(root.path)
        self._names: set[str] = set()  # These are the parts of all paths, such as signatures.
        self._whole: set[str] = set()  # These folders are named themselves, with all in them.
        self._seen: set[tuple[str, str]] = set()

    def include(self, folder: Path) -> bool:
        around = {str(parent) for parent in folder.resolve().parents}
        return folder.name in self._names or bool(around & self._whole)

    def add_experiment(self, sheep: Sheep) -> None:
        experiment, submission = sheep.experiment, sheep.submission
        self._add([*sheep.argv, *experiment.files, *experiment.configs], experiment.cwd)
        self._names.update(submission.after if submission else ())
        batch = self._root.batch(sheep.jobs[-1].tag)
        if not sheep.is_done() and (str(batch), "") not in self._seen:
            self._seen.add((str(batch), ""))
            try:  # These name its clone, and hold its set-up lines.
                for name in ("plan.json", "job.sbatch"):
                    self._names.update(re.findall(r"[\w.-]+", (batch / name).read_text()))
            except OSError as error:
                problem = f"cannot read {error.filename} ({error.strerror})"
                raise ResilError(f"{problem}, so cannot tell what its job needs") from None

    def add_launch(self, folder: Path) -> None:
        words = [
            word for event in load_events(folder, Start) for word in shlex.split(event.command)
        ]
        words += filter(None, (event.checkpoint for event in load_events(folder, Attempt)))
        self._add(words, str(self._root.path.parent))

    def _add(self, words: Iterable[str], cwd: str) -> None:
        for path in {path for word in words for path in (word, *_PATH.findall(word))}:
            if (path, cwd) in self._seen:
                continue
            self._seen.add((path, cwd))
            with suppress(OSError, ValueError):
                real = os.path.realpath(os.path.join(cwd, os.path.expanduser(path)))
                self._names.update(real.split(os.sep))
                if Path(real).is_relative_to(self._real_root):
                    self._whole.add(real)
                if _CONFIG.search(real) and 0 < os.path.getsize(real) <= _LARGEST_CONFIG:
                    self._add(Path(real).read_text(errors="replace").split(), cwd)
