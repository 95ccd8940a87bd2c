"""A copy of the current folder, in which a trial's script can write what it likes.

What is too large to copy is a link, through which the script can read the original.
"""

import os
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

NAME = "project"

_MOST_ENTRIES, _MOST_ENTRIES_IN_A_FOLDER = 10_000, 1_000
_MOST_BYTES, _LARGEST_FILE = 256 << 20, 32 << 20


@contextmanager
def project_copy(drill_folder: Path) -> Iterator[Path]:
    """Yield the folder to run in. It has the same path in each trial, as a script may use that."""
    project, root = Path.cwd(), drill_folder / NAME
    copy = root / project.relative_to("/")
    copy.mkdir(parents=True)
    try:
        for ancestor in project.parents:  # A path such as ../data must still lead somewhere.
            _link_the_rest(ancestor, root / ancestor.relative_to("/"))
        _copy_what_fits(project, copy)
        yield copy
    finally:
        shutil.rmtree(root)


def unlink_if_linked(file: str | os.PathLike[str], drill_folder: Path) -> None:
    """Call this before a file is written anew, so that a large one can be replaced in the copy."""
    path = Path(file)
    if path.is_symlink() and path.parent.resolve().is_relative_to(drill_folder / NAME):
        is_an_original = not path.resolve().is_relative_to(drill_folder)
        if is_an_original:
            path.unlink(missing_ok=True)


def _link_the_rest(original: Path, copy: Path) -> None:
    if not os.access(original, os.R_OK):
        return
    for name in os.listdir(original):
        if not (copy / name).exists():
            (copy / name).symlink_to(original / name)


def _copy_what_fits(project: Path, copy: Path) -> None:
    """The folders nearest the top come first, as code and outputs are there and data is deeper."""
    entries_left, bytes_left = _MOST_ENTRIES, _MOST_BYTES
    waiting = deque(path for path in project.iterdir() if path.name != ".resil")
    while waiting:
        original = waiting.popleft()
        target = copy / original.relative_to(project)
        is_readable = os.access(original, os.R_OK)
        is_file = is_readable and original.is_file()
        is_folder = is_readable and original.is_dir()
        if is_file and (size := original.stat().st_size) <= min(_LARGEST_FILE, bytes_left):
            bytes_left -= size
            shutil.copy2(original, target)
        elif is_folder and (entries := _entries_to_copy(original, entries_left)) is not None:
            entries_left -= len(entries)
            target.mkdir()
            waiting.extend(entries)
        else:
            target.symlink_to(original)


def _entries_to_copy(folder: Path, entries_left: int) -> list[Path] | None:
    """Return None for a folder of tools or of data, which is better linked."""
    if folder.name in (".git", ".resil") or os.path.exists(folder / "pyvenv.cfg"):
        return None
    limit = min(entries_left, _MOST_ENTRIES_IN_A_FOLDER)
    with os.scandir(folder) as listing:
        entries = [Path(entry) for entry in islice(listing, limit + 1)]
    return entries if len(entries) <= limit else None
