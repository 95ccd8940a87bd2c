"""Tell whether two starts had machines that round alike."""

from __future__ import annotations

import functools
import platform
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch


def kind_of_machine() -> int:
    parts = torch.__version__, np.__version__, torch.get_num_threads(), _processor()
    return zlib.crc32(repr(parts).encode())


@functools.cache
def _processor() -> tuple[str, ...]:
    model = platform.machine()
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:  # macOS has no such file.
        model = next((line for line in lines if line.startswith("model name")), model)
    return model, torch.backends.cpu.get_cpu_capability()
