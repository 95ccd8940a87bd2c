"""The list of the checkpoints that one Lightning run has written, wherever they went.

A path alone proves nothing: the save may have been cut off, or another experiment may have
written the same name since. So each checkpoint holds a random token, which the index knows.
"""

import json
import logging
import os
import re
import shutil
import zipfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import fsspec

from resil.core import ResilError
from resil.core.records.checks import verify, with_check
from resil.core.storage.claims import Claim
from resil.core.system.files import make_private_folder, replacing, sync_tree
from resil.core.text import short_path
from resil.integrations._archives import ZIP_MAGIC, is_intact

_log = logging.getLogger("resil.signals")

FORMAT_VERSION = 3
_FIRST_VERSION_WITH_CHECK = 3
_OWN_NAME = re.compile(r"step-(\d+)-[0-9a-f]{6}\.ckpt")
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
        self.lost: list[tuple[Entry, str]] = []  # These were once whole, and each has its flaw.

    def lock(self) -> None:
        """Keep out a second copy of the command, which would use and delete these checkpoints."""
        try:
            make_private_folder(self.home)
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
    def last_own_step(self) -> int | None:
        """The step of the newest checkpoint that is in this folder, where no other run writes."""
        own = [entry for entry in self._entries if self._is_own(entry) and entry.size]
        return own[-1].step if own and _exists(own[-1].path) else None

    def own_path(self, step: int) -> Path:
        return self.home / f"step-{step}-{os.urandom(3).hex()}.ckpt"

    def newest_whole(self) -> Entry | None:
        seen = set()
        for entry in reversed(self._entries):
            if not _exists(entry.path):
                if entry.size:
                    self.lost.append((entry, f"{short_path(entry.path)} has gone"))
                continue
            if _is_whole(entry):
                return entry
            if entry.path not in seen:
                problem = "it is cut off or damaged, or is another run's"
                _log.warning("passing over %s: %s", entry.path, problem)
            if entry.size:
                self.lost.append((entry, f"{short_path(entry.path)} is damaged"))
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

    def link_last(self, path: str) -> None:
        """Give a checkpoint that was just saved elsewhere a second name in this folder.

        That costs no copy, and it outlives the first name, which another run may write over.
        """
        entry = self._entries[-1] if self._entries else None
        if not entry or entry.path != os.path.abspath(path) or self._is_own(entry):
            return
        link = self.own_path(entry.step)
        try:
            os.link(entry.path, link)
        except OSError:  # It is on another file system, or not written yet. Our own saves remain.
            return
        self._entries.append(Entry(str(link), entry.token, entry.step))
        self.confirm(link)

    def confirm(self, path: Path) -> bool:
        """Make a save of our own durable and read it back. Only then delete the earlier ones."""
        entry = self._entries[-1] if self._entries else None
        if not (entry and entry.path == str(path) and path.exists()):
            return False
        sync_tree(path)
        if _is_an_archive(path) and not _has_token_and_is_intact(entry):
            path.unlink()
            return False
        entry.size = path.stat().st_size
        self._write()
        for earlier in filter(self._is_own, self._entries[:-1]):
            if os.path.isdir(earlier.path):
                shutil.rmtree(earlier.path)
            Path(earlier.path).unlink(missing_ok=True)
        for debris in self.home.glob(".step-*.partial"):  # A crash cut these saves off.
            debris.unlink(missing_ok=True)
        return True

    def _is_own(self, entry: Entry) -> bool:
        path = Path(entry.path)
        return path.parent == self.home and bool(_OWN_NAME.fullmatch(path.name))

    def _read(self) -> list[Entry]:
        try:
            record = self._file.read_bytes()
            stored = json.loads(record)
            verify(record, must_have_check=stored["version"] >= _FIRST_VERSION_WITH_CHECK)
            if stored["version"] > FORMAT_VERSION:
                raise ResilError(f"{self._file} was written by a newer resil; upgrade to resume")
            entries = [Entry(**entry) for entry in stored["checkpoints"]]
            for entry in entries:
                entry.path = entry.path if "://" in entry.path else str(self.home / entry.path)
            return entries
        except (FileNotFoundError, NotADirectoryError):
            return self._own_files()
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ResilError(
                f"cannot read {short_path(self._file)} ({error}); delete that one file to resume "
                "from the newest checkpoint beside it"
            ) from None

    def _own_files(self) -> list[Entry]:
        """Only this run writes such names here, so they need no token."""
        entries = [
            Entry(str(path), "", int(name[1]), path.stat().st_size)
            for path in self.home.glob("step-*")
            if (name := _OWN_NAME.fullmatch(path.name))
        ]
        return sorted(entries, key=lambda entry: entry.step)

    def _write(self) -> None:
        make_private_folder(self.home)
        entries = [replace(e, path=e.path.removeprefix(f"{self.home}/")) for e in self._entries]
        stored = {"version": FORMAT_VERSION, "checkpoints": list(map(asdict, entries))}
        with replacing(self._file) as draft:
            draft.write_bytes(with_check(json.dumps(stored, indent=1).encode()))


def _open_system(path: str) -> Any:
    return fsspec.core.url_to_fs(path)[0] if "://" in path else fsspec.filesystem("file")


def _exists(path: str) -> bool:
    return bool(_open_system(path).exists(path))


def _is_an_archive(path: Path) -> bool:
    """A CheckpointIO may have a format of its own, and FSDP saves a folder of shards."""
    if path.is_dir():
        return False
    with path.open("rb") as file:
        return file.read(len(ZIP_MAGIC)) == ZIP_MAGIC


def _is_whole(entry: Entry) -> bool:
    if entry.size is None or _is_an_archive(path := Path(entry.path)):
        return _has_token_and_is_intact(entry)
    return path.is_dir() or path.stat().st_size == entry.size


def _has_token_and_is_intact(entry: Entry) -> bool:
    """Check a checkpoint without unpickling it."""
    system = _open_system(entry.path)
    # In FSDP's folder, the token is in meta.pt.
    path = f"{entry.path}/meta.pt" if system.isdir(entry.path) else entry.path
    try:
        with system.open(path, "rb") as file:
            if not is_intact(file):
                return False
            with zipfile.ZipFile(file) as archive:
                pickles = (name for name in archive.namelist() if name.endswith("/data.pkl"))
                return all(entry.token.encode() in archive.read(name) for name in pickles)
    except (OSError, zipfile.BadZipFile):
        return False
