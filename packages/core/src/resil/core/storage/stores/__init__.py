"""Files that may be on a disk or in an object store. See docs/design/object-stores.md.

A `Location` is a `Path` or a `Url`. Both have `/`, `name`, `parent` and `read_bytes`, and the
functions here do the rest in the way that each needs.
"""

import os
import re
import shutil
import time
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from resil.core._errors import UsageError
from resil.core.records.checks import DamagedRecordError
from resil.core.storage.stores.url import Url
from resil.core.system.environment import (
    LAUNCH_VARIABLE,
    RUN_DIR_VARIABLE,
    SAVE_DIR_VARIABLE,
    redirected,
)
from resil.core.system.files import replacing
from resil.core.system.mounts import is_in_a_bucket
from resil.core.text import format_duration, is_url, short_path

__all__ = ["Location", "Url"]

Location = Path | Url
Named = str | os.PathLike[str] | Url

_FILLING_S, _POLL_S = 10.0, 0.05


def location(named: Named) -> Location:
    """Take a folder's name or a URL as a user gives it."""
    if isinstance(named, Url):
        return named
    text = os.fspath(named)
    if is_url(text):
        return Url.parse(text)
    if re.match(r"(s3a?|gc?s|az|abfss?|adl):/", text):
        whole = text.replace(":/", "://", 1)
        raise UsageError(f"{text} has lost a slash, as a URL does in a Path; give the text {whole}")
    return Path(text.removeprefix("file://"))


def for_saving(folder: Location) -> Location:
    """Make it absolute. A drill gets a folder of its own, which is never in a store."""
    if isinstance(folder, Path):
        return redirected(folder.expanduser().resolve())
    return redirected(Path("/", str(folder))) if SAVE_DIR_VARIABLE in os.environ else folder


def local_companion(folder: Url) -> Path | None:
    """A folder on this node for what a launch keeps beside a store's. It may not exist yet."""
    run_dir = os.environ.get(RUN_DIR_VARIABLE)
    launch = os.environ.get(LAUNCH_VARIABLE)
    name = f"{launch}-{zlib.crc32(str(folder).encode()):08x}"
    return Path(run_dir, "stores", name) if run_dir and launch else None


def names_in(folder: Location) -> list[str]:
    """A folder that does not exist has none. Any other failure raises."""
    if isinstance(folder, Url):
        return list(folder.listing())
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(folder)
    return []


def sizes_in(folder: Location, names: Collection[str]) -> dict[str, int]:
    """The sizes of those of the files that exist."""
    if isinstance(folder, Url):
        return folder.listing()
    sizes = {}
    for name in names:
        with suppress(FileNotFoundError):
            sizes[name] = (folder / name).stat().st_size
    return sizes


def size_of(folder: Location) -> int:
    """The bytes in a folder and all below it."""
    if isinstance(folder, Url):
        return folder.total_size()
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


def write_whole(file: Location, data: bytes) -> None:
    """`read_whole` then gives the old file or the whole new one."""
    if isinstance(file, Url):
        file.start_write(data).result()
    elif is_in_a_bucket(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    else:
        with replacing(file) as draft:
            draft.write_bytes(data)


def read_whole(file: Location) -> bytes:
    """A mounted bucket may show a file as empty until its writer has closed it."""
    deadline = time.monotonic() + _FILLING_S
    while not (data := file.read_bytes()) and isinstance(file, Path) and is_in_a_bucket(file):
        if time.monotonic() > deadline:
            raise DamagedRecordError(
                f"waited {format_duration(_FILLING_S)} for {short_path(file)} to be written, "
                "and it is still empty"
            )
        time.sleep(_POLL_S)
    return data


def write_unless_there(file: Location, data: bytes) -> None:
    """Of several that call this at once, the first has its way."""
    with suppress(FileExistsError):
        if isinstance(file, Url):
            file.start_write(data, mode="create").result()
        elif is_in_a_bucket(file):
            with file.open("xb") as stream:
                stream.write(data)
        else:
            (draft := file.parent / f".{file.name}-{os.urandom(4).hex()}").write_bytes(data)
            os.link(draft, file)


def remove(place: Location) -> None:
    """Delete a file, or a folder with all that is in it. It need not exist."""
    if isinstance(place, Url):
        place.remove()
    elif place.is_dir():
        shutil.rmtree(place)
    else:
        place.unlink(missing_ok=True)
