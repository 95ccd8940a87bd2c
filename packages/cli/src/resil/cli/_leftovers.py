"""Find what no job needs any more, and delete it."""

import os
import re
import shutil
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from resil.checkpoint import list_checkpoints
from resil.checkpoint._disk.stored import MANIFEST, are_all_ours
from resil.cli._needs import Needs
from resil.core import ResilError
from resil.core.records.event_files import event_files, parse_event
from resil.core.records.events import End, Launch
from resil.core.storage import resumable
from resil.core.storage.run_home import RunHome
from resil.core.storage.runs import stored_field
from resil.core.system import proc
from resil.core.system.files import is_locked
from resil.core.text import short_path
from resil.report.internal import runs_among
from resil.slurm import Sheep, Shepherd

_TRASH = ".trash"
_SET_ASIDE = re.compile(r"[0-9a-f]{12}\.\d{8}-\d{6}-[0-9a-f]{4}")


class Item(NamedTuple):
    kind: str
    path: Path
    what: str
    size: int


class Leftovers:
    def __init__(
        self,
        shepherd: Shepherd,
        chosen: Sequence[Sheep],
        is_wanted: Callable[[str | None], bool],
        age_s: float,
        *,
        verifies: bool,
    ) -> None:
        """If it `verifies`, a checkpoint counts as good only once all its bytes are read back."""
        self._verifies = verifies
        self._shepherd = shepherd
        self._root = shepherd.tracker.root.path
        self._is_wanted = is_wanted
        self._changed_before = time.time() - age_s
        self.items: list[Item] = []
        self.kept: dict[str, list[Path]] = defaultdict(list)  # The keys are the reasons.
        self._launches = {
            launch: _state_of_launch(launch) for launch in _folders(self._root / "runs")
        }
        going = {sheep.sig for sheep in chosen if sheep.is_done() and is_wanted(sheep.state())}
        self._needs = Needs(shepherd.tracker.root)
        for sheep in shepherd.flock():  # One that has failed needs its inputs for a retry.
            if sheep.state() != "COMPLETED" and sheep.sig not in going:
                self._needs.add_experiment(sheep)
        for folder in (launch for launch, state in self._launches.items() if state == "RUNNING"):
            self._needs.add_launch(folder)
        for sheep in chosen:
            if not sheep.is_done():
                self.kept["not over yet"].append(sheep.folder)
            elif self._takes(sheep.folder, sheep.state()):
                what = f"a {sheep.state()} experiment"
                is_unfinished = sheep.state() != "COMPLETED"
                self._add_run([sheep.folder], what, is_unfinished=is_unfinished)

    def add_what_is_no_experiment(self) -> None:
        launches_of: dict[str | None, list[Path]] = defaultdict(list)
        for folder in self._launches:
            name = stored_field(folder, "state") or stored_field(folder, "signature")
            launches_of[name].append(folder)
        for folder in _folders(self._root / "resume"):
            self._add_auto_resumed(folder, launches_of.pop(folder.name, []))
        for launches in runs_among(folder for some in launches_of.values() for folder in some):
            self._add_launches(launches, self._launches[launches[-1]])
        if not self._is_wanted("COMPLETED"):
            return
        for folder in _folders(self._root / "experiments"):
            if _SET_ASIDE.fullmatch(folder.name):
                self._add_run([folder], "what --fresh has set aside")
        for folder in _folders(self._root / "drills"):
            if "RUNNING" not in map(_state_of_launch, _folders(folder)):
                self._add_run([folder], "a drill")
        for folder in _folders(self._root / "code"):
            size, changed_at, _ = _measure(folder)
            if not self._needs.include(folder) and changed_at < self._changed_before:
                self.items.append(Item("clones", folder, "a clone that no live job runs", size))

    def _add_auto_resumed(self, folder: Path, launches: list[Path]) -> None:
        home = RunHome(folder)
        record = home.read().record
        is_over = home.is_set_aside() or (record and record.is_finished)
        self._add_launches([*launches, folder], "COMPLETED" if is_over else "FAILED", home)

    def _add_launches(self, folders: list[Path], state: str, home: RunHome | None = None) -> None:
        """The folders are those of one run, and go or stay together."""
        if any(self._launches.get(folder) == "RUNNING" for folder in folders):
            self.kept["not known to be over"].append(folders[-1])
        elif self._takes(folders[-1], state):
            what = "an unfinished run" if state == "FAILED" else "a finished run"
            what = "a run that is set aside" if home and home.is_set_aside() else what
            what = f"part of {what}" if len(folders) > 1 else what
            self._add_run(folders, what, home, is_unfinished=state == "FAILED")

    def _takes(self, folder: Path, state: str | None) -> bool:
        if not self._is_wanted(state) and state != "COMPLETED":
            option = "cancelled" if state == "CANCELLED" else "failed"
            self.kept[f"unfinished, so only for --state {option}"].append(folder)
        return self._is_wanted(state)

    def move_to_trash(self, items: Sequence[Item]) -> None:
        """The caller holds the ledger's lock. A rename leaves nothing half-deleted in its place."""
        root = self._shepherd.tracker.root
        ledger = root.load()
        paths = [item.path for item in items]
        if gone := {path.name for path in paths if path.parent.name == "experiments"}:
            ledger.entries = {
                sig: entry for sig, entry in ledger.entries.items() if sig not in gone
            }
            used = {job.tag for entry in ledger.entries.values() for job in entry.jobs}
            unused = [tag for tag, s in ledger.submissions.items() if not (tag in used or s.void)]
            paths += [root.batch(tag) for tag in unused]
            ledger.submissions = {t: s for t, s in ledger.submissions.items() if t not in unused}
        for path in filter(Path.exists, paths):  # A checkpoint may have gone with its run.
            (self._root / _TRASH).mkdir(exist_ok=True)
            path.rename(self._root / _TRASH / f"{path.name}.{os.urandom(4).hex()}")
        if gone and (self._root / "ledger.json").exists():
            root.save(ledger)

    def empty_trash(self) -> None:
        trash = self._root / _TRASH
        shutil.rmtree(trash, ignore_errors=True)
        if trash.exists():
            raise ResilError(
                f"some files in {short_path(trash)} cannot be deleted; delete it by hand"
            )

    def _add_run(
        self,
        folders: list[Path],
        what: str,
        home: RunHome | None = None,
        *,
        is_unfinished: bool = False,
    ) -> None:
        measures = [_measure(folder) for folder in folders]
        if any(changed_at >= self._changed_before for _, changed_at, _ in measures):
            return
        paths = [path for _, _, inside in measures for path in inside]
        locks = (path for path in paths if path.name in (".lock", "lock", "job.lock"))
        if any(map(self._needs.include, folders)) or any(map(is_locked, locks)):
            self.kept["an unfinished job uses it"].append(folders[-1])
            return
        checkpoints = {path.parent for path in paths if path.name == MANIFEST}
        # A script may write into its run folder, but nothing else belongs into these.
        foreign = {folder for folder in checkpoints if not are_all_ours(os.listdir(folder))}
        if foreign or (home and home.has_foreign_files()):
            self.kept["it has files that resil did not write"] += sorted(foreign) or folders[-1:]
        else:
            for folder, (size, _, _) in zip(folders, measures, strict=True):
                self.items.append(Item("runs", folder, what, size))
        linked = [path.resolve() for path in paths if path.is_symlink()]  # One may be `best`.
        for directory in sorted({checkpoint.parent for checkpoint in checkpoints}):
            # A loop that has ended needs the one before its last, should it be made longer.
            if is_unfinished and directory.name.startswith(resumable.LOOP):
                continue
            for item in self._outdated_in(directory):
                is_linked = any(target.is_relative_to(item.path.resolve()) for target in linked)
                if not (is_linked or item.path in foreign):
                    self.items.append(item)

    def _outdated_in(self, directory: Path) -> list[Item]:
        """Return the checkpoints that are older than the newest good one."""
        older = list_checkpoints(directory)
        while len(older) > 1:
            newest = older.pop()
            if not (newest.nonfinite or newest.is_suspect or newest.damage(verify=self._verifies)):
                what = f"older than that of step {newest.step}"
                return [Item("checkpoints", directory / c.path.name, what, c.size) for c in older]
        return []


def _folders(parent: Path) -> list[Path]:
    return sorted(path for path in parent.glob("[!.]*") if path.is_dir() and not path.is_symlink())


def _measure(folder: Path) -> tuple[int, float, list[Path]]:
    """Return the size, the time of the latest change, and all paths. No link is followed."""
    files = [Path(at, name) for at, *lists in os.walk(folder) for names in lists for name in names]
    size, changed_at = 0, 0.0
    for file in (folder, *files):
        with suppress(OSError):
            status = file.lstat()
            size, changed_at = size + status.st_size, max(changed_at, status.st_mtime)
    return size, changed_at, files


def _state_of_launch(folder: Path) -> str:
    """A launcher that left no `end` may be running, unless its process on this machine is gone."""
    ends = []
    for file in (path for path in event_files(folder) if Path(path).name.startswith("launcher.")):
        events = list(map(parse_event, Path(file).read_bytes().splitlines()))
        launch = next((event for event in events if isinstance(event, Launch)), None)
        end = next((event for event in events if isinstance(event, End)), None)
        if not (
            launch
            and (end or (launch.pod == socket.gethostname() and not proc.is_alive(launch.pid)))
        ):
            return "RUNNING"
        ends.append((launch.time, end.status if end else 1))
    return "RUNNING" if not ends else "FAILED" if max(ends)[1] else "COMPLETED"
