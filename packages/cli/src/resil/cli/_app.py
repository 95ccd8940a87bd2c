import io
import os
import sys
from typing import Annotated, Any, NoReturn

import typer

from resil.cli._checkpoints import checkpoints
from resil.cli._clean import clean
from resil.cli._doctor import doctor
from resil.cli._drill import GROUP, DrillFlags, drill
from resil.cli._experiments import cancel, logs
from resil.cli._hangs import stacks, timer_server
from resil.cli._launch import launch
from resil.cli._output import warn
from resil.cli._report import report
from resil.cli._script_command import add_script_command
from resil.cli._status import status
from resil.cli._submit import RETRY_GROUPS, RetryFlags, retry, submit
from resil.core import ExitStatus, ResilError, UsageError
from resil.core.options import options_of
from resil.launch import internal as launching
from resil.launch.internal import LAUNCH_OPTIONS
from resil.slurm import SlurmConfig
from resil.slurm import internal as submitting

# This is Click's ClickException, of which newer Typers have a private copy.
_COMMAND_LINE_ERROR: Any = next(
    kind for kind in reversed(typer.BadParameter.__mro__) if hasattr(kind, "format_message")
)

# The help is plain, since rendering it with rich takes longer than all the rest of `resil --help`.
app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
add_script_command(app, launch, launching.GROUPS, LAUNCH_OPTIONS, {})
add_script_command(app, submit, submitting.GROUPS, submitting.SUBMIT_OPTIONS, LAUNCH_OPTIONS)
app.command()(status)
app.command()(logs)
app.command()(cancel)
_CHANGES = {name: option for name, option in LAUNCH_OPTIONS.items() if option.storable}
_CHANGES |= {"resume_anyway": LAUNCH_OPTIONS["resume_anyway"], **options_of(SlurmConfig)}
add_script_command(app, retry, RETRY_GROUPS, options_of(RetryFlags), _CHANGES, takes_ids=True)
app.command()(clean)
add_script_command(app, drill, [GROUP], options_of(DrillFlags), LAUNCH_OPTIONS)
app.command()(doctor)
app.command()(report)
app.command()(checkpoints)
app.command()(stacks)
app.command()(timer_server)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"resil {version('resil')}")
        raise typer.Exit


@app.callback()
def _resil(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_show_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """Keep PyTorch training alive through crashes, hangs and preemptions."""


def main() -> NoReturn:
    _fill_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Any locale must take a user's text.
    try:
        exit_status = app(sys.argv[1:] or ["--help"], prog_name="resil", standalone_mode=False)
    except _COMMAND_LINE_ERROR as error:
        _fail(error.format_message(), error.exit_code)
    except ResilError as error:
        _fail(str(error), ExitStatus.USAGE if isinstance(error, UsageError) else 1)
    sys.exit(exit_status)


def _fail(message: str, status: int) -> NoReturn:
    warn(message)
    sys.exit(status)


def _fill_closed_streams() -> None:
    """Open closed standard streams, or the first file that we open would be taken for one."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
