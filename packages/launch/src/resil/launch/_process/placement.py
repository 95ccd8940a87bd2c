"""Work out how many workers to start, and on which GPUs and CPUs."""

import json
import logging
import os
import subprocess
from dataclasses import dataclass
from typing import Any

from resil.core import UsageError
from resil.launch._process.spawners import BOOT_FILE, boot_environment
from resil.launch._spec.entrypoint import python_executable
from resil.launch._spec.options import LaunchOptions

_log = logging.getLogger("resil.launch")

_SURVEY_TIMEOUT_S = 300


@dataclass(frozen=True)
class Placement:
    """Where one worker runs."""

    local_rank: int  # This is the local rank that the worker is told.
    visible_devices: str | None  # With None, CUDA_VISIBLE_DEVICES is left alone.
    cpus: tuple[int, ...]


def place_workers(options: LaunchOptions) -> list[Placement]:
    visible = _chosen_devices(options)
    count = _count_workers(options)
    if options.virtual_local_rank and visible is not None and count > len(visible):
        raise UsageError(
            f"--virtual-local-rank needs a GPU for each of {count} workers, and "
            f"CUDA_VISIBLE_DEVICES has {len(visible)}; lower --nproc-per-node"
        )
    cpus = _numa_cpus(options, count, visible)
    if options.virtual_local_rank:
        own = visible or [str(rank) for rank in range(count)]
        return [Placement(0, own[rank], cpus[rank]) for rank in range(count)]
    shared = ",".join(visible or ()) if options.devices else None
    return [Placement(rank, shared, cpus[rank]) for rank in range(count)]


def _chosen_devices(options: LaunchOptions) -> list[str] | None:
    """--devices counts among the GPUs that we were given, as `cuda:N` does."""
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = (
        None if given is None else [device.strip() for device in given.split(",") if device.strip()]
    )
    if not options.devices:
        return visible
    count = len(visible) if visible is not None else _ask_torch("count", kind="gpu")
    if unknown := [index for index in options.devices if not 0 <= index < count]:
        choice = f"choose from 0 to {count - 1}" if count else "no GPU is visible, so leave it out"
        raise UsageError(f"--devices: there is no GPU {unknown[0]}; {choice}")
    return [visible[index] if visible else str(index) for index in options.devices]


def _count_workers(options: LaunchOptions) -> int:
    wanted, devices = options.nproc_per_node, len(options.devices)
    if devices and wanted not in (None, "auto", "gpu", devices):
        raise UsageError(
            f"--devices names {devices} GPUs but --nproc-per-node is {wanted}; leave out the second"
        )
    if devices or wanted is None:
        return devices or 1
    if isinstance(wanted, int):
        return wanted
    if wanted != "cpu" and (count := int(_ask_torch("count", kind=wanted))):
        return count
    if wanted in ("cpu", "auto"):
        return len(os.sched_getaffinity(0))
    raise UsageError(
        f"--nproc-per-node {wanted}: torch sees no such device here; give a number, auto or cpu"
    )


def _numa_cpus(
    options: LaunchOptions, count: int, visible: list[str] | None
) -> list[tuple[int, ...]]:
    if options.numa_binding:
        env = {} if visible is None else {"CUDA_VISIBLE_DEVICES": ",".join(visible)}
        if sets := _ask_torch("numa", env, mode=options.numa_binding, workers=count):
            return [tuple(cpus) for cpus in sets]
        _log.warning("--numa-binding has no effect: there is no GPU to bind near")
    return [()] * count


def _ask_torch(question: str, env: dict[str, str] | None = None, **details: object) -> Any:
    """Only torch knows what MIG, ROCm or a plug-in backend will show the workers."""
    what = "--numa-binding" if question == "numa" else "counting the devices"
    order = boot_environment("devices", launcher=os.getpid(), question=question, **details)
    try:
        result = subprocess.run(
            [python_executable(), BOOT_FILE],
            env={**os.environ, **(env or {}), **order},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_SURVEY_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"{what} failed: {error}") from None
    if result.returncode:
        reason = (result.stderr.strip().splitlines() or [f"status {result.returncode}"])[-1]
        raise UsageError(f"{what} failed: {reason}")
    return json.loads(result.stdout.splitlines()[-1])
