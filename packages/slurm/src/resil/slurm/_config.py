"""What a job asks for, and when an experiment gets another."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal

from resil.core import UsageError, parse_duration
from resil.core.processes import NOTICE_SIGNALS, catchable_signal
from resil.core.text import Duration

_USUAL_LEAD_S = 120
_LONGEST_LEAD_S = 65535  # Slurm's
_MOST_BARE_GB = 4096
_MEGABYTES = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}
_COUNTS = ("gpus_per_node", "nodes", "cpus_per_gpu", "cpus_per_task", "array_parallelism")
_WORDS = ("partition", "qos", "account", "constraint", "exclude", "comment")
# resil's guarantees rest on these, or it works them out from a field.
_NOT_FOR_SBATCH = {
    **dict.fromkeys(("array", "chdir", "error", "output", "open-mode"), "resil sets it"),
    **dict.fromkeys(("no-requeue", "wait", "wrap", "clusters"), "resil could not follow the job"),
    **dict.fromkeys(("ntasks", "ntasks-per-node"), "see one_task_per_node"),
    **{name: f"use the option {name}" for name in ("nodes", "time", "gpus", "signal", "partition")},
    "gpus-per-node": "use the option gpus_per_node",
    "job-name": "resil tags the job with it; use --name",
}


@dataclass(frozen=True, kw_only=True)
class SubmitRules:
    """With none set, an experiment that has a job is left alone."""

    retry: bool = False  # a failed, cancelled, timed-out or missing one
    replace: bool = False  # a live one
    replace_done: bool = False  # a completed one
    fresh: bool = False  # any that is over or replaced, with its folder set aside
    accept_changes: bool = False  # to the files that it names

    @property
    def resubmits(self) -> bool:
        return self.retry or self.replace or self.replace_done or self.fresh


@dataclass(frozen=True, kw_only=True)
class SlurmConfig:
    """Each field is the `resil submit` option of the same name. See docs/slurm.md."""

    gpus: int = 0
    gpus_per_node: int | None = None
    nodes: int | None = None
    mem_per_gpu: str | float | None = None  # a bare number is gigabytes
    mem: str | float | None = None
    cpus_per_gpu: int | None = None
    cpus_per_task: int | None = None
    time: Duration | None = None  # a bare number is minutes, as for Slurm
    partition: str | None = None
    qos: str | None = None
    account: str | None = None
    constraint: str | None = None
    exclude: str | None = None
    comment: str | None = None
    setup: Sequence[str] = ()
    max_num_timeout: int = 20
    array_parallelism: int | None = None
    one_task_per_node: bool = True
    lead_time: Duration | None = None
    signal: str | int | None = None
    sbatch: Mapping[str, str | int | bool] = field(default_factory=dict)
    launch_options: Sequence[str] = ()
    git_save: bool = False
    cluster: Literal["auto", "slurm", "local"] = "slurm"

    def __post_init__(self) -> None:
        for name in ("setup", "launch_options"):
            if isinstance(getattr(self, name), str):
                object.__setattr__(self, name, [getattr(self, name)])
        for name in ("gpus", "max_num_timeout", *_COUNTS):
            value, least = getattr(self, name), int(name in _COUNTS)
            if not (value is None and least) and not (
                type(value) is int and least <= value < 10**6
            ):
                raise UsageError(
                    f"{flag(name)} takes a whole number from {least} up, not {value!r}"
                )
        for name, value in ({name: getattr(self, name) for name in _WORDS} | self.extra).items():
            if value is not None and re.search(r"[\x00-\x1f\x7f]", str(value)):
                raise UsageError(f"{flag(name)} must be one line, with no control character")
        if self.cluster not in ("auto", "slurm", "local"):
            raise UsageError(f"--cluster must be auto, slurm or local, not {self.cluster!r}")
        for one, other in (("mem", "mem_per_gpu"), ("cpus_per_task", "cpus_per_gpu")):
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise UsageError(f"give {flag(one)} or {flag(other)}, not both")
        if self.launch_options and not self.one_task_per_node:
            raise UsageError(
                f"{self.launch_options[0].partition('=')[0]} needs resil launch, which runs only "
                "with --one-task-per-node"
            )
        # Each of these raises if it must.
        _ = self.lead_s, self.warning_signal, self.megabytes("mem"), self.megabytes("mem_per_gpu")

    @property
    def minutes(self) -> int | None:
        if self.time is None:
            return None
        text = self.time if isinstance(self.time, timedelta) else str(self.time).strip()
        if isinstance(text, str) and re.fullmatch(r"\d{1,9}(\.\d+)?", text):
            text += "m"
        elif isinstance(text, str) and re.fullmatch(r"\d+-\d+(:\d\d)?", text):
            text += ":00" * (2 - text.count(":"))
        if not (minutes := math.ceil(_duration("time", text) / 60)):
            raise UsageError("--time must be above 0, or left out")
        return minutes

    @property
    def lead_s(self) -> int:
        """How long before the time limit the warning comes."""
        limit_s = (self.minutes or math.inf) * 60
        if self.lead_time is None:
            return int(min(_USUAL_LEAD_S, limit_s / 4))
        lead_s = math.ceil(_duration("lead_time", self.lead_time))
        if not 0 < lead_s < min(limit_s, _LONGEST_LEAD_S):
            raise UsageError("--lead-time must be above 0, and shorter than --time and 18h")
        return lead_s

    @property
    def warning_signal(self) -> str:
        """A launcher passes on whichever its workers catch. With none, they expect SIGTERM."""
        signum = catchable_signal(self.signal or ("USR2" if self.one_task_per_node else "TERM"))
        if signum not in NOTICE_SIGNALS:
            raise UsageError(f"--signal must be TERM, USR1 or USR2, not {signum.name}")
        return signum.name.removeprefix("SIG")

    @property
    def extra(self) -> dict[str, str | int | bool]:
        options = {key.lstrip("-").replace("_", "-"): value for key, value in self.sbatch.items()}
        for key in options:
            if not re.fullmatch(r"[a-z][a-z-]+", key):
                raise UsageError(f"--sbatch takes a long option, as in mail-type=END, not {key!r}")
            if key in _NOT_FOR_SBATCH:
                raise UsageError(f"--sbatch cannot set {key}: {_NOT_FOR_SBATCH[key]}")
        return {key: value for key, value in options.items() if value is not False}

    def megabytes(self, name: Literal["mem", "mem_per_gpu"]) -> int | None:
        if (value := getattr(self, name)) is None:
            return None
        size = re.fullmatch(
            r"(\d{1,9}(?:\.\d+)?) *(?:([kmgt])(?:i?b)?)?", str(value).strip().lower()
        )
        if not size or (not size[2] and float(size[1]) > _MOST_BARE_GB):
            raise UsageError(f"{flag(name)} takes a size with its unit, as in 40G, not {value!r}")
        return math.ceil(float(size[1]) * _MEGABYTES[size[2] or "g"])


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _duration(name: str, value: Duration) -> float:
    try:
        return parse_duration(value)
    except UsageError as error:
        raise UsageError(f"{flag(name)}: {error}") from None
