"""The options of `resil submit`, from the command line and from the project's file."""

import datetime
import shlex
from typing import Any

import typer
from typer.core import TyperOption

from resil.cli._launch_words import launch_command
from resil.core import UsageError

# These belong to one command, and would be a trap as defaults.
_NOT_SETTINGS = {
    "sweep",
    "grid",
    "name",
    "profile",
    "dry_run",
    "wait",
    "follow",
    "module",
    "no_python",
}
_NOT_SETTINGS |= {
    "retry",
    "replace",
    "replace_done",
    "fresh",
    "accept_changes",
    "run_dir",
    "check_only",
}
_RIVALS = [("mem", "mem_per_gpu"), ("cpus_per_task", "cpus_per_gpu")]


def settings_of(context: typer.Context, profile: str | None) -> tuple[dict[str, Any], list[str]]:
    """The values of submit's options, and the words that the file has for `resil launch`."""
    from resil.slurm._submit.settings import find_settings

    own, theirs = (
        {str(each.name): each for each in command.params if isinstance(each, TyperOption)}
        for command in (context.command, launch_command())
    )
    settings = find_settings()
    stored = settings.values(profile, (set(own) | set(theirs)) - _NOT_SETTINGS)
    words: list[str] = []
    given: dict[str, Any] = {}
    for key, value in stored.items():
        option = own.get(key) or theirs[key]
        value = _checked(f"{settings.file}: {key}", option, value)
        if key in own:
            given[key] = value
        elif option.is_flag:
            words += option.opts[-1:] if value else option.secondary_opts
        else:
            words += [
                f"{option.opts[-1]}={each}" for each in (value if option.multiple else [value])
            ]
    given["root"] = settings.root
    given["config_files"] = [str(settings.folder / path) for path in given.get("config_files", ())]
    typed = {
        key: context.params[key] for key in own if context.params.get(key) not in (None, (), [])
    }
    for rivals in _RIVALS:
        if any(key in typed for key in rivals):
            given = {key: value for key, value in given.items() if key not in rivals}
    for key, value in typed.items():
        given[key] = [*given.get(key, ()), *value] if own[key].multiple else value
    wants_gpus = given.get("gpus", "gpus_per_node" in typed or "nodes" in given)
    if not wants_gpus:  # a stored one only says how large the nodes are
        given.pop("gpus_per_node", None)
    if given.get("one_task_per_node") is False:
        words = []
    pairs = (each.partition("=") for each in given.get("sbatch", ()))
    given["sbatch"] = {key: value if equals else True for key, equals, value in pairs}
    return given, words


def _checked(where: str, option: TyperOption, value: Any) -> Any:
    """As if it had been typed."""
    if option.name == "sbatch" and isinstance(value, dict):
        return [
            key if each is True else f"{key}={each}"
            for key, each in value.items()
            if each is not False
        ]
    if option.is_flag:
        if not isinstance(value, bool):
            raise UsageError(f"{where} takes true or false, not {value!r}")
        return value
    items = value if isinstance(value, list) else [value]
    if not all(type(each) in (str, int, float, datetime.time) for each in items):
        raise UsageError(f"{where} takes text or a number, not {value!r}")
    texts = list(map(str, items))
    if option.multiple:
        return texts
    if option.metavar == "N" and option.name != "nproc_per_node":
        try:
            return int(",".join(texts))
        except ValueError:
            raise UsageError(f"{where} takes a whole number, not {value!r}") from None
    if option.name == "resume_args" and isinstance(value, list):
        return shlex.join(texts)
    return ",".join(texts)
