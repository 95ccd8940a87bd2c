"""One stored checkpoint: its name, manifest and health. See docs/reference/formats.md."""

import errno
import json
import os
import re
import time
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from resil.checkpoint._errors import CheckpointError
from resil.core import UsageError
from resil.core.records import checks
from resil.core.storage.stores import Location, Named, Url, location, names_in, sizes_in
from resil.core.text import short_path

FORMAT_VERSION = 2
MANIFEST = "resil.json"
OUR_FILE = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?|resil\.json")

UPLOAD = ".upload-"  # In a store a name ends in this and a random token, so none is used twice.
_NAME = re.compile(r"step-([0-9]{6,18})(?:\.([0-9]{1,9}))?(?:\.upload-[0-9a-f]{8})?")
_DATA_FILE = re.compile(r"__(\d+)_\d+\.distcp")
_READ_BYTES = 1 << 22
_ODD_JSON = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


class Checksum(NamedTuple):
    size: int
    crc32: int

    @classmethod
    def of(cls, path: Location | bytes) -> "Checksum":
        if not isinstance(path, Path):
            data = path.read_bytes() if isinstance(path, Url) else path
            return cls(len(data), zlib.crc32(data))
        size = crc32 = 0
        with path.open("rb", buffering=0) as file:
            while block := file.read(_READ_BYTES):
                size, crc32 = size + len(block), zlib.crc32(block, crc32)
        return cls(size, crc32)


@dataclass(frozen=True)
class StoredCheckpoint:
    """One checkpoint, as `list_checkpoints` finds it.

    Attributes:
        path: The checkpoint's folder. In an object store it is no `Path`, and `str` gives its URL.
        step: The step that was saved.
        saved_at: When it was saved, in Unix seconds.
        world_size: How many ranks saved it.
        nonfinite: The first parameter or optimizer tensor in it that is not finite, if any.
        is_suspect: Whether it is a snapshot that was saved because an exception ended the job.
    """

    path: Location
    step: int
    saved_at: float = 0.0
    world_size: int = 0
    _files: Mapping[str, Checksum] = field(default_factory=dict, repr=False)
    _unreadable: str | None = field(default=None, repr=False)
    nonfinite: str | None = None
    is_suspect: bool = False
    _lacks_manifest: bool = field(default=False, repr=False)

    @property
    def size(self) -> int:
        """The total size of the checkpoint's files, in bytes."""
        return sum(checksum.size for checksum in self._files.values())

    def damage(self, *, verify: bool = False) -> str | None:
        """Return what is wrong with the checkpoint, or None. `verify` also checks every byte."""
        return damage_in_share(self, 0, 1, verify=verify)


def list_checkpoints(directory: Named) -> list[StoredCheckpoint]:
    """Return the checkpoints in a folder or at a URL, by step, and then in the order of saving."""
    folder = location(directory)
    try:
        names = names_in(folder) if isinstance(folder, Url) else os.listdir(folder)
    except OSError as error:
        raise UsageError(
            f"cannot list {directory} ({error.strerror}); name a Checkpointer's directory"
        ) from None
    return open_checkpoints(folder, names)


def open_checkpoints(folder: Location, names: Iterable[str]) -> list[StoredCheckpoint]:
    """An upload is a checkpoint only once it has its manifest."""
    ordered = sorted(filter(_NAME.fullmatch, names), key=lambda n: (_step_and_repeat(n), n))
    found = (open_checkpoint(folder / name) for name in ordered)
    return [
        checkpoint
        for checkpoint in found
        if not (checkpoint._lacks_manifest and is_upload(checkpoint.path.name))  # noqa: SLF001 - hidden from users
    ]


def are_all_ours(names: list[str]) -> bool:
    return all(map(OUR_FILE.fullmatch, names))


def is_upload(name: str) -> bool:
    return UPLOAD in name and bool(_NAME.fullmatch(name))


def open_checkpoint(path: Location) -> StoredCheckpoint:
    step, manifest = _step_and_repeat(path.name)[0], path / MANIFEST
    try:
        data = manifest.read_bytes()
        checks.verify(data, must_have_check=False)
        stored = json.loads(data)
        if stored["version"] > FORMAT_VERSION:  # Skipping this checkpoint would lose its work.
            raise CheckpointError(f"{short_path(path)} was written by a newer resil; upgrade")
        files = {name: Checksum(**checksum) for name, checksum in stored["files"].items()}
        world_size = int(stored["world_size"])
        firsts = {f"__{rank}_0.distcp" for rank in range(min(world_size, len(files)))}
        is_plain = all(_DATA_FILE.fullmatch(name) for name in files.keys() - {".metadata"})
        if not (is_plain and {".metadata", *firsts} <= set(files) and world_size == _ranks(files)):
            raise ValueError("its list of files is wrong")
        if stored["step"] != step:
            raise ValueError(f"it is for step {stored['step']}")
        saved_at, bad = float(stored["time"]), stored.get("nonfinite")
        numbers = [number for checksum in files.values() for number in checksum]
        if not (world_size and 0 <= saved_at < 1e11 and all(map(_is_count, numbers))):
            raise ValueError("it has a number that none can have")
        is_suspect = bool(stored.get("suspect"))
        bad = str(bad) if bad else None
        return StoredCheckpoint(path, step, saved_at, world_size, files, None, bad, is_suspect)
    except (OSError, *_ODD_JSON) as error:
        problem = f"cannot read {short_path(manifest)} ({getattr(error, 'strerror', error)})"
        is_missing = isinstance(error, FileNotFoundError)
        return StoredCheckpoint(path, step, _unreadable=problem, _lacks_manifest=is_missing)


def damage_in_share(stored: StoredCheckpoint, rank: int, ranks: int, *, verify: bool) -> str | None:
    """Check one rank's share of the files, so that the ranks can divide the reading."""
    names, path = sorted(stored._files)[rank::ranks], stored.path  # noqa: SLF001 - hidden from users
    try:
        sizes = sizes_in(stored.path, names)
        for name in names:
            path, expected = stored.path / name, stored._files[name]  # noqa: SLF001 - hidden from users
            if name not in sizes:
                return f"cannot read {short_path(path)} ({os.strerror(errno.ENOENT)})"
            if sizes[name] != expected.size:
                return f"{short_path(path)} has {sizes[name]} bytes, not {expected.size}"
            if verify and Checksum.of(path) != expected:
                return f"{short_path(path)} fails its checksum"
    except OSError as error:
        return f"cannot read {short_path(error.filename or path)} ({error.strerror})"
    return stored._unreadable  # noqa: SLF001 - hidden from users


def manifest_text(
    step: int, files: Mapping[str, Checksum], nonfinite: str | None, is_suspect: bool
) -> str:
    manifest = {
        "version": FORMAT_VERSION,
        "step": step,
        "time": time.time(),
        "world_size": _ranks(files),
        "nonfinite": nonfinite,
        "suspect": is_suspect,
        "files": {name: checksum._asdict() for name, checksum in files.items()},
    }
    return checks.with_check(json.dumps(manifest, indent=1).encode()).decode()


def next_name(names: Iterable[str], step: int) -> str:
    """A second save of a step gets a new name, as no rename can replace a folder in one move."""
    taken = map(_step_and_repeat, filter(_NAME.fullmatch, names))
    repeat = max((repeat + 1 for other, repeat in taken if other == step), default=0)
    return f"step-{step:06d}" + (f".{repeat}" if repeat else "")


def _ranks(files: Iterable[str]) -> int:
    return len({match[1] for match in map(_DATA_FILE.fullmatch, files) if match})


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _step_and_repeat(name: str) -> tuple[int, int]:
    step, _, repeat = name.removeprefix("step-").partition(UPLOAD)[0].partition(".")
    return int(step), int(repeat or 0)
