"""Write and read the records of a root, each with its version and its check."""

from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from resil.core import ResilError
from resil.core.records.checks import DamagedRecordError, verify, with_check
from resil.core.system.files import is_shared, replacing
from resil.slurm._state import upgrade

FORMAT_VERSION = 2

Stored = TypeVar("Stored", bound=Struct)


class _Heading(Struct):
    version: int


def read_stored(path: Path, kind: type[Stored]) -> Stored:
    """Raises OSError or DamagedRecordError, to which the caller adds the way on."""
    data = path.read_bytes()
    try:
        version = msgspec.json.decode(data, type=_Heading).version
        verify(data, must_have_check=upgrade.has_check(version))
        if version > FORMAT_VERSION:
            raise ResilError(f"{path} was written by a newer resil; upgrade")
        return msgspec.json.decode(data, type=kind)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise DamagedRecordError(str(error)) from None


def write_stored(path: Path, record: Struct) -> None:
    """One that was read in an older version is written in today's."""
    current = msgspec.structs.replace(record, version=FORMAT_VERSION)
    write_privately(path, with_check(msgspec.json.encode(current)))


def write_privately(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        touch_privately(draft)
        draft.write_bytes(data)


def touch_privately(path: Path) -> None:
    """Keep a new file from all but the root's users, as a script's arguments may hold secrets."""
    if not path.exists():
        path.touch(0o660 if is_shared(path.parent) else 0o600)


def reason_of(error: OSError | DamagedRecordError) -> str:
    return str(error.strerror) if isinstance(error, OSError) else f"it is damaged: {error}"
