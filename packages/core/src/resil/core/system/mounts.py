"""What a folder's file system lacks, where a plain try would seem to succeed."""

import os
import re
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

# These show a bucket as folders. At best they rename a folder by copying one file after another.
_BUCKETS = re.compile(r"gcsfuse|blobfuse|mountpoint-s3|s3fs|rclone|goofys|geesefs")
_LOCAL_LOCKS = re.compile(r"^fuse[. ]|[ ,](nolock|local_lock=(all|posix)|localflock)(,|$)")
_is_bucket: dict[int, bool] = {}


def has_local_locks(path: Path) -> bool:
    """Whether a lock there may succeed, and yet keep out no other node."""
    return bool(_LOCAL_LOCKS.search(_mount_of(device_of(path))))


def is_in_a_bucket(path: Path) -> bool:
    """There a file is uploaded once it is closed, and renames and links cannot be relied on."""
    mount = _mount_of(device := device_of(path))
    if device not in _is_bucket and re.match(r"fuse[. ]", mount):
        with suppress(OSError):  # It cannot be written here, but may be in another folder.
            folder = nearest_folder(path)
            _is_bucket[device] = bool(_BUCKETS.search(mount)) or not can_rename_folders(folder)
    return _is_bucket.get(device, False)


def can_rename_folders(parent: Path) -> bool:
    """Raises OSError if nothing can be written there."""
    with tempfile.TemporaryDirectory(prefix=".resil-probe-", dir=parent) as scratch:
        (folder := Path(scratch, "before")).mkdir()
        (folder / "file").write_bytes(b"\n")  # Some rename only an empty folder.
        try:
            folder.rename(Path(scratch, "after"))
        except OSError:
            return False
    return True


def nearest_folder(path: Path) -> Path:
    """Return the path, or the first folder above it that exists."""
    return next(filter(os.path.isdir, (path.absolute(), *path.absolute().parents)))


def device_of(path: Path) -> int:
    return nearest_folder(path).stat().st_dev


@cache
def _mount_of(device: int, table: str = "/proc/self/mountinfo") -> str:
    """Return its type, its source and its options, or nothing if it is not listed."""
    with suppress(OSError):
        for line in Path(table).read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2]
    return ""
