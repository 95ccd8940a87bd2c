"""Tell a whole checkpoint of Hugging Face's `Trainer` from one that was cut off."""

import json
import logging
import os
import re
import shutil
import zlib
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from resil.checkpoint.internal import Flaws, Source
from resil.core.ipc.remarks import log_once
from resil.core.records.checks import DamagedRecordError
from resil.core.storage.resumable import output_record, read_record, record_text
from resil.core.storage.stores import Location, write_whole
from resil.core.system.files import make_private_folder
from resil.core.text import short_path
from resil.integrations.transformers._damage import damage_in

_log = logging.getLogger("resil.signals")

# Each line is one thing that a resume needs, in the forms that the Trainer's strategies write.
_NEEDED = (
    ("trainer_state.json",),  # The Trainer writes this file last.
    ("*.safetensors", "*/adapter_model.*", "*model*.bin", "pytorch_model_fsdp*", "global_step*"),
    ("*optimizer*", "global_step*"),
    ("rng_state*.pth",),
)
_RUN_FILE, _FINISHED_FILE = "resil-run.txt", "resil-finished"
_CALL = re.compile(rb"train-\d+")  # This part of a name counts a script's calls of `train`.

asked_about: set[Path] = set()  # The script wants to resume in these folders, even from a snapshot.


class TrainRun(NamedTuple):
    """A `train` that resumes by itself. Its output folder may hold other runs' checkpoints too."""

    name: str
    snapshots: Location
    outlives_output: bool  # A resume must do without the output folder.

    def own_folder(self, output_dir: str | Path) -> Path:
        """Its checkpoints go here if another run has the output folder itself."""
        return Path(output_dir, f"_run-{zlib.crc32(self.name.encode()):08x}")

    def record_output_folder(self, output_dir: str) -> None:
        """Note where the Trainer's checkpoints are, if a resume depends on them."""
        if self.outlives_output or not isinstance(self.snapshots, Path):
            return
        # Relative paths stay right when the project is moved.
        folders = [
            os.path.relpath(folder.resolve(), self.snapshots.resolve())
            for folder in self._output_folders(output_dir)
        ]
        file = output_record(self.snapshots)
        try:
            make_private_folder(self.snapshots)
            write_whole(file, record_text({"name": self.name, "folders": folders}))
        except OSError as error:
            problem = f"cannot write {short_path(file)} ({error.strerror})"
            _log.warning("%s, so a resume needs the same output_dir", problem)

    def owns(self, checkpoint: str | Path) -> bool:
        return _signer(Path(checkpoint)) == self.name.encode()

    def must_keep_out_of(self, output_dir: Path) -> bool:
        """Only an earlier `train` of the same run, once it has finished, makes way."""
        for folder in _newest_first(output_dir):
            if (signer := _signer(folder)) and not self.owns(folder):
                is_same_run = _CALL.sub(b"", signer) == _CALL.sub(b"", self.name.encode())
                if not (is_same_run and (folder / _FINISHED_FILE).exists()):
                    return True
        return False

    def sign(self, checkpoint: Path) -> None:
        """Call this before the save, so that no crash leaves a checkpoint to another run."""
        checkpoint.mkdir(parents=True, exist_ok=True)
        (checkpoint / _FINISHED_FILE).unlink(missing_ok=True)
        if not self.owns(checkpoint):
            # The Trainer is about to write over an earlier run's files. A mix must not look whole.
            for file in (checkpoint / "trainer_state.json", *checkpoint.glob("rng_state*.pth")):
                file.unlink(missing_ok=True)
            (checkpoint / _RUN_FILE).write_text(self.name)

    def mark_as_finished(self, output_dir: Path) -> None:
        """The script's next `train` may then write over these, as it would without resil."""
        for folder in filter(self.owns, _newest_first(output_dir)):
            (folder / _FINISHED_FILE).touch()

    def last_checkpoint(self, output_dir: str) -> str | None:
        found = chain.from_iterable(map(_newest_first, self._output_folders(output_dir)))
        ours = sorted(filter(self.owns, found), key=_step_of, reverse=True)
        links = _newest_first(self._linked) if self._linked else []
        return _first_whole(ours or filter(self.owns, links))

    def keep_a_link_to(self, checkpoint: Path, best: str | None) -> None:
        """Some scripts empty their output folder at each start. Hard links take no room.

        It raises OSError if there can be none, as on another disk.
        """
        if not self._linked:
            return
        link, kept = self._linked / checkpoint.name, {checkpoint.name, Path(best or "").name}
        shutil.rmtree(link, ignore_errors=True)
        link.mkdir(parents=True)  # If it stays empty, it still tells of the checkpoint's loss.
        try:
            shutil.copytree(checkpoint, link, copy_function=os.link, dirs_exist_ok=True)
        except shutil.Error as error:
            raise OSError(error.args[0][0][2].partition(":")[0]) from error
        finally:
            for folder in _newest_first(self._linked):
                if folder.name not in kept:
                    shutil.rmtree(folder)

    def find_the_best(self, checkpoint: str | None) -> str | None:
        """Without it, the Trainer would end with other weights. All ranks may call this."""
        if not checkpoint or self.owns(best := Path(checkpoint)):
            return checkpoint
        if best.is_dir() and not _signer(best):  # The run has begun from a checkpoint with this.
            return checkpoint
        if not (self._linked and self.owns(link := self._linked / best.name)):
            Flaws("the best checkpoint").refuse(
                f"{short_path(best)} has gone. Put it back, and have the script leave it there"
            )
            return None
        if _signer(best) not in (None, self.name.encode()):  # A later `train` has used the name.
            return str(link)
        shutil.copytree(link, best, copy_function=_link_once, dirs_exist_ok=True)
        return checkpoint

    def unlinked_steps(self) -> list[int]:
        links = _newest_first(self._linked) if self._linked else []
        return [_step_of(link) for link in links if not self.owns(link)]

    @property
    def _linked(self) -> Path | None:
        is_of_use = isinstance(self.snapshots, Path) and not self.outlives_output
        return Path(f"{self.snapshots}-newest") if is_of_use else None

    def _output_folders(self, output_dir: str) -> list[Path]:
        """A script that names its folder after the clock has had another at each start."""
        folders = [self.own_folder(output_dir), Path(output_dir)]
        if self.outlives_output or not isinstance(self.snapshots, Path):
            return folders
        try:
            record = read_record(output_record(self.snapshots), "name", "folders")
        except DamagedRecordError as error:
            log_once(f"{error}, so only the checkpoints in {output_dir} are found")
            return folders
        known = set(map(Path.resolve, folders))
        names = record["folders"] if record else []
        earlier = ((self.snapshots / name).resolve() for name in names)
        return folders + [folder for folder in earlier if folder not in known and folder.is_dir()]


def last_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """Return the newest whole checkpoint or None, to pass to `train(resume_from_checkpoint=)`."""
    asked_about.add(Path(output_dir).resolve())
    return _first_whole(_newest_first(output_dir))


def damaged_checkpoints(output_dir: Path, run: TrainRun | None) -> list[Source]:
    """Return those that were once whole. A save that a crash has cut off has no state file."""
    found = []
    for folder in _newest_first(output_dir):
        is_ours = not run or run.owns(folder)
        if is_ours and (folder / "trainer_state.json").exists() and (flaw := damage_in(folder)):
            step, place = _step_of(folder), short_path(folder)
            found.append(Source("native", step, place, f"in {place}, {flaw}"))
    for step in run.unlinked_steps() if run and not found else ():
        place = short_path(output_dir / f"checkpoint-{step}")
        found.append(Source("native", step, place, f"{place} has gone"))
    return found


def best_beside(checkpoint: str) -> str | None:
    """Return the checkpoint that was the best when this one was saved."""
    state = json.loads(Path(checkpoint, "trainer_state.json").read_bytes())
    best: str | None = state.get("best_model_checkpoint")
    return best


def _link_once(file: str, link: str) -> None:
    with suppress(FileExistsError):  # Another rank has made it.
        os.link(file, link)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def _signer(checkpoint: Path) -> bytes | None:
    with suppress(OSError):
        return (checkpoint / _RUN_FILE).read_bytes()
    return None


def _first_whole(folders: Iterable[Path]) -> str | None:
    for folder in folders:
        if not (flaw := _flaw(folder)):
            return str(folder)
        _log.warning("passing over %s: %s", folder, flaw)
    return None


def is_newest(checkpoint: str | None, output_dir: str) -> bool:
    """Whether a `train` that resumes from `checkpoint` means to go on from the newest state."""
    if checkpoint is None and Path(output_dir).resolve() not in asked_about:
        return False
    newest = next((folder for folder in _newest_first(output_dir) if not _flaw(folder)), None)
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
    return damage_in(folder)
