"""What a launch can be asked for. A field that `resil launch` has an option for declares it."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from resil.core import UsageError, parse_duration
from resil.core.options import NO_END, check_allowed, integer, integers, option
from resil.launch._spec import values
from resil.launch._spec.addresses import Endpoint, metrics_endpoint
from resil.launch._spec.entrypoint import Entrypoint

MOST_WORKERS, MOST_NODES = 1024, 4096
_SERVICE_URL = r"http://(\[[\w:]+\]|[\w.-]+)(:\d{1,5})?/?"
_WORKERS = range(1, MOST_WORKERS + 1)

# These are the headings of the help, in their order.
GROUPS = ("Everyday", "Restarting", "Several nodes", "Hangs", "Stopping", "What to run", "Output")
EVERYDAY, RESTART, NODES, HANGS, STOP, PROGRAM, OUTPUT = GROUPS

# 1 is stdout, 2 is stderr and 3 is both. It is one choice for all, or one for each local rank.
Streams = int | Mapping[int, int]


@dataclass(frozen=True, kw_only=True)
class RendezvousOptions:
    """Where the nodes of a job meet. From `is_host` on, the fields are keys of `--rdzv-conf`."""

    endpoint: str  # For etcd there can be several, with commas between them.
    min_nodes: int
    max_nodes: int
    backend: Literal["c10d", "etcd"] = "c10d"
    node_rank: int | None = None
    local_addr: str | None = None
    run_name: str | None = None  # This names the default run folder.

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
        if not 1 <= self.min_nodes <= self.max_nodes <= MOST_NODES:
            raise UsageError(f"--nnodes takes N or MIN:MAX, from 1 to {MOST_NODES}")
        if (rank := self.node_rank) is not None and not 0 <= rank < self.max_nodes:
            raise UsageError(f"--node-rank must be from 0 to {self.max_nodes - 1}, not {rank}")
        if self.backend not in ("c10d", "etcd"):
            raise UsageError("--rdzv-backend must be static, c10d or etcd")
        if len(self.endpoints) > 1 and self.backend != "etcd":
            raise UsageError("only etcd takes several endpoints")
        if not all(endpoint.port for endpoint in self.endpoints):
            raise UsageError("the other nodes cannot find port 0; give all one port, such as 29400")
        if self.local_addr is not None and not re.fullmatch(r"[\w.:%-]{1,255}", self.local_addr):
            raise UsageError(f"--local-addr takes a name or an address, not {self.local_addr!r}")
        if self.protocol not in ("http", "https"):
            raise UsageError("--rdzv-conf: protocol is http or https")
        if self.keep_alive_interval_s < 0.05 or self.keep_alive_max_attempt < 2:
            least = "keep_alive_interval must be 0.05 or more, and keep_alive_max_attempt 2 or more"
            raise UsageError(f"--rdzv-conf: {least}")
        if self.join_timeout_s <= 0 or self.read_timeout_s <= self.lease_s:
            raise UsageError(
                "--rdzv-conf: join_timeout must be above 0, and read_timeout above "
                f"keep_alive_interval times keep_alive_max_attempt ({self.lease_s:g} s)"
            )

    @property
    def endpoints(self) -> list[Endpoint]:
        port = 2379 if self.backend == "etcd" else 29400
        return [Endpoint.parse(text, port) for text in self.endpoint.split(",")]

    @property
    def lease_s(self) -> float:
        """How long a node may go on training while the store does not answer."""
        return self.keep_alive_interval_s * self.keep_alive_max_attempt

    @property
    def silence_s(self) -> float:
        """How long the others wait for a silent node. By then it has killed its workers."""
        return self.lease_s + 1.0

    @property
    def rejoin_limit_s(self) -> float:
        return self.join_timeout_s if self.rejoin_timeout_s is None else self.rejoin_timeout_s


# fmt: off
@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """Where the workers' output goes. Each field is the `resil launch` option of that name."""

    log_overwrite: bool = option(OUTPUT, "--log-overwrite", "Empty the run folder's logs first.")
    local_ranks_filter: Collection[int] = option(OUTPUT, "--local-ranks-filter 0,1",
        "Show the output of these local ranks only.", integers, default=(), torchrun=True)
    tee: Streams = option(OUTPUT, "-t --tee STREAMS", "Put the rank before each line of stdout "
        "(1), stderr (2) or both (3).", values.streams, default=0, torchrun=True)
    redirects: Streams = option(None, "-r --redirects STREAMS",
        parse=values.streams, default=0, torchrun=True)
    log_dir: Path | None = option(None, "--log-dir DIR", parse=Path, torchrun=True)
    log_line_prefix_template: str = option(None, "--log-line-prefix-template TEXT",
        default="", torchrun=True)
    duplicate_stdout_filters: Sequence[str] = option(None, "--duplicate-stdout-filters A,B",
        parse=values.filters, default=(), torchrun=True)
    duplicate_stderr_filters: Sequence[str] = option(None, "--duplicate-stderr-filters A,B",
        parse=values.filters, default=(), torchrun=True)


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    """What a `Controller` runs, and how. Most fields are the `resil launch` option of that name,
    and those that end in `_s` are in seconds. A wrong value raises `UsageError`."""

    entrypoint: Entrypoint | None = None
    rendezvous: RendezvousOptions | None = None
    output: OutputOptions = field(default_factory=OutputOptions)
    learn_hang_timeout: bool = False  # This is `auto`. `hang_timeout_s` is then its least value.
    run_id: str | None = None
    master_addr: str = "127.0.0.1"  # The worker store of a job on one node listens here.
    master_port: int = 0

    auto_resume: bool = option(EVERYDAY, "--[no-]auto-resume",
        "Resume a script that has no checkpoint code.")
    nproc_per_node: int | str | None = option(EVERYDAY, "--nproc-per-node N",
        "Start N workers, or one for each device with auto, cpu or gpu.", values.worker_count,
        _WORKERS, torchrun=True, rivals="devices")
    devices: Sequence[int] = option(EVERYDAY, "--devices 0,2",
        "Start one worker on each of these GPUs.", integers, default=(), rivals="nproc_per_node")
    max_restarts: int = option(EVERYDAY, "--max-restarts N",
        "Restart up to N times. The default is 0, or 3 with --auto-resume.",
        integer, range(NO_END), default=0, torchrun=True)
    run_dir: Path | None = option(EVERYDAY, "--run-dir DIR",
        "Keep logs and events here, not in a new folder in .resil/runs.", Path, storable=False)

    save_every_s: float | None = option(RESTART, "--save-every 10m",
        "Have --auto-resume write a checkpoint this often.", parse_duration)
    overhead: float | None = option(RESTART, "--overhead 0.05",
        "Limit on the snapshots' share of time. 1 means every step.", float)
    checkpoint_dir: Path | str | None = option(RESTART, "--checkpoint-dir DIR|URL",
        "Folder or URL for the checkpoints of --auto-resume.", values.folder_or_url)
    fresh: bool = option(RESTART, "--fresh",
        "Start anew, and set this command's old state aside.", storable=False)
    resume_anyway: bool = option(RESTART, "--resume-anyway",
        "Resume even if a setting, a step or the data differs.", storable=False)

    resume_args: Sequence[str] = option(RESTART, "--resume-args ARGS",
        "Add these arguments to resume, as in '--resume {checkpoint}'.", values.words, default=())
    resume_if: str | None = option(RESTART, "--resume-if GLOB",
        "Add --resume-args once a file matches this, as in 'out/*.pt'.")
    restart_mode: Literal["warm", "cold", "standby"] = option(RESTART, "--restart-mode MODE",
        "Choose cold, warm (the default) or standby, the quickest.",
        allowed=("warm", "cold", "standby"), default="warm")
    preload: Sequence[str] = option(RESTART, "--preload MODULE...",
        "Keep this module warm too, if the script imports it late.")
    fatal_exit_codes: Collection[int] = option(RESTART, "--fatal-exit-codes 3,42",
        "Never restart after these exit statuses.", integers, default=())
    restart_repeated_errors: bool = option(RESTART, "--restart-repeated-errors",
        "Keep restarting when the same exception comes three times.")
    nonfinite: Literal["warn", "stop", "rollback"] | None = option(RESTART,
        "--nonfinite warn|stop|rollback", "Do this on NaN weights. --auto-resume implies stop.",
        allowed=("warn", "stop", "rollback"))
    restart_if_resumable: bool = option(None, "--restart-if-resumable", storable=False)
    renew_restarts: bool = option(RESTART, "--[no-]renew-restarts",
        "Count the restarts anew whenever training gets further.")

    elastic_level: int | None = option(NODES, "--elastic-level LEVEL",
        "After a failure, end (-1), restart (0) or also resize (1).", integer, (-1, 0, 1))
    health_check: str | None = option(NODES, "--health-check CMD",
        "Run this before each attempt. A node that fails it leaves.", values.shell_text)

    hang_timeout_s: float | None = option(HANGS, "--hang-timeout 5m|auto|warn",
        "Fail after this long with no step. --auto-resume implies auto.", values.hang_timeout)
    startup_timeout_s: float | None = option(HANGS, "--startup-timeout 20m",
        "Allow this long for the first step.", parse_duration)
    teardown_timeout_s: float | None = option(HANGS, "--teardown-timeout 5m",
        "Allow the other ranks this long once one has finished.", parse_duration)

    time_limit_s: float | None = option(STOP, "--time-limit 90m",
        "Send the workers a notice this long after the start.", parse_duration)
    grace_s: float = option(STOP, "--grace 30s", "Give workers this long to stop before they get "
        "SIGKILL.", parse_duration, default=30.0, rivals="shutdown_timeout")
    signals_to_handle: Collection[int] = option(None, "--signals-to-handle NAMES",
        parse=values.signals, default=(), torchrun=True)
    cloud_notices: bool = option(STOP, "--[no-]cloud-notices",
        "Stop the job when the cloud warns that it will take this machine.")
    cloud: Literal["aws", "gcp", "azure"] | None = option(STOP, "--cloud aws|gcp|azure",
        "Take the machine for this cloud's, whatever its firmware says.",
        allowed=("aws", "gcp", "azure"))
    cloud_notice_period_s: float | None = option(STOP, "--cloud-notice-period 30s",
        "GCP preempts this machine this long after its warning.", parse_duration)
    cloud_notices_url: str | None = option(None, "--cloud-notices-url URL")
    stopped_exit_code: int | None = option(STOP, "--stopped-exit-code N",
        "Exit with N, not 75 or 1, after a notice or the loss of a node.", integer, range(1, 256))

    notify: Sequence[str] = option(OUTPUT, "--notify URL...",
        "Send a message through Apprise when the job ends or is in trouble.")
    on_event: str | None = option(OUTPUT, "--on-event CMD",
        "Run this shell line for each event, which it gets as JSON.")
    metrics_port: str | None = option(OUTPUT, "--metrics-port [HOST:]N",
        "Serve metrics for Prometheus, on loopback unless HOST is given.")

    init: Sequence[str] = option(PROGRAM, "--init CMD...",
        "Run this shell line once, before any worker starts.", values.shell_texts)
    run_mode: str = option(PROGRAM, "--run-mode MODE",
        "Choose collective (the default), ps, rpc, ipu or a plug-in.", default="collective")
    paddle: bool = option(PROGRAM, "--paddle", "Also set the variables of PaddlePaddle's launcher.")
    server_num: int | None = option(PROGRAM, "--server-num N",
        "In ps mode, start N servers on each node.", integer, _WORKERS)
    trainer_num: int | None = option(PROGRAM, "--trainer-num N",
        "In ps mode, start N trainers on each node.", integer, _WORKERS)
    virtual_local_rank: bool = option(None, "--virtual-local-rank", torchrun=True)
    numa_binding: str | None = option(None, "--numa-binding MODE",
        allowed=("node", "socket", "exclusive", "core-complex"), torchrun=True)
    role: str = option(None, "--role NAME", default="default", torchrun=True)

    def __post_init__(self) -> None:
        check_allowed(self)
        if len(set(self.devices)) < len(self.devices):
            raise UsageError("--devices names a GPU twice; give each once, as in 0,2")
        for name in self.preload:
            if not all(part.isidentifier() for part in name.split(".")):
                raise UsageError(f"--preload takes one module's name, as in torch.nn, not {name!r}")
        if not all(0 < code < 256 for code in self.fatal_exit_codes):
            raise UsageError("--fatal-exit-codes must be from 1 to 255; signal N is 128+N")
        if bool(self.resume_args) != bool(self.resume_if):
            example = "--resume-args '--resume {checkpoint}' --resume-if 'out/*.pt'"
            raise UsageError(f"--resume-args and --resume-if go together, as in {example}")
        if self.auto_resume and self.entrypoint and self.entrypoint.kind == "command":
            raise UsageError("--auto-resume cannot see into a command; name the Python script")
        if self.auto_resume and self.resume_args:
            raise UsageError("give only one of --auto-resume and --resume-args")
        if self.overhead is not None and not 0 <= self.overhead <= 1:
            raise UsageError("--overhead is a share from 0 to 1, as in 0.05")
        if self.save_every_s is not None and not self.save_every_s > 0:
            raise UsageError("--save-every must be above 0, or left out")
        if not self.grace_s >= 0:
            raise UsageError("--grace must be 0 or more")
        for name in ("time_limit", "hang_timeout", "startup_timeout", "teardown_timeout"):
            if (limit_s := getattr(self, f"{name}_s")) is not None and not limit_s > 0:
                raise UsageError(f"--{name.replace('_', '-')} must be above 0, or left out")
        if not 0 <= self.master_port < 65536:
            raise UsageError(f"--master-port must be from 0 to 65535, not {self.master_port}")
        if self.cloud_notices_url and not re.fullmatch(_SERVICE_URL, self.cloud_notices_url):
            raise UsageError("--cloud-notices-url takes http://HOST:PORT, with no path")
        if self.metrics_port is not None:
            metrics_endpoint(self.metrics_port)
        folders = {"--run-dir": self.run_dir, "--log-dir": self.output.log_dir}
        for flag, folder in (folders | {"--checkpoint-dir": self.checkpoint_dir}).items():
            if folder is not None and os.path.isfile(folder):
                raise UsageError(f"{flag} {folder} is a file; name a folder")

    @property
    def elasticity(self) -> int:
        """The elastic level in force, which follows from the other options if none is given."""
        if self.elastic_level is not None:
            return self.elastic_level
        if self.rendezvous and self.rendezvous.min_nodes < self.rendezvous.max_nodes:
            return 1
        return 0 if self.max_restarts or self.nonfinite == "rollback" else -1

    @property
    def may_start_again(self) -> bool:
        has_cause = self.max_restarts or self.rendezvous or self.nonfinite == "rollback"
        return self.elasticity >= 0 and bool(has_cause)
