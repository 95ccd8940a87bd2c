"""Find the folders in which runs keep their state. docs/reference/formats.md has the layout."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from resil.cli._trainer_checkpoints import (
    TrainerCheckpoint,
    lightning_checkpoints,
    transformers_checkpoints,
)
from resil.core.records.checks import DamagedRecordError
from resil.core.storage import resumable
from resil.core.storage.run_home import RunHome
from resil.core.storage.stores import Location, Url, names_in

if TYPE_CHECKING:
    from resil.checkpoint import StoredCheckpoint

Kind = Literal["loop", "lightning", "transformers"]

_LOOP = re.compile(rf"{resumable.LOOP}[0-9a-f]{{8}}")
_FIT = re.compile(r"fit-\d+")
_TRAIN = re.compile(r"(train|own)-\d+")
# resil's own folders on the way to a state. Twelve digits are the signature of a command.
_ON_THE_WAY = re.compile(
    r"\.resil|experiments|lightning|transformers|rank-\d+|(resume|[0-9a-f]{12})(-\d+)?(_\d+)?"
)


class StateFolder(NamedTuple):
    """The state of one training loop, or of one call of a Trainer's `fit` or `train`."""

    run: RunHome
    folder: Location
    kind: Kind
    checkpoints: "list[StoredCheckpoint | TrainerCheckpoint]"  # The highest step is last.
    damage: list[str]  # It names a record that was to say where the Trainer's checkpoints are.

    @property
    def saved_at(self) -> float:
        """It is 0 if there is no checkpoint."""
        return max((checkpoint.saved_at for checkpoint in self.checkpoints), default=0)


def find_states(directory: Location, *, other_levels: int) -> list[StateFolder]:
    """Return those in or below a folder, the newest last.

    The search goes through at most `other_levels` of folders whose names are not resil's, since
    the user may name a whole project or bucket.
    """
    start = directory.absolute() if isinstance(directory, Path) else directory
    return sorted(_search(start, other_levels), key=lambda state: state.saved_at)


def _search(folder: Location, other_levels: int) -> Iterator[StateFolder]:
    if identity := _identify(folder):
        yield _open(folder, *identity)
        return
    for child in _subfolders(folder):
        if _ON_THE_WAY.fullmatch(child.name) or _identify(child):
            yield from _search(child, other_levels)
        elif other_levels and not child.name.startswith("step-"):
            yield from _search(child, other_levels - 1)


def _identify(folder: Location) -> tuple[Kind, RunHome] | None:
    parent = folder.parent
    if _LOOP.fullmatch(folder.name):
        return "loop", RunHome(parent.parent if parent.name.startswith("rank-") else parent)
    if _FIT.fullmatch(folder.name) and parent.parent.name == "lightning":
        return "lightning", RunHome(parent.parent.parent)
    if _TRAIN.fullmatch(folder.name) and parent.name == "transformers":
        return "transformers", RunHome(parent.parent)
    return None


def _subfolders(folder: Location) -> list[Location]:
    if isinstance(folder, Url):
        return [folder / name for name, size in sorted(folder.listing().items()) if not size]
    with suppress(OSError):  # Another user's run may be closed to us.
        return [child for child in sorted(folder.iterdir()) if child.is_dir()]
    return []


def _open(folder: Location, kind: Kind, run: RunHome) -> StateFolder:
    from resil.checkpoint import list_checkpoints

    ours = folder / "snapshots" if kind == "lightning" else folder
    found: list[StoredCheckpoint | TrainerCheckpoint] = []
    found += list_checkpoints(ours) if names_in(ours) else []
    damage = []
    try:
        # In a store, resil writes all of a Trainer's checkpoints itself.
        if kind == "lightning" and isinstance(folder, Path):
            found += lightning_checkpoints(folder)
        elif kind == "transformers" and isinstance(folder, Path):
            found += transformers_checkpoints(folder)
    except DamagedRecordError as error:
        damage.append(str(error))
    found.sort(key=lambda checkpoint: checkpoint.step)
    return StateFolder(run, folder, kind, found, damage)
