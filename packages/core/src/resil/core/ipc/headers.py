"""What the launcher and its workers both read of snapshot memory, with no need for torch.

Each file there begins with a header. It is written in one call, within one page, so a SIGKILL
leaves the old text or the new.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

HEADER_BYTES = 4096
LEDGER = "ledger"  # This file has only a header, which is a `SnapshotLedger`.


@dataclass
class SnapshotLedger:
    """What one rank knows of one checkpoint folder. It outlives the worker that wrote it."""

    attempt: int | None = None
    folder_id: str = ""  # It changes if the folder is deleted and made again.
    owns_folder: bool = False  # Until a restore, the checkpoints on disk are another run's.
    # The launcher's last save needs these three.
    keep: int = 1
    timeout_s: float = 0.0
    fence: Any = None
    saved_step: int = -1
    saved_serial: int = -1
    save_at_end: bool = False  # The newest snapshot is to be written even if the job finishes.
    chosen_step: int | None = None  # The script began by going back to this step,
    chosen_in_attempt: int | None = None  # in this attempt, and has not trained since.
    # The snapshot of this step counts only if the Checkpointers of these folders have those steps.
    joint_step: int | None = None
    needed_steps: dict[str, int] = field(default_factory=dict)
    # These count this attempt's optimizer steps, for a script that takes no snapshots.
    steps_copied: int = 0
    steps_saved: int = 0

    @classmethod
    def read(cls, fd: int) -> SnapshotLedger:
        return cls(**read_header(fd))

    def has_unsaved(self, steps_in_memory: Iterable[int]) -> bool:
        return max(steps_in_memory, default=-1) > self.saved_step


@dataclass
class RestoreDirectives:
    """What the launcher tells a worker of the job, when it hands over the files."""

    attempt: int = 0
    address: str | None = None  # Other nodes reach this one here. It is None if there are none.
    distrust: bool = False  # An exception has come twice after one step.
    skips: list[Any] = field(default_factory=list)  # These steps have gone bad twice.
    faults: int = 0  # The job has had so many,
    running_s: float = 0.0  # in so much time.


def read_header(fd: int) -> dict[str, Any]:
    return dict(json.loads(os.pread(fd, HEADER_BYTES, 0).partition(b"\0")[0] or b"{}"))


def write_header(fd: int, header: dict[str, Any]) -> None:
    os.pwrite(fd, (json.dumps(header).encode() if header else b"") + b"\0", 0)
