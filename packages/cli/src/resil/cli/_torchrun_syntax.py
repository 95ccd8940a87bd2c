"""Read a command line as torchrun's argparse does, and show its many options in groups."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperOption


class ScriptCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Accept `--nproc_per_node`, `--nnode` and `-r=3`, up to the script's name."""
        options = {
            spelling: option
            for option in self.get_params(ctx)
            if isinstance(option, TyperOption)
            for spelling in option.opts
        }
        args, index = list(args), 0
        while index < len(args) and args[index].startswith("-") and args[index] != "--":
            typed, equals, value = args[index].partition("=")
            name = _full_name(typed.replace("_", "-"), options)
            if name in options:
                joint = equals if name.startswith("--") else ""
                args[index] = f"{name}{joint}{value}"
                index += not equals and not options[name].is_flag
            index += 1
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", "SCRIPT", "[ARGS]..."]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups = defaultdict(list)
        for option in self.get_params(ctx):
            if isinstance(option, TyperOption) and option.rich_help_panel and not option.hidden:
                value = "" if option.is_flag else f" {option.metavar}"
                groups[option.rich_help_panel].append((", ".join(option.opts) + value, option.help))
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def _full_name(typed: str, options: dict[str, TyperOption]) -> str:
    """Only torchrun's options can be cut short, so that a new one of ours breaks no command."""
    if typed in options or not typed.startswith("--"):
        return typed
    matches = [name for name, option in options.items() if name.startswith(typed) and option.envvar]
    return matches[0] if len(matches) == 1 else typed
