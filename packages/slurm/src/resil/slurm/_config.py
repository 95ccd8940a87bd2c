"""What a job asks for, and when an experiment gets another."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from functools import partial, wraps
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from resil.core import UsageError, parse_duration
from resil.core.options import WrongFormError, check_allowed, integer, option, options_of
from resil.core.system.processes import NOTICE_SIGNALS, catchable_signal
from resil.core.text import Duration
from resil.slurm._sbatch import REFUSED, Options, Value, megabytes_in, spelt_for_sbatch
from resil.slurm._shell import shell_words

_USUAL_LEAD_S = 120
_LONGEST_LEAD_S = 65535  # This is Slurm's own limit.
_MOST_BARE_GB = 4096
_COUNTS = ("gpus_per_node", "nodes", "cpus_per_gpu", "cpus_per_task", "array_parallelism")
_TEXT_FIELDS = ("partition", "qos", "account", "constraint", "exclude", "comment")
_TYPED_GPUS = re.compile(r"([\w.-]+):(\d{1,6})")
# --sbatch may not set these options, because resil relies on them or works them out from a field.
_NOT_FOR_SBATCH = REFUSED | {
    name: f"use the option --{name}"
    for name in ("nodes", "time", "gpus", "gpus-per-node", "signal", "partition")
}
# These are the forms of sbatch's --time. Only after days do two parts mean hours and minutes.
_SBATCH_TIMES = (
    r"(?P<minutes>\d{1,9}(\.\d+)?)",
    r"((?P<hours>\d{1,6}):)?(?P<minutes>\d{1,6}):(?P<seconds>\d\d?)",
    r"(?P<days>\d{1,4})-(?P<hours>\d{1,6})(:(?P<minutes>\d\d?)(:(?P<seconds>\d\d?))?)?",
)


# These are the headings of the help, in their order.
GROUPS: tuple[str, ...] = ("Resources", "Where and how it runs", "Many experiments")
GROUPS += ("An experiment that has a job", "What counts as the same experiment")
GROUPS += ("Time limits", "Afterwards")
RESOURCES, WHERE, MANY, AGAIN, IDENTITY, LIMITS, AFTER = GROUPS
Kind = TypeVar("Kind")
_once = partial(option, storable=False)


def _sbatch_pairs(texts: Sequence[str]) -> dict[str, str | bool]:
    pairs = (text.partition("=") for text in texts)
    return {key: value if equals else True for key, equals, value in pairs}


def _gpus(text: str) -> int | str:
    if _TYPED_GPUS.fullmatch(text) or re.fullmatch(r"\s*-?\d+\s*", text):
        return text if ":" in text else int(text)
    raise WrongFormError("a whole number, or a type and a number as in a100:8", text)


def typed_gpus(gpus: int | str) -> tuple[str | None, int]:
    """Return the type, if there is one, and the number in `a100:8` or `8`."""
    typed = _TYPED_GPUS.fullmatch(str(gpus))
    return (typed[1], int(typed[2])) if typed else (None, cast(int, gpus))


def _remembering_arguments(kind: type[Kind]) -> type[Kind]:
    """Record which arguments were given, as they win over resil.toml even at their default."""
    plain_init = kind.__init__

    @wraps(plain_init)
    def init(self: Any, **given: Any) -> None:
        plain_init(self, **given)
        # `dataclasses.replace` passes every field, which shows nothing of what the user chose.
        vars(self)["_passed"] = set(given) if len(given) < len(fields(self)) else set()

    kind.__init__ = init  # type: ignore[method-assign]
    return kind


# fmt: off
@dataclass(frozen=True, kw_only=True)
class SubmitFlags:
    """The options of `resil submit` that are not part of one job's config."""

    profile: str | None = _once(RESOURCES, "--profile NAME", "Use this profile of resil.toml.")
    no_settings: bool = _once(RESOURCES, "--no-settings", "Do not take defaults from resil.toml.")
    root: str | None = option(WHERE, "--root DIR",
        "Keep all experiments here, not in the project's .resil.")
    sweep: Sequence[str] = _once(MANY, "--sweep KEY=A,B...",
        "Run once with KEY=A and once with KEY=B. Sweeps multiply.")
    grid: Path | None = option(MANY, "--grid FILE",
        "Run once for each line of arguments, or each item of a JSON list.", Path, storable=False)
    name: str | None = _once(IDENTITY, "--name NAME", "Tell equal commands apart by this name.")
    ignore: Sequence[str] = option(IDENTITY, "--ignore PATTERN...",
        "Leave matching options and keys out of the signature.")
    config_files: Sequence[str] = option(IDENTITY, "--config-files FILE...",
        "Refuse to repeat the experiment once this file has changed.")
    dry_run: bool = _once(AFTER, "--dry-run", "Show the batch script, and submit nothing.")
    wait: bool = _once(AFTER, "--wait", "Wait for the job, and exit with its status.")
    follow: bool = _once(AFTER, "--follow", "Wait for the job, and show its log meanwhile.")
    json: bool = _once(AFTER, "--json", "Print what was submitted as JSON.")


@dataclass(frozen=True, kw_only=True)
class SubmitRules:
    """Says when an experiment that already has a job gets another. With no rule set, it gets none.

    Each field is the `resil submit` flag of that name, as `retry` is `--retry`.
    """

    retry: bool = _once(AGAIN, "--retry", "Submit it again if it ended without completing.")
    replace: bool = _once(AGAIN, "--replace", "Do so even if its job is live, and cancel that.")
    replace_done: bool = _once(AGAIN, "--replace-done", "Run it again if it has completed.")
    fresh: bool = _once(AGAIN, "--fresh", "Set its folder aside, and start from nothing.")
    accept_changes: bool = _once(AGAIN, "--accept-changes", "Go on though its files have changed.")

    @property
    def resubmits(self) -> bool:
        """Whether any rule is set that can give an experiment another job."""
        return self.retry or self.replace or self.replace_done or self.fresh


@_remembering_arguments
@dataclass(frozen=True, kw_only=True)
class SlurmConfig:
    """What a job asks of Slurm. Each field is the `resil submit` option of that name.

    A field that is left out takes its value from resil.toml. A bare number means minutes for
    `time`. For memory it means gigabytes up to 4096, and megabytes above that. `launch_options`
    holds words such as `--max-restarts=5`.
    """

    gpus: int | str = option(RESOURCES, "--gpus N",
        "Ask for N GPUs in all, or for some of one type, as in a100:8.", _gpus, default=0)
    time: Duration | None = option(RESOURCES, "--time 12h", "Ask for this long each time it runs.")
    nodes: int | None = option(RESOURCES, "--nodes N",
        "Use N nodes. The default is as few as have the GPUs.", integer)
    gpus_per_node: int | str | None = option(RESOURCES, "--gpus-per-node N",
        "Each node has N GPUs. The default is the partition's number.", _gpus)
    cpus_per_gpu: int | None = option(RESOURCES, "--cpus-per-gpu N",
        "Ask for N CPUs for each GPU.", integer, rivals="cpus_per_task")
    cpus_per_task: int | None = option(RESOURCES, "--cpus-per-task N",
        "Ask for N CPUs for all the workers of a node.", integer, rivals="cpus_per_gpu")
    mem_per_gpu: str | float | None = option(RESOURCES, "--mem-per-gpu 40G",
        "Ask for this much memory for each GPU.", rivals="mem")
    mem: str | float | None = option(RESOURCES, "--mem 200G",
        "Ask for this much memory on each node.", rivals="mem_per_gpu")
    partition: str | None = option(WHERE, "--partition NAME", "Run in this partition.")
    qos: str | None = option(WHERE, "--qos NAME", "Run with this quality of service.")
    account: str | None = option(WHERE, "--account NAME", "Charge this account.")
    constraint: str | None = option(WHERE, "--constraint FEATURES", "Use only nodes with these.")
    exclude: str | None = option(WHERE, "--exclude NODES", "Keep away from these nodes.")
    nodelist: Sequence[str] | None = option(WHERE, "--nodelist NODES", "Run on these nodes.")
    comment: str | None = option(WHERE, "--comment TEXT", "Give the job this comment in Slurm.")
    sbatch: Mapping[str, Value | Sequence[str]] = option(WHERE, "--sbatch KEY[=VALUE]...",
        "Pass any other option to sbatch, as in mail-type=END.", _sbatch_pairs, default=dict)
    setup: Sequence[str] = option(WHERE, "--setup CMD...", "Run this shell line first in the job.")
    srun_args: Sequence[str] = option(WHERE, "--srun ARG...",
        "Pass this option to srun, as in --srun=--cpu-bind=none.")
    wrap: str | None = option(WHERE, "--wrap CMD",
        "Run the job inside this, as in 'apptainer exec --nv image.sif'.")
    python: str | None = option(WHERE, "--python PATH",
        "Use this Python in the job. It must have resil.")
    after: Sequence[str] = _once(WHERE, "--after ID...",
        "Start only once this experiment has completed.")
    cluster: Literal["auto", "slurm", "local"] = option(WHERE, "--cluster slurm|local|auto",
        "With local, the job runs on this machine in the background.",
        allowed=("auto", "slurm", "local"), default="slurm")
    git_save: bool = option(WHERE, "--[no-]git-save", "Run from a clone of the current commit.")
    one_task_per_node: bool = option(WHERE, "--[no-]one-task-per-node",
        "Turn this off for one Slurm task per GPU, with no launcher.", default=True)
    array_parallelism: int | None = option(MANY, "--array-parallelism N",
        "Run at most N at once. The default is 256, or 1 when local.", integer)
    max_num_timeout: int = option(LIMITS, "--max-num-timeout N",
        "Requeue after up to N time limits. The default is 20.", integer, default=20)
    max_stalled_requeues: int = option(LIMITS, "--max-stalled-requeues N",
        "End after N of them with no progress. The default is 3.", integer, default=3)
    dependents: int = option(LIMITS, "--dependents N",
        "Requeue after up to N failures too. The default is 0.", integer, default=0)
    lead_time: Duration | None = option(LIMITS, "--lead-time 2m",
        "Send the notice this long before the time limit.")
    signal: str | int | None = option(LIMITS, "--signal USR2", "Send the notice as this signal.")
    launch_options: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("setup", "launch_options", "srun_args", "nodelist", "after"):
            if isinstance(getattr(self, name), str):
                object.__setattr__(self, name, [getattr(self, name)])
        for name in ("gpus", "max_num_timeout", "max_stalled_requeues", "dependents", *_COUNTS):
            value = getattr(self, name)
            if name in ("gpus", "gpus_per_node"):
                _, value = typed_gpus(value)
            least = int(name in (*_COUNTS, "max_stalled_requeues"))
            is_valid = type(value) is int and least <= value < 10**6
            if not is_valid and not (value is None and name in _COUNTS):
                wanted = f"a whole number from {least} up"
                raise UsageError(f"{flag(name)} takes {wanted}, not {value!r}")
        for name, value in (self.texts | self.extra).items():
            if re.search(r"[\x00-\x1f\x7f]", str(value)):
                raise UsageError(f"{flag(name)} must be one line, with no control character")
        check_allowed(self)
        for one, other in (("mem", "mem_per_gpu"), ("cpus_per_task", "cpus_per_gpu")):
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise UsageError(f"give {flag(one)} or {flag(other)}, not both")
        if self.launch_options and not self.one_task_per_node:
            raise UsageError(
                f"{self.launch_options[0].partition('=')[0]} needs resil launch, which runs only "
                "with --one-task-per-node"
            )
        if self.after and "dependency" in self.extra:
            raise UsageError("give --after or --sbatch dependency, not both")
        if self.srun_args and not self.srun_args[0].startswith("-"):
            raise UsageError(f"--srun takes an option, as in --srun=--{self.srun_args[0]}")
        # Reading these checks them, as each raises UsageError for a bad value.
        _ = self.lead_s, self.warning_signal, self.megabytes("mem"), self.megabytes("mem_per_gpu")
        _ = self.words("wrap"), self.words("python")

    @property
    def gpu_type(self) -> str | None:
        """The type in `gpus` or `gpus_per_node`, if they name one."""
        return typed_gpus(self.gpus)[0] or typed_gpus(self.gpus_per_node or 0)[0]

    @property
    def gpu_count(self) -> int:
        """The number in `gpus`."""
        return typed_gpus(self.gpus)[1]

    @property
    def auto_resumes(self) -> bool:
        """Whether the last word of `launch_options` on the matter is `--auto-resume`."""
        words = (word.replace("_", "-") for word in reversed(self.launch_options))
        said = (word for word in words if word in ("--auto-resume", "--no-auto-resume"))
        return next(said, None) == "--auto-resume"

    @property
    def launch_flags(self) -> set[str]:
        """The options that `launch_options` names, without their values."""
        return {word.partition("=")[0].replace("_", "-") for word in self.launch_options}

    @property
    def texts(self) -> dict[str, str]:
        """The fields that go to sbatch just as they are."""
        texts = {name: getattr(self, name) for name in _TEXT_FIELDS}
        texts["nodelist"] = ",".join(self.nodelist or ())
        return {name: text for name, text in texts.items() if text}

    def words(self, name: Literal["wrap", "python"]) -> list[str]:
        """Return the field `wrap` or `python` as the words of a command."""
        try:
            return shell_words(os.fspath(getattr(self, name) or ""))
        except ValueError as error:
            raise UsageError(f"{flag(name)}: {error}") from None

    @property
    def minutes(self) -> int | None:
        """The time limit in whole minutes, or None to leave it to the cluster."""
        if self.time is None:
            return None
        if not (minutes := math.ceil(_duration("time", _as_sbatch_reads(self.time)) / 60)):
            raise UsageError("--time must be above 0, or left out")
        return minutes

    @property
    def lead_s(self) -> int:
        """How many seconds before the time limit the job gets its notice."""
        limit_s = (self.minutes or math.inf) * 60
        if self.lead_time is None:
            return int(min(_USUAL_LEAD_S, limit_s / 4))
        lead_s = math.ceil(_duration("lead_time", self.lead_time))
        if not 0 < lead_s < min(limit_s, _LONGEST_LEAD_S):
            raise UsageError("--lead-time must be above 0, and shorter than --time and 18h")
        return lead_s

    @property
    def warning_signal(self) -> str:
        """The name of the notice's signal. By default it is USR2, or TERM with no launcher."""
        signum = catchable_signal(self.signal or ("USR2" if self.one_task_per_node else "TERM"))
        if signum not in NOTICE_SIGNALS:
            raise UsageError(f"--signal must be TERM, USR1 or USR2, not {signum.name}")
        return signum.name.removeprefix("SIG")

    @property
    def extra(self) -> Options:
        """The options in `sbatch`, checked and spelled as sbatch takes them."""
        options = spelt_for_sbatch(self.sbatch)
        for key in options:
            if not re.fullmatch(r"[a-z][a-z-]+", key):
                raise UsageError(f"--sbatch takes a long option, as in mail-type=END, not {key!r}")
            if key in _NOT_FOR_SBATCH:
                raise UsageError(f"--sbatch cannot set {key}: {_NOT_FOR_SBATCH[key]}")
        return {key: value for key, value in options.items() if value is not False}

    def megabytes(self, name: Literal["mem", "mem_per_gpu"]) -> int | None:
        """Return the field `mem` or `mem_per_gpu` in megabytes, or None if it is not set."""
        if (value := getattr(self, name)) is None:
            return None
        if (megabytes := megabytes_in(value, bare_unit="g")) is None:
            raise UsageError(f"{flag(name)} takes a size with its unit, as in 40G, not {value!r}")
        # No node has more gigabytes than that, so a larger bare number is in sbatch's megabytes.
        return megabytes if megabytes <= _MOST_BARE_GB * 1024 else megabytes_in(value)


# fmt: on

SUBMIT_OPTIONS = options_of(SlurmConfig, SubmitFlags, SubmitRules)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _as_sbatch_reads(time: Duration) -> Duration:
    """Return any other duration as it is, such as `12h`."""
    if isinstance(time, timedelta):
        return time
    for form in _SBATCH_TIMES:
        if parts := re.fullmatch(form, str(time).strip()):
            return timedelta(**{unit: float(count) for unit, count in parts.groupdict("0").items()})
    return time


def _duration(name: str, value: Duration) -> float:
    try:
        return parse_duration(value)
    except UsageError as error:
        raise UsageError(f"{flag(name)}: {error}") from None
