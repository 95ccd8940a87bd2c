"""Find damage in the files of a Trainer's checkpoint.

The files of `torch.save` have checks of their own. The others get theirs in a file of resil's,
which also has the settings that the optimizer was made with.
"""

import functools
import json
import zipfile
from pathlib import Path
from typing import Any

import xxhash

from resil.core import ResilError
from resil.core.records.checks import DamagedRecordError, verify, with_check
from resil.core.system.files import replacing
from resil.integrations._archives import is_intact

MANIFEST = "resil-manifest.json"
FORMAT_VERSION = 1
_ARCHIVES = (".pt", ".pth", ".bin")
_UNCHECKED = (".safetensors", ".distcp")
_LONGEST_HEADER = 100 << 20  # This is safetensors' own limit.
_READ_BYTES = 1 << 20


def write_manifest(checkpoint: Path, settings: dict[str, float]) -> None:
    files = (file for file in checkpoint.rglob("*") if file.suffix in _UNCHECKED)
    checksums = {str(file.relative_to(checkpoint)): _checksum(file) for file in files}
    fields = {"version": FORMAT_VERSION, "checksums": checksums, "settings": settings}
    with replacing(checkpoint / MANIFEST) as draft:
        draft.write_bytes(with_check(json.dumps(fields, indent=1).encode()))


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    """It is empty for a checkpoint that has none. Raises DamagedRecordError."""
    if not (file := checkpoint / MANIFEST).exists():
        return {}
    data = file.read_bytes()
    verify(data, must_have_check=True)
    manifest: dict[str, Any] = json.loads(data)
    if manifest["version"] > FORMAT_VERSION:
        raise ResilError(f"{file} was written by a newer resil; upgrade to resume")
    return manifest


def damage_in(checkpoint: Path) -> str | None:
    """Read it all, unless it is as it was when this was last asked."""
    states = ((file, file.stat()) for file in sorted(checkpoint.rglob("*")) if file.is_file())
    return _damage_in(checkpoint, tuple((file, s.st_size, s.st_ctime_ns) for file, s in states))


@functools.lru_cache(maxsize=16)
def _damage_in(checkpoint: Path, file_states: object) -> str | None:
    if file := cut_off_file(checkpoint):
        return f"{file.name} is cut off"
    try:
        checksums = read_manifest(checkpoint).get("checksums", {})
    except DamagedRecordError:
        return f"{MANIFEST} is damaged"
    for name, expected in checksums.items():
        if not (checkpoint / name).exists():
            return f"{name} has gone"
        if _checksum(checkpoint / name) != expected:
            return f"{name} fails its checksum"
    for file in checkpoint.iterdir():
        # The Trainer never reads its arguments back, and a place that is damaged says so itself.
        is_read = not file.name.startswith(("training_args", "resil_place_"))
        if file.suffix in _ARCHIVES and is_read:
            with file.open("rb") as stream:
                if not is_intact(stream):
                    return f"{file.name} fails its checksum"
    return None


def cut_off_file(checkpoint: Path) -> Path | None:
    return next(filter(_is_cut_off, checkpoint.iterdir()), None)


def _checksum(file: Path) -> str:
    digest = xxhash.xxh3_64()
    with file.open("rb", buffering=0) as stream:
        while block := stream.read(_READ_BYTES):
            digest.update(block)
    return digest.hexdigest()


def _is_cut_off(file: Path) -> bool:
    try:
        if file.suffix == ".json":
            json.loads(file.read_bytes())
        elif file.suffix in (".pt", ".pth", ".bin"):
            return not zipfile.is_zipfile(file)  # A zip file's index is at its end.
        elif file.suffix == ".safetensors":
            return file.stat().st_size < _safetensors_size(file)
    except (OSError, ValueError):
        return True
    return False


def _safetensors_size(file: Path) -> int:
    with file.open("rb") as stream:
        header_size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(header_size, _LONGEST_HEADER)))
    ends = (entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
    return 8 + header_size + int(max(ends, default=0))
