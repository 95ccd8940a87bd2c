"""The checkpoints that Lightning and transformers write themselves, read from their files alone.

The adapters in `resil.integrations` read the same files, but importing them takes torch and the
framework, which is slow and may not be installed where the listing runs.
"""

import json
import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from resil.core.records import checks
from resil.core.records.checks import DamagedRecordError
from resil.core.storage import resumable
from resil.core.storage.stores import size_of
from resil.core.text import short_path

_LIGHTNINGS_NAME = re.compile(r"step-(\d+)-[0-9a-f]{6}\.ckpt")
_TRANSFORMERS_NAME = re.compile(r"checkpoint-(\d+)")
_ARCHIVES = (".ckpt", ".pt", ".pth", ".bin")
_ZIP_MAGIC = b"PK\x03\x04"
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class TrainerCheckpoint:
    """A file or a folder. It has as much of a `StoredCheckpoint` as a listing needs."""

    path: Path
    step: int
    saved_at: float = 0.0
    size: int = 0
    flaw: str | None = None  # This was plain without reading it.
    checksums: Mapping[str, str] = field(default_factory=dict)  # These are XXH3, by file name.

    # The Trainers do not record these.
    world_size = 0
    nonfinite = None
    is_suspect = False

    def damage(self, *, verify: bool = False) -> str | None:
        if self.flaw:
            return self.flaw
        try:
            for name, expected in self.checksums.items():
                if not (file := self.path / name).exists():
                    return f"{name} has gone"
                if verify and _checksum(file) != expected:
                    return f"{name} fails its checksum"
            for file in sorted(self.path.iterdir()) if self.path.is_dir() else [self.path]:
                if problem := _damage_in_file(file, verify):
                    return f"{file.name} {problem}"
        except OSError as error:
            return f"it cannot be read ({error.strerror})"
        return None


def lightning_checkpoints(fit_folder: Path) -> list[TrainerCheckpoint]:
    """Return those in the run's own folder. The script's own may since be another run's."""
    sizes = _sizes_in_index(fit_folder / "index.json")
    found = []
    for path in sorted(fit_folder.glob("step-*")):
        if name := _LIGHTNINGS_NAME.fullmatch(path.name):
            with suppress(FileNotFoundError):  # A live run has just replaced it.
                stat, expected = path.stat(), sizes.get(path.name)
                size = size_of(path) if path.is_dir() else stat.st_size  # FSDP saves a folder.
                is_cut_off = path.is_file() and expected not in (None, size)
                flaw = f"it has {size:,} bytes, not {expected:,}" if is_cut_off else None
                found.append(TrainerCheckpoint(path, int(name[1]), stat.st_mtime, size, flaw))
    # Each save deletes the one before, so only the newest in the index has to be there.
    newest = next(reversed(sizes), "")
    if (name := _LIGHTNINGS_NAME.fullmatch(newest)) and not found:
        found.append(TrainerCheckpoint(fit_folder / newest, int(name[1]), flaw="it has gone"))
    return found


def transformers_checkpoints(train_folder: Path) -> list[TrainerCheckpoint]:
    """Return those in the Trainer's output folder that this run has written."""
    record = resumable.read_record(resumable.output_record(train_folder), "name", "folders")
    if not record:
        return []
    found = []
    for folder in record["folders"]:
        for path in (train_folder / folder).resolve().glob("checkpoint-*"):
            # A save that is under way, or was cut off by a crash, has no state file.
            with suppress(FileNotFoundError, NotADirectoryError):
                name = _TRANSFORMERS_NAME.fullmatch(path.name)
                if name and (path / "resil-run.txt").read_bytes() == record["name"].encode():
                    found.append(_open_transformers_checkpoint(path, int(name[1])))
    return found


def _open_transformers_checkpoint(path: Path, step: int) -> TrainerCheckpoint:
    saved_at, size = (path / "trainer_state.json").stat().st_mtime, size_of(path)
    if not (manifest := path / "resil-manifest.json").exists():
        return TrainerCheckpoint(path, step, saved_at, size)
    try:
        data = manifest.read_bytes()
        checks.verify(data, must_have_check=True)
    except DamagedRecordError:
        return TrainerCheckpoint(path, step, saved_at, size, f"{manifest.name} is damaged")
    return TrainerCheckpoint(path, step, saved_at, size, None, json.loads(data)["checksums"])


def _sizes_in_index(index: Path) -> dict[str, int]:
    """Return the sizes of the checkpoints that were once whole, by name, the newest last."""
    try:
        data = index.read_bytes()
        checks.verify(data, must_have_check=False)
        entries = json.loads(data)["checkpoints"]
        whole = (entry for entry in entries if entry.get("size"))
        return {os.path.basename(entry["path"]): entry["size"] for entry in whole}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedRecordError(f"{short_path(index)} is damaged ({error})") from None


def _damage_in_file(file: Path, verify: bool) -> str | None:
    if file.suffix == ".safetensors":
        return None if _has_all_tensors(file) else "is cut off"
    if file.suffix not in _ARCHIVES or file.is_dir():
        return None
    with file.open("rb") as stream:
        if not _ZIP_MAGIC.startswith(stream.read(len(_ZIP_MAGIC))):
            return None  # Lightning's CheckpointIO may have a format of its own.
    if not zipfile.is_zipfile(file):  # A zip file's index is at its end.
        return "is cut off"
    return "fails its checksum" if verify and not _is_intact(file) else None


def _has_all_tensors(file: Path) -> bool:
    size = file.stat().st_size
    with file.open("rb") as stream:
        header_size = int.from_bytes(stream.read(8), "little")
        if header_size > size:
            return False
        try:
            header = json.loads(stream.read(header_size))
            header.pop("__metadata__", None)
            end = max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
        except (ValueError, KeyError):
            return False
    return bool(size >= 8 + header_size + end)


def _is_intact(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            # A script can tell torch to store no checks, which leaves them all 0.
            has_checks = any(member.CRC for member in archive.infolist())
            return not has_checks or archive.testzip() is None
    # A flipped bit in the index can ask for another compression, version or a password.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError):
        return False


def _checksum(file: Path) -> str:
    import xxhash

    digest = xxhash.xxh3_64()
    with file.open("rb", buffering=0) as stream:
        while block := stream.read(_READ_BYTES):
            digest.update(block)
    return digest.hexdigest()
