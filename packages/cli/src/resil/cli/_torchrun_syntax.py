"""Read a command line as torchrun's argparse does, and show its many options in groups."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperOption

SCRIPT_SETTINGS = {"allow_interspersed_args": False}


class ScriptCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options, rest = leading_options(args, options_of(self.get_params(ctx)))
        return super().parse_args(ctx, [*(word for _, words in options for word in words), *rest])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", "SCRIPT", "[ARGS]..."]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups = defaultdict(list)
        for option in self.get_params(ctx):
            if isinstance(option, TyperOption) and option.rich_help_panel and not option.hidden:
                value = "" if option.is_flag else f" {option.metavar}"
                names = ", ".join(option.opts)
                names = names.replace("--", "--[no-]") if option.secondary_opts else names
                groups[option.rich_help_panel].append((names + value, option.help))
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def options_of(parameters: Iterable[object]) -> dict[str, TyperOption]:
    options = (each for each in parameters if isinstance(each, TyperOption))
    return {name: option for option in options for name in (*option.opts, *option.secondary_opts)}


def leading_options(
    args: list[str], options: dict[str, TyperOption]
) -> tuple[list[tuple[str, list[str]]], list[str]]:
    """Each option before the script, by its full name and with its words; and the rest.

    It accepts `--nproc_per_node`, `--nnode` and `-r=3`.
    """
    found, index = [], 0
    while index < len(args) and args[index].startswith("-") and args[index] != "--":
        typed, equals, value = args[index].partition("=")
        name, words = _full_name(typed.replace("_", "-"), options), [args[index]]
        if name in options:
            words = [f"{name}{equals if name.startswith('--') else ''}{value}"]
            if not equals and not options[name].is_flag:
                words += args[index + 1 : index + 2]
        found.append((name, words))
        index += len(words)
    return found, args[index:]


def _full_name(typed: str, options: dict[str, TyperOption]) -> str:
    """Only torchrun's options can be cut short, so that a new one of ours breaks no command."""
    if typed in options or not typed.startswith("--"):
        return typed
    matches = [name for name, option in options.items() if name.startswith(typed) and option.envvar]
    return matches[0] if len(matches) == 1 else typed
