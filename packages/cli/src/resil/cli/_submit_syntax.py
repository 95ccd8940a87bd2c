"""`resil submit` takes the options of `resil launch` too, and defaults for both from a file."""

import datetime
import difflib
import os
import shlex
from functools import cache
from typing import Any

import typer.main
from typer.core import TyperOption

from resil.cli._launch import CHECK_ONLY, launch
from resil.cli._torchrun_syntax import ScriptCommand, leading_options, options_of
from resil.core import UsageError

LAUNCH_WORDS = "resil.launch_words"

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
_NOT_SETTINGS |= {"retry", "replace", "replace_done", "fresh", "run_dir", "check_only"}
_RIVALS = [("mem", "mem_per_gpu"), ("cpus_per_task", "cpus_per_gpu")]


@cache
def _launch_command() -> Any:
    app = typer.Typer(add_completion=False)
    app.command(cls=ScriptCommand, context_settings={"allow_interspersed_args": False})(launch)
    return typer.main.get_command(app)


class SubmitCommand(ScriptCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own, theirs = options_of(self.get_params(ctx)), options_of(_launch_command().params)
        options, rest = leading_options(args, theirs | own)
        kept, ctx.meta[LAUNCH_WORDS] = [], []
        for name, words in options:
            if name in theirs and name not in own:
                long_name = theirs[name].opts[-1]
                value = (
                    words[-1] if len(words) > 1 else words[0].removeprefix(name).removeprefix("=")
                )
                ctx.meta[LAUNCH_WORDS].append(
                    name if theirs[name].is_flag else f"{long_name}={value}"
                )
            else:
                kept += words
        try:
            return super().parse_args(ctx, [*kept, *rest])
        except typer.TyperException:
            if unknown := [name for name, _ in options if name not in theirs | own]:
                raise UsageError(_no_such_option(unknown[0], [*theirs, *own])) from None
            raise


def _no_such_option(typed: str, known: list[str]) -> str:
    close = difflib.get_close_matches(typed, known, n=1)
    hint = f"did you mean {close[0]}?" if close else "sbatch's own go after --sbatch"
    return f"no such option: {typed}; {hint}"


def settings_of(context: typer.Context, profile: str | None) -> tuple[dict[str, Any], list[str]]:
    """The values of submit's options, and the words for `resil launch`. The command line wins."""
    from resil.slurm._settings import find_settings

    own, theirs = (
        {str(each.name): each for each in command.params if isinstance(each, TyperOption)}
        for command in (context.command, _launch_command())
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
            words += [option.opts[-1]] * value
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
    pairs = (each.partition("=") for each in given.get("sbatch", ()))
    given["sbatch"] = {key: value if equals else True for key, equals, value in pairs}
    return given, [*words, *context.meta[LAUNCH_WORDS]]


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


def check_launch_words(words: list[str], script: str) -> None:
    """So that a mistake shows now, and not after hours in the queue."""
    module, colon, _ = script.partition(":")
    target = (
        ["-m", module]
        if colon and not os.path.exists(script) and "--no-python" not in words
        else [script]
    )
    _launch_command().main([CHECK_ONLY, *words, *target], "resil submit", standalone_mode=False)
