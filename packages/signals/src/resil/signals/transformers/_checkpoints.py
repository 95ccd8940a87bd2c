"""Tell a whole checkpoint of Hugging Face's `Trainer` from one that was cut off."""

import json
import logging
import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from resil.core.stores import Location

_log = logging.getLogger("resil.signals")

# Each line is one thing that a resume needs, in the forms that the Trainer's strategies write.
_NEEDED = (
    ("trainer_state.json",),  # The Trainer writes this file last.
    ("*.safetensors", "*/adapter_model.*", "*model*.bin", "pytorch_model_fsdp*", "global_step*"),
    ("*optimizer*", "global_step*"),
    ("rng_state*.pth",),
)
_RUN_FILE = "resil-run.txt"
_LONGEST_HEADER = 100 << 20  # This is safetensors' own limit.

asked_about: set[Path] = set()  # The script wants to resume in these folders, even from a snapshot.


class Run(NamedTuple):
    """A `train` that resumes by itself. Its output folder may hold other runs' checkpoints too."""

    name: str
    snapshots: Location
    save_every_s: float
    outlives_output: bool  # A resume must do without the output folder.

    def sign(self, checkpoint: str) -> None:
        Path(checkpoint, _RUN_FILE).write_text(self.name)

    def last_checkpoint(self, output_dir: str) -> str | None:
        for folder in _newest_first(output_dir):
            with suppress(OSError):
                if (folder / _RUN_FILE).read_text() == self.name and not _flaw(folder):
                    return str(folder)
        return None


def last_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """Return the newest whole checkpoint or None, to pass to `train(resume_from_checkpoint=)`."""
    asked_about.add(Path(output_dir).resolve())
    for folder in _newest_first(output_dir):
        if not (flaw := _flaw(folder)):
            return str(folder)
        _log.warning("passing over %s: %s", folder, flaw)
    return None


def is_newest(checkpoint: str | None, output_dir: str) -> bool:
    """Whether a `train` that resumes from `checkpoint` means to go on from the newest state."""
    if checkpoint is None and Path(output_dir).resolve() not in asked_about:
        return False
    newest = next((each for each in _newest_first(output_dir) if not _flaw(each)), None)
    return (checkpoint and Path(checkpoint).resolve()) == (newest and newest.resolve())


def _newest_first(output_dir: str | os.PathLike[str]) -> list[Path]:
    found = Path(output_dir).glob("checkpoint-*")
    folders = {int(m[1]): f for f in found if (m := re.fullmatch(r"checkpoint-(\d+)", f.name))}
    return [folder for _, folder in sorted(folders.items(), reverse=True)]


def _flaw(folder: Path) -> str | None:
    if (folder / "checkpoint-is-incomplete.txt").exists():
        return "the Trainer marked it as incomplete"
    for forms in _NEEDED:
        if not any(any(folder.glob(form)) for form in forms):
            return f"it has no {forms[0]}"
    # Ranks write their generators with no barrier, so these can lag behind the state file.
    if ranks := len(list(folder.glob("rng_state_*.pth"))):
        for name in (f"rng_state_{rank}.pth" for rank in range(max(ranks, 2))):
            if not (folder / name).exists():
                return f"it has no {name}"
    # A save over an older folder of the same step leaves that one's state file in place.
    return next((f"{file.name} is cut off" for file in folder.iterdir() if _is_cut_off(file)), None)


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
