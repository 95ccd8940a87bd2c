"""The list of the checkpoints that one Lightning run has written, wherever they went.

A path alone proves nothing: the save may have been cut off, or another experiment may have
written the same name since. So each checkpoint holds a random token, which the index knows.
"""

import json
import logging
import os
import shutil
import zipfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import fsspec

from resil.core import ResilError
from resil.core.claims import Claim
from resil.core.files import replacing, sync_tree

_log = logging.getLogger("resil.signals")

FORMAT_VERSION = 2
_IN_FLIGHT = 4  # The files of this many asynchronous saves may not exist yet.


@dataclass
class Entry:
    path: str
    token: str
    step: int
    size: int | None = None  # The size is known only for resil's own saves, once they are synced.


class RunIndex:
    """The file `index.json` of one fit. Only rank 0 reads and writes it."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self._file = home / "index.json"
        self._entries = self._read()
        self._claim: Claim | None = None

    def lock(self) -> None:
        """Keep out a second copy of the command, which would use and delete these checkpoints."""
        try:
            self.home.mkdir(parents=True, exist_ok=True)
            self._claim = Claim(self.home / "lock")
            is_ours = self._claim.take()
        except OSError as error:
            _log.warning("cannot lock %s (%s); saves may fail", self.home, error.strerror)
            return
        if not is_ours:
            raise ResilError(
                f"the run in {self.home.parent} is already running; give each experiment its own "
                "arguments or dirpath"
            )

    def close(self) -> None:
        if self._claim:
            self._claim.close()

    @property
    def last_step(self) -> int | None:
        return self._entries[-1].step if self._entries else None

    def newest_whole(self) -> Entry | None:
        seen = set()
        for entry in reversed(self._entries):
            if not _exists(entry.path):
                continue
            if _is_whole(entry):
                return entry
            if entry.path not in seen:
                _log.warning("passing over %s: it is cut off, or is another run's", entry.path)
            seen.add(entry.path)
        return None

    def add(self, path: str, token: str, step: int) -> None:
        """List a checkpoint. Call this before the save, so that no crash leaves one unlisted."""
        older, recent = self._entries[:-_IN_FLIGHT], self._entries[-_IN_FLIGHT:]
        latest = {entry.path: entry for entry in older}
        kept = [entry for entry in older if latest[entry.path] is entry and _exists(entry.path)]
        path = path if "://" in path else os.path.abspath(os.path.expanduser(path))
        self._entries = [*kept, *recent, Entry(path, token, step)]
        self._write()

    def confirm_own_save(self) -> None:
        """Make the last entry durable, and only then delete our earlier saves."""
        entry = self._entries[-1]
        path = Path(entry.path)
        sync_tree(path)
        entry.size = path.stat().st_size
        self._write()
        for earlier in (Path(each.path) for each in self._entries[:-1]):
            if earlier.parent == self.home and earlier.name.startswith("step-") and earlier != path:
                if earlier.is_dir():
                    shutil.rmtree(earlier)
                earlier.unlink(missing_ok=True)
        for debris in self.home.glob(".step-*.partial"):  # A crash cut these saves off.
            debris.unlink(missing_ok=True)

    def _read(self) -> list[Entry]:
        try:
            stored = json.loads(self._file.read_text())
            if stored["version"] > FORMAT_VERSION:
                raise ResilError(f"{self._file} was written by a newer resil; upgrade to resume")
            entries = [Entry(**entry) for entry in stored["checkpoints"]]
            for entry in entries:
                entry.path = entry.path if "://" in entry.path else str(self.home / entry.path)
            return entries
        except (FileNotFoundError, NotADirectoryError):
            return []
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ResilError(
                f"cannot read {self._file} ({error}); delete it to start afresh, or to resume "
                "from a ckpt_path of your choice"
            ) from None

    def _write(self) -> None:
        self.home.mkdir(parents=True, exist_ok=True)
        entries = [replace(e, path=e.path.removeprefix(f"{self.home}/")) for e in self._entries]
        stored = {"version": FORMAT_VERSION, "checkpoints": list(map(asdict, entries))}
        with replacing(self._file) as draft:
            draft.write_text(json.dumps(stored, indent=1))


def _open_system(path: str) -> Any:
    return fsspec.core.url_to_fs(path)[0] if "://" in path else fsspec.filesystem("file")


def _exists(path: str) -> bool:
    return bool(_open_system(path).exists(path))


def _is_whole(entry: Entry) -> bool:
    """Check a checkpoint without unpickling it. A zip file that is cut off does not open."""
    system = _open_system(entry.path)
    if entry.size is not None:  # This also works for a CheckpointIO with a format of its own.
        return bool(system.isdir(entry.path) or system.size(entry.path) == entry.size)
    # FSDP saves a folder of shards, and the token is then in its meta.pt.
    path = f"{entry.path}/meta.pt" if system.isdir(entry.path) else entry.path
    try:
        with system.open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            pickles = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return any(entry.token.encode() in archive.read(name) for name in pickles)
    except (OSError, zipfile.BadZipFile):
        return False
