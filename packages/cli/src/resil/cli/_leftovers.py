"""Find what no job needs any more, and delete it."""

import os
import shutil
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from resil.checkpoint import list_checkpoints
from resil.core import ResilError, proc, resumable
from resil.core.events import Attempt, End, Launch, Start
from resil.core.events.files import event_files, load_events, parse_event
from resil.core.files import is_locked
from resil.core.text import short_path
from resil.slurm import Sheep, Shepherd

_TRASH = ".trash"


class Item(NamedTuple):
    kind: str
    path: Path
    what: str
    size: int


class Leftovers:
    def __init__(
        self, shepherd: Shepherd, chosen: Sequence[Sheep], age_s: float, *, with_the_rest: bool
    ) -> None:
        """`with_the_rest` adds all under the root that is no experiment."""
        self._shepherd, self._root = shepherd, shepherd._root.path
        self._changed_before = time.time() - age_s
        self.items: list[Item] = []
        self.kept: list[str] = []
        runs = _folders(self._root / "runs")
        live_runs = list(filter(_may_be_running, runs))
        self._needed = "\n".join(self._what_is_mentioned(live_runs))
        for sheep in chosen:
            if sheep.is_done():
                self._add_run(sheep.folder, f"a {sheep.state()} experiment")
            else:
                self.kept.append(f"{sheep.sig}, as it is {sheep.state()}")
        if not with_the_rest:
            return
        for folder in _folders(self._root / "experiments"):
            if "." in folder.name:
                self._add_run(folder, "what --fresh has set aside")
        for folder in (each for each in runs if each not in live_runs):
            self._add_run(folder, "a launch that has ended")
        for folder in _folders(self._root / "drills"):
            if not any(map(_may_be_running, _folders(folder))):
                self._add_run(folder, "a drill")
        for folder in _folders(self._root / "resume"):
            record = None
            with suppress(ResilError):
                record = resumable.read_record(folder / resumable.RUN, "is_finished")
            if record and record["is_finished"]:
                self._add_run(folder, "the state of a finished run")
        for folder in _folders(self._root / "code"):
            size, changed_at, _ = _measure(folder)
            if folder.name not in self._needed and changed_at < self._changed_before:
                self.items.append(Item("clones", folder, "a clone that no live job runs", size))

    def move_to_trash(self, items: Sequence[Item]) -> None:
        """The caller holds the ledger's lock. A rename leaves nothing half-deleted in its place."""
        root, ledger = self._shepherd._root, self._shepherd._root.load()
        paths = [each.path for each in items]
        if gone := {path.name for path in paths if path.parent.name == "experiments"}:
            ledger.entries = {sig: each for sig, each in ledger.entries.items() if sig not in gone}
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

    def _what_is_mentioned(self, live_runs: Sequence[Path]) -> Iterator[str]:
        """A live job needs its clone, what it waits for, and what its command or files name."""
        root, live = self._shepherd._root, [s for s in self._shepherd.flock() if not s.is_done()]
        for sheep in live:
            experiment = sheep._experiment
            for path in (*experiment.files, *experiment.configs):
                with suppress(OSError):
                    if experiment.configs.get(path) or path.endswith((".yaml", ".json", ".toml")):
                        yield Path(experiment.cwd, path).read_text(errors="replace")
            yield from (
                *experiment.files.values(),
                *(sheep._submission.after if sheep._submission else ()),
            )
        for tag in {job.tag for sheep in live for job in sheep._jobs[-1:]}:
            try:
                yield (root.batch(tag) / "plan.json").read_text()
                yield (root.batch(tag) / "job.sbatch").read_text()
            except OSError as error:
                problem = f"cannot read {error.filename} ({error.strerror})"
                raise ResilError(f"{problem}, so cannot tell what its job needs") from None
        for folder in live_runs:
            yield from (event.command for event in load_events(folder, Start))
            yield from (event.checkpoint or "" for event in load_events(folder, Attempt))

    def _add_run(self, folder: Path, what: str) -> None:
        size, changed_at, names = _measure(folder)
        if changed_at >= self._changed_before:
            return
        locks = (path for path in names if path.name in (".lock", "lock", "job.lock"))
        if folder.name in self._needed or any(map(is_locked, locks)):
            self.kept.append(f"{short_path(folder)}, as a live job uses it")
            return
        self.items.append(Item("runs", folder, what, size))
        for directory in sorted({path.parents[1] for path in names if path.name == "resil.json"}):
            checkpoints = list_checkpoints(directory)
            good = [c for c in checkpoints if not (c.nonfinite or c.is_suspect or c.damage())]
            for old in checkpoints[: checkpoints.index(good[-1])] if good else ():
                newer = f"older than that of step {good[-1].step}"
                self.items.append(Item("checkpoints", old.path, newer, old.size))


def _folders(parent: Path) -> list[Path]:
    return sorted(each for each in parent.glob("[!.]*") if each.is_dir() and not each.is_symlink())


def _measure(folder: Path) -> tuple[int, float, list[Path]]:
    """Return the size, the time of the latest change, and the files. No link is followed."""
    files = [Path(at, name) for at, _, names in os.walk(folder) for name in names]
    size, changed_at = 0, 0.0
    for file in (folder, *files):
        with suppress(OSError):
            status = file.lstat()
            size, changed_at = size + status.st_size, max(changed_at, status.st_mtime)
    return size, changed_at, files


def _may_be_running(folder: Path) -> bool:
    """A launcher that left no `end` may be running, unless its process on this machine is gone."""
    launchers = [file for file in event_files(folder) if Path(file).name.startswith("launcher.")]
    for file in launchers:
        events = list(map(parse_event, Path(file).read_bytes().splitlines()))
        launch = next((each for each in events if isinstance(each, Launch)), None)
        has_died = launch and launch.pod == socket.gethostname() and not proc.is_alive(launch.pid)
        if not (has_died or any(isinstance(each, End) for each in events)):
            return True
    return not launchers
