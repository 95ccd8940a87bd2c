"""Choose the kind of directory that a location needs, and lock it."""

import os
from contextlib import nullcontext, suppress

from resil.checkpoint._disk.directory import Directory
from resil.checkpoint._disk.in_store import StoreDirectory
from resil.checkpoint._disk.on_disk import DiskDirectory
from resil.checkpoint._disk.on_mount import MountedDirectory
from resil.checkpoint._errors import OutageError
from resil.core.distributed import has_process_group
from resil.core.storage.stores import Location, Url, local_companion, location
from resil.core.storage.stores.fence import Fence
from resil.core.storage.stores.requests import ADVICE, StoreError, waiting_out_outages
from resil.core.system.mounts import is_in_a_bucket

StoredFence = list[str] | None  # With this, the launcher's last save counts as the same job's.


def directory_at(path: Location, fence: StoredFence = None) -> Directory:
    if not (isinstance(path, Url) or is_in_a_bucket(path)):
        return DiskDirectory(path)
    kind = StoreDirectory if isinstance(path, Url) else MountedDirectory
    if fence:
        return kind(path, Fence(location(fence[0]), fence[1]))
    # Ranks with no process group know nothing of each other, and so must not share a folder.
    part = "" if has_process_group() else f"-{os.environ.get('RANK', 0)}"
    return kind(path, Fence.around(path, part))


def lock(directory: Directory, outage_s: float) -> tuple[str, StoredFence]:
    """A store that an earlier attempt has used is waited for. A new one must work at once."""
    if not isinstance(directory, StoreDirectory):
        return directory.lock(), None
    companion = local_companion(directory.path) if isinstance(directory.path, Url) else None
    try:
        with waiting_out_outages(outage_s) if companion and companion.exists() else nullcontext():
            folder_id = directory.lock()
    except StoreError as error:
        raise OutageError(f"{error}; {ADVICE}") from None
    if companion:
        with suppress(OSError):
            companion.mkdir(parents=True, exist_ok=True)
    return folder_id, [str(directory.fence.folder), directory.fence.job]
