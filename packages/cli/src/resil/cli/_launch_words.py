"""For the commands that take the options of `resil launch` too, and pass them on."""

import difflib
from functools import cache
from typing import Any

import typer.main

from resil.cli._launch import CHECK_ONLY, launch
from resil.cli._torchrun_syntax import SCRIPT_SETTINGS, ScriptCommand, leading_options, options_of
from resil.core import UsageError

_WORDS = "resil.launch_words"
_LEADS = {"--module": "-m", "--no-python": "--no-python"}


@cache
def launch_command() -> Any:
    app = typer.Typer(add_completion=False)
    app.command(cls=ScriptCommand, context_settings=SCRIPT_SETTINGS)(launch)
    return typer.main.get_command(app)


class LaunchingCommand(ScriptCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own, theirs = options_of(self.get_params(ctx)), options_of(launch_command().params)
        options, rest = leading_options(args, theirs | own)
        kept, ctx.meta[_WORDS] = [], []
        for name, words in options:
            if name in own:
                kept += words
            elif name in theirs:
                value = (
                    words[-1] if len(words) > 1 else words[0].removeprefix(name).removeprefix("=")
                )
                flag = name if name in theirs[name].secondary_opts else theirs[name].opts[-1]
                ctx.meta[_WORDS].append(flag if theirs[name].is_flag else f"{flag}={value}")
            elif not ctx.resilient_parsing:
                close = difflib.get_close_matches(name, [*theirs, *own], n=1)
                hint = f"did you mean {close[0]}?" if close else f"see resil {ctx.info_name} --help"
                raise UsageError(f"no such option: {name}; {hint}")
        return super().parse_args(ctx, [*kept, *rest])


def launch_words_of(context: typer.Context) -> tuple[list[str], list[str]]:
    """The options; and `-m` or `--no-python`, which say what the script is."""
    words: list[str] = context.meta[_WORDS]
    return [w for w in words if w not in _LEADS], [_LEADS[w] for w in _LEADS if w in words]


def check_launch_words(words: list[str], target: list[str]) -> None:
    """So that a mistake shows now, and not after hours in the queue."""
    launch_command().main([CHECK_ONLY, *words, *target], "resil launch", standalone_mode=False)
