"""Read the `#SBATCH` lines of a script. resil writes its own batch script, so sbatch never does."""

import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator

from resil.core import UsageError
from resil.core.options import Given, fields_from
from resil.core.text import short_path
from resil.slurm import _sbatch
from resil.slurm._config import SlurmConfig

_MOST_CHARACTERS = 1 << 20
# Nearly every batch script has these, and they change nothing of what the job gets.
_SET_BY_RESIL = ("job-name", "output", "error", "open-mode")
_STARTS_TASKS = re.compile(r"(?<![\w.-])(srun|mpirun|mpiexec)(?![\w./-])")
_STARTS_WORKERS = re.compile(
    r"(?<![\w.-])(torchrun|torch\.distributed\.(run|launch)|(accelerate|resil) launch)\b"
    r"|^\s*deepspeed\b",
    re.MULTILINE,
)


def config_in_script(
    script: str, launch_flags: Collection[str], warn: Callable[[str], None]
) -> Given:
    """Return the fields of a `SlurmConfig` that the script asks for."""
    text, name = _text_of(script), short_path(script)
    options: _sbatch.Options = {}
    for number, line in _directives(text):
        try:
            options |= _options_in(line)
            SlurmConfig(**_fields_for(options))  # This checks them, while the line is known.
        except (UsageError, ValueError) as error:
            raise UsageError(f"{name}:{number}: {error}") from None
    if options and not script.endswith(".py"):
        _refuse_a_launcher(name, text, has_worker_count="--nproc-per-node" in launch_flags)
    if unused := [f"--{option}" for option in _SET_BY_RESIL if option in options]:
        warn(f"the #SBATCH lines of {name} apply, but resil sets {' and '.join(unused)} itself")
    return _fields_for(options)


def _text_of(script: str) -> str:
    if not os.path.isfile(script):  # It may be in a container, or be fetched by the job.
        return ""
    try:
        with open(script, encoding="utf-8-sig", errors="replace") as file:
            return file.read(_MOST_CHARACTERS)
    except OSError as error:
        raise UsageError(f"cannot read {short_path(script)} ({error.strerror})") from None


def _directives(text: str) -> Iterator[tuple[int, str]]:
    """As for sbatch, they end at the first line that is not a comment."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("#SBATCH"):
            yield number, line.removeprefix("#SBATCH")
        elif line.strip() and not line.lstrip().startswith("#"):
            return


def _options_in(line: str) -> _sbatch.Options:
    options: _sbatch.Options = {}
    words = shlex.split(line, comments=True)
    while words:
        word = words.pop(0)
        if name := _sbatch.sbatch_name_of(word) or _abbreviated(word):
            options[name] = _sbatch.take_value(name, word, words)
        elif word.startswith("--"):  # A site's plug-ins add options, and sbatch will check it.
            name, equals, value = word[2:].partition("=")
            options[name] = value if equals else True
        else:
            raise UsageError(f"resil does not know {word[:40]}; write it as --NAME=VALUE")
    return options


def _abbreviated(word: str) -> str | None:
    typed = word.partition("=")[0]
    names = [name for name in _sbatch.NAMES if f"--{name}".startswith(typed)]
    return names[0] if len(names) == 1 else None


def _fields_for(options: _sbatch.Options) -> Given:
    wanted = {name: value for name, value in options.items() if name not in _SET_BY_RESIL}
    if gpus := wanted.pop("gpus-per-node", None):  # resil's only says how large a node is.
        others = _sbatch.gres_without_gpus(wanted.get("gres", ""))
        wanted["gres"] = f"gpu:{gpus},{others}" if others else f"gpu:{gpus}"
    for name in wanted.keys() & {"mem", "mem-per-gpu"}:  # Here a bare number is megabytes.
        wanted[name] = f"{wanted[name]}M" if str(wanted[name]).isdecimal() else wanted[name]
    given: Given = {"sbatch": []}
    for name, value in wanted.items():
        for option, text in _sbatch.as_resils(name, value).items():
            if option == "sbatch":
                given["sbatch"].append(text)
            else:
                given[option.replace("-", "_")] = text
    return fields_from(SlurmConfig, given) if wanted else {}


def _refuse_a_launcher(name: str, text: str, has_worker_count: bool) -> None:
    """The script becomes a worker, so each copy of it would start all the ranks again."""
    commands = re.sub(r"(?m)(^|\s)#.*", "", text)
    found = _STARTS_TASKS.search(commands)
    if not (found or has_worker_count):
        found = _STARTS_WORKERS.search(commands)
    if found:
        launcher = found[0].strip()
        raise UsageError(
            f"{name} runs {launcher}, but resil runs it once for each GPU of each node; take "
            f"{launcher} and its options out, and leave `python train.py ...`"
        )
