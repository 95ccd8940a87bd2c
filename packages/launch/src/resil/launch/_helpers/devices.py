"""Answer one question about the devices, on stdout, for a launcher that does not import torch."""

import json
import signal
import sys
from importlib.util import find_spec
from inspect import signature
from typing import Any

from resil.core.system.processes import NOTICE_SIGNALS, die_with


def main(launcher: int, question: str, **details: Any) -> None:
    die_with(launcher)
    signal.pthread_sigmask(signal.SIG_BLOCK, NOTICE_SIGNALS)  # Slurm signals us too.
    answer = _count(**details) if question == "count" else _numa_cpus(**details)
    sys.stdout.write(f"\n{json.dumps(answer)}\n")


def _count(kind: str) -> int:
    import torch

    name = {"auto": "accelerator", "gpu": "cuda"}.get(kind, kind)
    backend: Any = getattr(torch, name, None)
    is_backend = hasattr(backend, "is_available") and hasattr(backend, "device_count")
    return int(backend.device_count()) if is_backend and backend.is_available() else 0


def _numa_cpus(mode: str, workers: int) -> list[list[int]]:
    import torch

    if not torch.cuda.is_available():
        return []
    if not find_spec("torch.numa"):
        sys.exit("it needs torch 2.9 or newer")
    # This is private, but torch has no public way to ask, and it gives exactly torchrun's sets.
    from torch.numa.binding import AffinityMode, NumaOptions, _get_logical_cpus_to_bind_to

    options = NumaOptions(affinity_mode=AffinityMode(mode))
    cpus_near: Any = _get_logical_cpus_to_bind_to
    index, _ = signature(cpus_near).parameters  # torch 2.14 has renamed the first one.
    return [sorted(cpus_near(**{index: rank}, numa_options=options)) for rank in range(workers)]
