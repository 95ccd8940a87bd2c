"""Build a command that runs a script from declared options, and parse it as torchrun would."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from resil.cli._output import warn
from resil.core import UsageError
from resil.core.options import Given, Option
from resil.slurm.internal import sbatch_name_of, sbatch_option_at, take_as_resils

# It gets the script, the script's arguments, its own options, and those for `resil launch`.
Handler = Callable[[str, list[str], Given, Given], int]

_IN_PLACE_OF_ACCELERATES = {
    "--num-processes": "give the number for each machine as --nproc-per-node",
    "--multi-gpu": "use --nproc-per-node gpu",
    "--num-machines": "use --nnodes",
    "--machine-rank": "use --node-rank",
    "--main-process-ip": "use --master-addr",
    "--main-process-port": "use --master-port",
    "--mixed-precision": "set the variable ACCELERATE_MIXED_PRECISION",
    "--cpu": "set the variable ACCELERATE_USE_CPU=true",
    "--config-file": "see docs/guides/accelerate.md",
}


def add_script_command(
    app: typer.Typer,
    handler: Handler,
    groups: Sequence[str],
    own: Mapping[str, Option],
    passed_on: Mapping[str, Option],
    *,
    takes_ids: bool = False,
) -> None:
    """With `takes_ids` there is no script, and the handler gets the ids as its arguments."""
    options = {**passed_on, **own}

    def command(args: list[str] | None, script: str = "", **values: Any) -> int:
        given = {name: value for name, value in values.items() if value is not None}
        ours = {name: given.pop(name) for name in own if name in given}
        return handler(script, args or [], ours, given)

    class Command(TyperCommand):
        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            if not ctx.resilient_parsing:
                args = _spelt_out(args, options, ctx.info_name, takes_ids)
            return super().parse_args(ctx, args)

        def collect_usage_pieces(self, ctx: Any) -> list[str]:
            return ["[OPTIONS]", *(["[ID]..."] if takes_ids else ["SCRIPT", "[ARGS]..."])]

        def format_options(self, ctx: Any, formatter: Any) -> None:
            for group in groups:
                with formatter.section(group):
                    listed = (option for option in own.values() if option.group == group)
                    formatter.write_dl([(o.usage.replace(" --", ", --"), o.help) for o in listed])

    # Typer reads a command's options from its signature.
    script = _parameter("script", str, typer.Argument(metavar="SCRIPT"), Parameter.empty)
    args = _parameter("args", list[str] | None, typer.Argument(metavar="ARGS"))
    flags = (_as_parameter(option, is_own=name in own) for name, option in options.items())
    operands = [args] if takes_ids else [script, args]
    command.__signature__ = Signature([*operands, *flags])  # type: ignore[attr-defined]
    command.__annotations__ = {}
    settings = {"allow_interspersed_args": takes_ids}
    app.command(handler.__name__, cls=Command, help=handler.__doc__, context_settings=settings)(
        command
    )


def _parameter(name: str, kind: Any, info: Any, default: Any = None) -> Parameter:
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info]
    )


def _as_parameter(option: Option, is_own: bool) -> Parameter:
    kind = bool if option.is_switch else list[str] if option.is_repeatable else str
    flags = [word for word in option.usage.split() if word.startswith("-")]
    if "[no-]" in option.usage:
        flags = [f"{option.flag}/--no-{option.flag[2:]}"]
    variable = f"PET_{option.name.upper()}" if option.torchrun and is_own else None
    info = typer.Option(*flags, envvar=variable, help=option.help, hidden=not option.group)
    return _parameter(option.name, kind | None, info)


def _spelt_out(
    args: list[str], options: Mapping[str, Option], command: str, takes_ids: bool
) -> list[str]:
    """Spell out forms such as `--nproc_per_node`, `--nnode` and `-r=3` before the script."""
    by_flag: dict[str, Option | None] = {"-h": None, "--help": None}
    for known in options.values():
        spellings = known.usage.replace("[no-]", "no-").split()
        by_flag |= {word: known for word in (known.flag, *spellings) if word.startswith("-")}
    words, rest = [], list(args)
    while rest and (takes_ids or rest[0].startswith("-")) and rest[0] != "--":
        if not rest[0].startswith("-"):
            words.append(rest.pop(0))
            continue
        if "sbatch" in options and (name := sbatch_option_at(rest, by_flag, warn)):
            words += take_as_resils(name, rest)
            continue
        typed, equals, value = (word := rest.pop(0)).partition("=")
        flag = typed.replace("_", "-")
        # Only torchrun's options can be cut short, so that a new one of ours breaks no command.
        longer = [f for f, o in by_flag.items() if f.startswith(flag) and o and o.torchrun]
        flag = longer[0] if flag not in by_flag and len(longer) == 1 else flag
        if flag in by_flag:
            words.append(f"{flag}{equals if flag.startswith('--') else ''}{value}")
            if (option := by_flag[flag]) and not option.is_switch and not equals and rest:
                words.append(rest.pop(0))
        elif flag.startswith("--"):
            raise UsageError(f"no such option: {flag}; {_hint_for(flag, list(by_flag), command)}")
        else:
            words.append(word)
    return [*words, *rest]


def _hint_for(flag: str, known: list[str], command: str) -> str:
    if flag in _IN_PLACE_OF_ACCELERATES:
        return f"in place of accelerate's option, {_IN_PLACE_OF_ACCELERATES[flag]}"
    # With their dashes or a lower cutoff, --gres would be taken for --grace.
    names = [option[2:] for option in known if option.startswith("--")]
    close = difflib.get_close_matches(flag[2:], names, n=1, cutoff=0.8)
    close += [name for name in names if name.startswith(flag[2:])]
    if close:
        return f"did you mean --{close[0]}?"
    if sbatch_name_of(flag):
        return "that is sbatch's, so use resil submit"
    return f"see resil {command} --help"
