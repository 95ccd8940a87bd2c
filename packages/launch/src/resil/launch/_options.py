"""What a launch can be asked for. Each field is the `resil launch` option of the same name."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from resil.core import UsageError
from resil.launch._entrypoint import Entrypoint

MOST_WORKERS = 1024
NUMA_MODES = ("node", "socket", "exclusive", "core-complex")

# 1 is stdout, 2 is stderr and 3 is both; one choice for all, or one for each local rank.
Streams = int | Mapping[int, int]


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    log_dir: Path | None = None
    log_overwrite: bool = False
    redirects: Streams = 0
    tee: Streams = 0
    local_ranks_filter: Collection[int] = ()
    duplicate_stdout_filters: Sequence[str] = ()
    duplicate_stderr_filters: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    entrypoint: Entrypoint | None = None
    nproc_per_node: int | str | None = None
    devices: Sequence[int] = ()
    virtual_local_rank: bool = False
    numa_binding: str | None = None
    role: str = "default"
    init: Sequence[str] = ()

    max_restarts: int = 0
    restart_mode: Literal["warm", "cold"] = "warm"
    preload: Sequence[str] = ()
    fatal_exit_codes: Collection[int] = ()
    restart_repeated_errors: bool = False
    resume_args: Sequence[str] = ()
    resume_if: str | None = None

    hang_timeout_s: float | None = None
    learn_hang_timeout: bool = False  # `auto`; then `hang_timeout_s` is the least that it can be
    startup_timeout_s: float | None = None
    teardown_timeout_s: float | None = None

    grace_s: float = 30.0
    time_limit_s: float | None = None
    signals_to_handle: Collection[int] = ()

    run_dir: Path | None = None
    run_id: str | None = None
    master_addr: str = "127.0.0.1"
    master_port: int = 0
    output: OutputOptions = field(default_factory=OutputOptions)

    def __post_init__(self) -> None:
        count = self.nproc_per_node
        _require(
            not isinstance(count, int) or 1 <= count <= MOST_WORKERS,
            f"--nproc-per-node must be from 1 to {MOST_WORKERS}, not {count}",
        )
        _require(
            len(set(self.devices)) == len(self.devices),
            "--devices names a GPU twice; give each once, as in 0,2",
        )
        _require(
            self.numa_binding in (None, *NUMA_MODES),
            f"--numa-binding must be one of {', '.join(NUMA_MODES)}, not {self.numa_binding!r}",
        )
        _require(
            self.max_restarts >= 0, f"--max-restarts must be 0 or more, not {self.max_restarts}"
        )
        _require(
            self.restart_mode in ("warm", "cold"),
            f"--restart-mode must be warm or cold, not {self.restart_mode!r}",
        )
        for module in self.preload:
            _require(
                all(part.isidentifier() for part in module.split(".")),
                f"--preload takes one module's name, as in torch.nn, not {module!r}",
            )
        _require(
            all(0 < code < 256 for code in self.fatal_exit_codes),
            "--fatal-exit-codes must be from 1 to 255; signal N is 128+N",
        )
        _require(
            bool(self.resume_args) == bool(self.resume_if),
            "--resume-args and --resume-if go together, as in "
            "--resume-args '--resume {checkpoint}' --resume-if 'out/*.pt'",
        )
        _require(self.grace_s >= 0, "--grace must be 0 or more")
        limits = {
            "--time-limit": self.time_limit_s,
            "--hang-timeout": self.hang_timeout_s,
            "--startup-timeout": self.startup_timeout_s,
            "--teardown-timeout": self.teardown_timeout_s,
        }
        for flag, limit_s in limits.items():
            _require(limit_s is None or limit_s > 0, f"{flag} must be above 0, or left out")
        _require(
            0 <= self.master_port < 65536,
            f"--master-port must be from 0 to 65535, not {self.master_port}",
        )
        for flag, folder in (("--run-dir", self.run_dir), ("--log-dir", self.output.log_dir)):
            _require(
                folder is None or not os.path.isfile(folder),
                f"{flag} {folder} is a file; name a folder",
            )


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise UsageError(otherwise)
