"""The folder of one run under `--auto-resume`, on a disk or in a store.

A run is never deleted to make room for another. It is marked as set aside, and the next run of its
command gets a folder beside it. That takes no rename, so it is the same one step in a store.
See docs/reference/formats.md.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from typing import NamedTuple

from resil.core.records.checks import DamagedRecordError
from resil.core.storage.claims import NODES
from resil.core.storage.resumable import LOOP, VARIABLES, read_record, record_text
from resil.core.storage.stores import Location, names_in, size_of, write_whole
from resil.core.storage.stores.fence import JOBS
from resil.core.text import short_path

RECORD = "resume.json"
LOCK = ".lock"
_COPY = "resume.copy.json"  # The seed is nowhere else, and a resume is not exact without it.
_SET_ASIDE = "set-aside.txt"
_BOOKKEEPING = {RECORD, _COPY, _SET_ASIDE, LOCK, LOCK + NODES, JOBS, ".turn", ".gitignore"}
_STATE = (LOOP, "rank-", "lightning", "transformers")
_OURS = (*_STATE, VARIABLES, "hydra")
_OURS_IN_A_LOOP = re.compile(r"\..*|objects\.json|steps-\d+|(set-aside-)?step-[\w.-]+")
_NAME = re.compile(r"([0-9a-f]{12}|resume)(-\d+)?(_\d+)?")


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    command: str  # Its secrets are masked.
    job: str  # This launch has taken the run up last,
    token: str = ""  # and its nodes show each other this, to prove that they share the folder.
    seed: int
    began_at: float
    is_finished: bool = False
    began_anew: bool = False  # It must not go on from a state that a script keeps elsewhere.
    run_id: str = ""  # This is the id of the launch that began the run.
    # These two find the run after its project has moved.
    project: str = ""  # This is the working folder, as a path from the folder of all runs.
    signature_in_project: str = ""


class Reading(NamedTuple):
    record: RunRecord | None
    damage: list[str]  # It names each copy of the record that is missing or damaged.


@dataclass(frozen=True)
class RunHome:
    folder: Location

    @classmethod
    def all_in(cls, parent: Location) -> list[RunHome]:
        return [cls(parent / name) for name in sorted(names_in(parent)) if _NAME.fullmatch(name)]

    @classmethod
    def next_of(cls, parent: Location, command_name: str) -> RunHome:
        """Name the folder for a command's next run. The first is named after the command alone."""
        earlier = [home.number for home in cls.all_in(parent) if home.command_name == command_name]
        return cls(parent / (f"{command_name}_{max(earlier) + 1}" if earlier else command_name))

    @property
    def command_name(self) -> str:
        return self.folder.name.partition("_")[0]

    @property
    def number(self) -> int:
        return int(self.folder.name.partition("_")[2] or 1)

    def read(self) -> Reading:
        damage = []
        for file in (self.folder / RECORD, self.folder / _COPY):
            try:
                stored = read_record(file, "command", "job", "seed", "began_at", "is_finished")
            except DamagedRecordError as error:
                damage.append(str(error))
                continue
            if stored:
                known = {field.name for field in fields(RunRecord)} & stored.keys()
                return Reading(RunRecord(**{name: stored[name] for name in known}), damage)
            damage.append(f"{short_path(file)} is missing")
        return Reading(None, damage)

    def write(self, record: RunRecord) -> None:
        for name in (RECORD, _COPY):
            write_whole(self.folder / name, record_text(asdict(record)))

    def is_set_aside(self) -> bool:
        return _SET_ASIDE in names_in(self.folder)

    def set_aside(self) -> None:
        note = b"A later run has taken the place of this one. `resil checkpoints` can export it.\n"
        write_whole(self.folder / _SET_ASIDE, note)

    def has_state(self) -> bool:
        """Whether training has begun here."""
        return any(name.startswith(_STATE) for name in names_in(self.folder))

    def is_blank(self) -> bool:
        return next(self._contents(), None) is None

    def has_loops(self) -> bool:
        return any(name.startswith((LOOP, "rank-")) for name in names_in(self.folder))

    def has_foreign_files(self) -> bool:
        """Whether the folder, or that of one of its loops, has what resil has not put there."""
        names = list(self._contents())
        loops = (self.folder / name for name in names if name.startswith(LOOP))
        in_loops = (name for loop in loops for name in names_in(loop))
        is_ours = all(name.startswith(_OURS) for name in names)
        return not (is_ours and all(map(_OURS_IN_A_LOOP.fullmatch, in_loops)))

    def size(self) -> int:
        return size_of(self.folder)

    def _contents(self) -> Iterator[str]:
        names = (name for name in names_in(self.folder) if name not in _BOOKKEEPING)
        return (name for name in names if not name.endswith(".partial"))
