"""sbatch's options as people type them, and resil's words for them."""

import math
import re
from collections.abc import Callable, Collection, Mapping

from resil.core import UsageError

Value = str | int | bool
Options = dict[str, Value]

# resil has options of the same name and meaning.
OWN = {
    *("account", "comment", "constraint", "cpus-per-gpu", "cpus-per-task", "exclude", "gpus"),
    *("gpus-per-node", "mem", "mem-per-gpu", "nodelist", "nodes", "partition", "qos", "signal"),
    "time",
}
# These take a value only after an "=".
_SWITCHES = {
    *("contiguous", "exclusive", "get-user-env", "hold", "nice", "no-kill", "overcommit"),
    *("oversubscribe", "propagate", "reboot", "spread-job", "use-min-nodes"),
}
# These go into the option --sbatch.
PASSED_ON = _SWITCHES | {
    *("begin", "core-spec", "cores-per-socket", "cpu-freq", "deadline", "dependency"),
    *("distribution", "export", "gpu-bind", "gpu-freq", "gpus-per-socket", "gpus-per-task"),
    *("gres", "gres-flags", "hint", "licenses", "mail-type", "mail-user", "mem-bind"),
    *("mem-per-cpu", "mincpus", "network", "nodefile", "ntasks", "ntasks-per-node", "prefer"),
    *("priority", "reservation", "sockets-per-node", "switches", "threads-per-core", "time-min"),
    *("tmp", "wckey"),
}
# resil relies on these, or could not follow the job with them. The text says what to do instead.
REFUSED = {
    **dict.fromkeys(("output", "error", "open-mode"), "resil sets it; see resil logs"),
    "array": "use --sweep or --grid, which make an array",
    "chdir": "the job runs in the working folder, so go there first",
    "clusters": "resil could not follow the job; submit it on that cluster",
    "job-name": "resil tags the job with it; use --name",
    "no-requeue": "resil requeues to resume; --max-num-timeout 0 ends the job at its time limit",
    "ntasks-per-gpu": "each GPU gets a worker; for another number, use --nproc-per-node",
    "parsable": "use --json",
    "test-only": "use --dry-run",
    "wait": "use the option --wait of resil submit",
    "wrap": "put the command in a script",
}
_WITH_NO_VALUE = _SWITCHES | {"no-requeue", "parsable", "requeue", "test-only", "wait"}
_LETTERS = {
    "A": "account",
    "a": "array",
    "b": "begin",
    "C": "constraint",
    "c": "cpus-per-task",
    "D": "chdir",
    "d": "dependency",
    "e": "error",
    "F": "nodefile",
    "G": "gpus",
    "H": "hold",
    "J": "job-name",
    "k": "no-kill",
    "L": "licenses",
    "M": "clusters",
    "m": "distribution",
    "N": "nodes",
    "n": "ntasks",
    "O": "overcommit",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "S": "core-spec",
    "s": "oversubscribe",
    "t": "time",
    "W": "wait",
    "w": "nodelist",
    "x": "exclude",
}
NAMES = {*OWN, *PASSED_ON, *REFUSED, "requeue"}

_MEGABYTES = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}
_GPUS_IN_GRES = re.compile(r"(?:gres[:/])?gpu(?::(?!\d+$)([\w.-]+))?(?::(\d{1,6}))?")


def sbatch_name_of(word: str) -> str | None:
    """Return the long name of the option that the word gives, if sbatch has it."""
    if not word.startswith("--"):
        return _LETTERS.get(word[1:2]) if word.startswith("-") else None
    name = word[2:].partition("=")[0].replace("_", "-")
    name = "ntasks-per-node" if name == "tasks-per-node" else name
    return name if name in NAMES else None


def take_value(name: str, word: str, rest: list[str]) -> str | bool:
    """Return the value of the option `word`. It is in that word, or else is taken from `rest`."""
    if word.startswith("--") and "=" in word:
        return word.partition("=")[2]
    if not word.startswith("--") and word[2:]:
        return word[2:].removeprefix("=")
    if name in _WITH_NO_VALUE:
        return True
    if not rest:
        raise UsageError(f"{word} needs a value")
    return rest.pop(0)


def as_resils(name: str, value: Value) -> dict[str, str]:
    """Return the options of `resil submit` that mean the same, by name and without their dashes."""
    if name in REFUSED:
        raise UsageError(f"--{name} is sbatch's; {REFUSED[name]}")
    if name == "signal" and (timed := re.fullmatch(r"(?:[RB]+:)?(\w+)(?:@(\d+))?", str(value))):
        return {"signal": timed[1], "lead-time": timed[2]} if timed[2] else {"signal": timed[1]}
    if name in OWN:
        return {name: str(value)}
    return {"sbatch": name if value is True else f"{name}={value}"}


def sbatch_option_at(
    words: list[str], ours: Collection[str], warn: Callable[[str], None]
) -> str | None:
    """Return the long name of the first word, if that is to be read as sbatch would read it."""
    word, name = words[0], sbatch_name_of(words[0])
    if word.startswith("-t"):  # This is --time for sbatch, and --tee for torchrun.
        value = word[2:].removeprefix("=") or "".join(words[1:2])
        if not re.fullmatch(r"[0-3]|\d+:[0-3](,\d+:[0-3])*", value):
            return name
        warn(f"-t {value} is read as --tee {value}; for a time limit, write --time")
        return None
    flag = word.partition("=")[0].replace("_", "-") if word.startswith("--") else word[:2]
    return name if flag not in ours or name in OWN else None


def take_as_resils(name: str, words: list[str]) -> list[str]:
    """Take sbatch's option from the start of `words`, and return it in resil's words."""
    value = take_value(name, words.pop(0), words)
    if name == "wait":
        return ["--wait"]
    if name == "job-name":
        return [f"--name={value}"]
    return [f"--{option}={text}" for option, text in as_resils(name, value).items()]


def spelt_for_sbatch(options: Mapping[str, object]) -> Options:
    """Spell the keys with dashes, and a list with commas."""
    spelt: Options = {}
    for key, value in options.items():
        if isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        if not isinstance(value, str | int | float):
            raise UsageError(f"--sbatch {key} takes text, a number or a list, not {value!r}")
        spelt[key.lstrip("-").replace("_", "-")] = str(value) if isinstance(value, float) else value
    return spelt


def megabytes_in(size: Value, bare_unit: str = "m") -> int | None:
    """Read a size such as `40G`, or return None if it is none."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *(?:([kmgt])(?:i?b)?)?", str(size).strip().lower())
    return math.ceil(float(found[1]) * _MEGABYTES[found[2] or bare_unit]) if found else None


def gpus_in_gres(gres: Value) -> list[tuple[str | None, int]]:
    """Return the type and the number of each kind of GPU, as in `gpu:a100:8,nvme:1`."""
    found = filter(None, map(_GPUS_IN_GRES.fullmatch, str(gres).split(",")))
    return [(gpus[1], int(gpus[2] or 1)) for gpus in found]


def gres_without_gpus(gres: Value) -> str:
    return ",".join(part for part in str(gres).split(",") if not _GPUS_IN_GRES.fullmatch(part))
