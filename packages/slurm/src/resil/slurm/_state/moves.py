"""Let experiments follow their project, when that is moved or renamed with its `.resil`."""

import re
from pathlib import Path

import msgspec

from resil.slurm._state.experiment import Experiment


def has_moved(old_root: Path, root: Path) -> bool:
    """A root that is still there has been copied, or has a second path."""
    return old_root.name == root.name == ".resil" and old_root != root and not old_root.exists()


def moved(experiment: Experiment, old_project: Path, project: Path) -> Experiment:
    """Return it with each path into the project changed. Its signature stays, as its name."""
    old, new = (msgspec.json.encode(str(folder))[1:-1] for folder in (old_project, project))
    text = msgspec.json.encode(experiment)
    text, count = re.subn(rb'(?<![\w/])%s(?=[/"])' % re.escape(old), lambda _: new, text)
    if not count:
        return experiment
    return msgspec.structs.replace(msgspec.json.decode(text, type=Experiment), has_moved=True)
