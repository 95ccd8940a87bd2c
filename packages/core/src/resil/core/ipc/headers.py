"""The headers of the files in snapshot memory, which the launcher reads without torch.

A header is written in one call, within one page, so a SIGKILL leaves the old text or the new.
"""

from __future__ import annotations

import json
import os
from typing import Any

HEADER_BYTES = 4096
NOTES = "notes"  # This file has only a header, which tells of the Checkpointer and its saves.


def read_header(fd: int) -> dict[str, Any]:
    return dict(json.loads(os.pread(fd, HEADER_BYTES, 0).partition(b"\0")[0] or b"{}"))


def write_header(fd: int, header: dict[str, Any]) -> None:
    os.pwrite(fd, (json.dumps(header).encode() if header else b"") + b"\0", 0)
