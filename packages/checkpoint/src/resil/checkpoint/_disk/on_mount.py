"""A directory in a bucket that is mounted, as by gcsfuse. It commits and is fenced as a store's."""

import math
from contextlib import AbstractContextManager
from pathlib import Path

from resil.checkpoint._disk import stored
from resil.checkpoint._disk.directory import Create
from resil.checkpoint._disk.in_store import StoreDirectory
from resil.checkpoint._disk.on_disk import files_in
from resil.checkpoint._errors import CheckpointError
from resil.core.system.files import make_private_folder
from resil.core.text import short_path


class MountedDirectory(StoreDirectory):
    path: Path
    file_bytes = math.inf  # The mount divides an upload itself.

    def lock(self) -> str:
        try:
            return super().lock()
        except OSError as error:
            if self.path.is_dir() and stored.list_checkpoints(self.path):
                return "read-only"  # A restore still works, and a save will say what is wrong.
            raise CheckpointError(
                f"cannot write {short_path(self.path)} ({error.strerror}); name another directory"
            ) from None

    def new_draft(self, step: int) -> str:
        make_private_folder(self.path / (draft := super().new_draft(step)))
        return draft

    def writing_into(self, draft: str) -> AbstractContextManager[Create]:
        return files_in(self.path / draft)
