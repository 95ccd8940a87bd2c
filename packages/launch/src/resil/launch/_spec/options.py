"""What a launch can be asked for. Each field is the `resil launch` option of the same name."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from resil.core import UsageError
from resil.launch._spec.entrypoint import Entrypoint

MOST_WORKERS = 1024
MOST_NODES = 4096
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


class Endpoint(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int) -> "Endpoint":
        parts = re.fullmatch(r"(?:\[([\w:.%-]+)\]|([\w.-]+))(?::(\d{1,5}))?", text.strip())
        if not parts or int(parts[3] or 0) > 65535:
            shown = "one with a login in it" if "@" in text else repr(text[:100])
            raise UsageError(f"an endpoint is HOST:PORT or [IPV6]:PORT, not {shown}")
        return cls(parts[1] or parts[2], int(parts[3] or default_port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, kw_only=True)
class RendezvousOptions:
    """For a job on several nodes. From `is_host` on, the fields are the keys of --rdzv-conf."""

    endpoint: str  # for etcd it can be several, with commas between
    min_nodes: int
    max_nodes: int
    backend: Literal["c10d", "etcd"] = "c10d"
    node_rank: int | None = None
    local_addr: str | None = None
    run_name: str | None = None  # of the default run folder

    is_host: bool | None = None
    join_timeout_s: float = 600.0
    rejoin_timeout_s: float | None = None
    last_call_timeout_s: float = 30.0
    read_timeout_s: float = 60.0
    close_timeout_s: float = 30.0
    keep_alive_interval_s: float = 1.0
    keep_alive_max_attempt: int = 5

    protocol: Literal["http", "https"] = "http"
    ca_cert: str | None = None
    ssl_cert: str | None = None
    ssl_cert_key: str | None = None
    etcd_prefix: str = "/resil"

    def __post_init__(self) -> None:
        _require(
            1 <= self.min_nodes <= self.max_nodes <= MOST_NODES,
            f"--nnodes takes N or MIN:MAX, from 1 to {MOST_NODES}",
        )
        _require(
            self.node_rank is None or 0 <= self.node_rank < self.max_nodes,
            f"--node-rank must be from 0 to {self.max_nodes - 1}, not {self.node_rank}",
        )
        _require(self.backend in ("c10d", "etcd"), "--rdzv-backend must be static, c10d or etcd")
        _require(
            len(self.endpoints) == 1 or self.backend == "etcd", "only etcd takes several endpoints"
        )
        _require(
            all(endpoint.port for endpoint in self.endpoints),
            "the other nodes cannot find port 0; give all of them one port, such as 29400",
        )
        _require(
            self.local_addr is None or bool(re.fullmatch(r"[\w.:%-]{1,255}", self.local_addr)),
            f"--local-addr takes a host's name or address, not {self.local_addr!r}",
        )
        _require(self.protocol in ("http", "https"), "--rdzv-conf: protocol is http or https")
        _require(
            self.keep_alive_interval_s >= 0.05 and self.keep_alive_max_attempt >= 2,
            "--rdzv-conf: keep_alive_interval must be 0.05 or more, and keep_alive_max_attempt 2",
        )
        _require(
            self.join_timeout_s > 0 and self.read_timeout_s > self.lease_s,
            "--rdzv-conf: join_timeout must be above 0, and read_timeout above keep_alive_interval "
            f"times keep_alive_max_attempt ({self.lease_s:g} s)",
        )

    @property
    def endpoints(self) -> list[Endpoint]:
        port = 2379 if self.backend == "etcd" else 29400
        return [Endpoint.parse(each, port) for each in self.endpoint.split(",")]

    @property
    def lease_s(self) -> float:
        """For how long a node may train with no answer from the store."""
        return self.keep_alive_interval_s * self.keep_alive_max_attempt

    @property
    def silence_s(self) -> float:
        """After which the others go on without it. By then it has killed its workers."""
        return self.lease_s + 1.0

    @property
    def rejoin_limit_s(self) -> float:
        return self.join_timeout_s if self.rejoin_timeout_s is None else self.rejoin_timeout_s


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    entrypoint: Entrypoint | None = None
    nproc_per_node: int | str | None = None
    devices: Sequence[int] = ()
    virtual_local_rank: bool = False
    numa_binding: str | None = None
    role: str = "default"
    init: Sequence[str] = ()

    rendezvous: RendezvousOptions | None = None
    elastic_level: int | None = None
    health_check: str | None = None
    run_mode: str = "collective"
    server_num: int | None = None
    trainer_num: int | None = None

    max_restarts: int = 0
    renew_restarts: bool = False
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
        for flag, number in (
            ("--server-num", self.server_num),
            ("--trainer-num", self.trainer_num),
        ):
            _require(
                number is None or 1 <= number <= MOST_WORKERS,
                f"{flag} must be from 1 to {MOST_WORKERS}, not {number}",
            )
        _require(
            self.elastic_level in (None, -1, 0, 1),
            f"--elastic-level must be -1, 0 or 1, not {self.elastic_level}",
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

    @property
    def elasticity(self) -> int:
        """`elastic_level`, or what follows from the other options."""
        if self.elastic_level is not None:
            return self.elastic_level
        if self.rendezvous and self.rendezvous.min_nodes < self.rendezvous.max_nodes:
            return 1
        return 0 if self.max_restarts else -1

    @property
    def may_start_again(self) -> bool:
        return self.elasticity >= 0 and bool(self.max_restarts or self.rendezvous)


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise UsageError(otherwise)
