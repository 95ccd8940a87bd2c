"""Have the kernel refuse a trial's writes to the user's files, whichever code makes them.

Landlock needs no privilege and works in containers, unlike a mount namespace with an overlay.
See https://docs.kernel.org/userspace-api/landlock.html.
"""

import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path

# These system calls have the same numbers on every architecture, and libc has no names for them.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION = _RULE_PATH_BENEATH = 1
_SET_NO_NEW_PRIVILEGES = 38
_VERSION_WITH_TRUNCATE = 3  # It came with Linux 6.2.
# These are all rights up to that version, except to execute a file, read one or list a folder.
_WRITE_RIGHTS = 0b111_1111_1111_0010

_DEVICES = ("/dev", "/proc")  # They hold the GPUs, shared memory and the process's own settings.
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME"),
    *("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
)

_libc = ctypes.CDLL(None, use_errno=True)


def can_confine() -> bool:
    version: int = _libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_FOR_VERSION)
    return version >= _VERSION_WITH_TRUNCATE


def system_folders() -> list[Path]:
    """The devices, and the caches in which libraries take locks even to read a download."""
    named = [os.environ[name] for name in _CACHE_VARIABLES if os.environ.get(name)]
    usual = [*_DEVICES, "~/.cache", "~/.triton"]
    folders = [Path(os.path.expanduser(folder)).resolve() for folder in (*usual, *named)]
    project = Path.cwd()
    return [
        folder
        for folder in folders
        if os.path.isdir(folder) and (str(folder) in _DEVICES or not project.is_relative_to(folder))
    ]


def allow_writes_only_in(folders: Iterable[Path]) -> None:
    """This holds for the calling process and all that it starts, and cannot be undone."""
    handled = struct.pack("=Q", _WRITE_RIGHTS)
    ruleset = _checked(_libc.syscall(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0))
    for folder in folders:
        fd = os.open(folder, os.O_PATH)
        rule = struct.pack("=Qi", _WRITE_RIGHTS, fd)
        _checked(_libc.syscall(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0))
        os.close(fd)
    _checked(_libc.prctl(_SET_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _checked(_libc.syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
