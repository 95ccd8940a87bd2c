"""A directory in an object store: a fence keeps replaced jobs out, and the manifest commits."""

import io
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import BinaryIO

from resil.checkpoint._disk import stored
from resil.checkpoint._disk.directory import MEETING, Create, Directory
from resil.checkpoint._disk.stored import MANIFEST, StoredCheckpoint
from resil.checkpoint._errors import CheckpointError
from resil.core.storage.stores import Location, Url, names_in, read_whole, remove, write_whole
from resil.core.storage.stores.fence import Fence, ReplacedError
from resil.core.storage.stores.requests import Request, StoreError
from resil.core.system.memory import tightest_memory

# S3 takes such a file in one request, so no unfinished multipart upload can be left behind.
FILE_BYTES = 16 << 20
_MOST_IN_FLIGHT = 8
_SHARE_OF_FREE_MEMORY = 0.1  # Snapshots leave a fifth.
_ID = ".lock"
_SET_ASIDE = "set-aside.json"

_open_here: set[Location] = set()


class StoreDirectory(Directory):
    file_bytes: float = FILE_BYTES

    def __init__(self, path: Location, fence: Fence) -> None:
        super().__init__()
        self.path, self.fence = path, fence
        self._id = b""

    def lock(self) -> str:
        if self.path in _open_here:
            raise CheckpointError(
                f"{self.path} is open in another Checkpointer; close that one first"
            )
        self.fence.join()
        if _ID not in names_in(self.path) or not (self.path / _ID).read_bytes():
            write_whole(self.path / _ID, os.urandom(8).hex().encode())
        self._id = read_whole(self.path / _ID)
        _open_here.add(self.path)
        return self._id.hex()

    def unlock(self) -> None:
        if self._id:
            _open_here.discard(self.path)

    def checkpoints(self) -> list[StoredCheckpoint]:
        return stored.open_checkpoints(self.path, self._names())

    def new_draft(self, step: int) -> str:
        self.fence.check()
        return f"{stored.next_name(self._names(), step)}{stored.UPLOAD}{os.urandom(4).hex()}"

    def writing_into(self, draft: str) -> AbstractContextManager[Create]:
        assert isinstance(self.path, Url)
        return _uploads_into(self.path / draft)

    def commit(self, draft: str, step: int, manifest: str) -> Location:
        self.fence.check()
        write_whole(self.path / draft / MANIFEST, manifest.encode())
        try:
            self.fence.check()
        except ReplacedError:  # It came in between, and may have taken this upload for debris.
            remove(self.path / draft / MANIFEST)
            raise
        return self.path / draft

    def discard(self, draft: str) -> None:
        """The next `prune` does that, as the store is likely to be out of reach now."""

    def prune(self, newest: StoredCheckpoint, keep: int) -> None:
        names = self._names()
        checkpoints = stored.open_checkpoints(self.path, names)
        outdated = [checkpoint.name for checkpoint in self._outdated(checkpoints, newest, keep)]
        committed = {checkpoint.path.name for checkpoint in checkpoints}
        drafts = set(filter(stored.is_upload, names)) - committed
        debris = [name for name in drafts if stored.are_all_ours(names_in(self.path / name))]
        meetings = [n for n in names if n.startswith(MEETING) and self.fence.job not in n]
        self.fence.check()  # So nothing that was listed before is a successor's.
        for name in outdated:
            remove(self.path / name / MANIFEST)
        for name in (*outdated, *debris, *meetings):
            remove(self.path / name)

    def _set_aside(self, checkpoint: StoredCheckpoint) -> str:
        folder = self.path / checkpoint.path.name
        self.fence.check()
        with suppress(FileNotFoundError):
            write_whole(folder / _SET_ASIDE, (folder / MANIFEST).read_bytes())
        remove(folder / MANIFEST)
        return f"set aside: its {MANIFEST} is named {_SET_ASIDE}"

    def _names(self) -> list[str]:
        """A library reports a listing that was answered with 404 as that of an empty folder."""
        if _ID not in (names := names_in(self.path)) and self._id:  # Or it has only expired.
            write_whole(self.path / _ID, self._id)
            names = names_in(self.path)
        if _ID not in names:
            raise StoreError(f"the listing of {self.path} lacks what this job has put there")
        return names


@contextmanager
def _uploads_into(folder: Url) -> Iterator[Create]:
    uploads, most = deque[Request[None]](), _files_in_flight()

    @contextmanager
    def create(name: str) -> Iterator[BinaryIO]:
        if len(uploads) >= most:
            uploads.popleft().result()
        yield (buffer := io.BytesIO())
        uploads.append((folder / name).start_write(buffer.getvalue()))

    yield create
    while uploads:
        uploads.popleft().result()


def downloads(files: Iterable[Url]) -> Iterator[bytes]:
    """Yield the files' contents in order, while the next few are on their way."""
    requests, most = deque[Request[bytes]](), _files_in_flight()
    for file in files:
        requests.append(file.start_read())
        if len(requests) >= most:
            yield requests.popleft().result()
    while requests:
        yield requests.popleft().result()


def _files_in_flight() -> int:
    """The library may hold a second copy of each."""
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    room = tightest_memory().available * _SHARE_OF_FREE_MEMORY / ranks_here
    return max(1, min(int(room / (2 * FILE_BYTES)), _MOST_IN_FLIGHT))
