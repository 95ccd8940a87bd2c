"""`resil launch`. The package `launch` declares its options."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from resil.cli._output import show_messages, warn
from resil.core import UsageError
from resil.core.options import Given
from resil.core.system.environment import EXPERIMENT_VARIABLE
from resil.launch.internal import check_runnable, launch_options, with_settings

LIKELY_OURS = {"--auto-resume", "--nproc-per-node", "--max-restarts", "--hang-timeout"}


def launch(script: str, args: list[str], given: Given, _: Given) -> int:
    """Run a training script, and restart it when it fails.

    What follows SCRIPT goes to it. All options of torchrun work too. Repeat those that have "...".
    """
    from resil.launch.internal import controller_for

    show_messages(beside_workers=not given.get("dry_run"))
    given = with_settings(given)
    options = launch_options(given, script, args)
    if EXPERIMENT_VARIABLE not in os.environ:  # `resil submit` has looked at them already.
        check_late_options(script, args, given, LIKELY_OURS)
    controller = controller_for(options.run_mode)(options)
    if given.get("dry_run"):
        print(controller.describe())
        return 0
    return controller.run()


def check_launch(given: Given, script: str, *, is_here: bool = True) -> None:
    """Find a mistake in a later launch now, and not after hours in the queue.

    A program that is not here may be in a container, or belong to another Python.
    """
    options = launch_options(given, script, (), in_allocation=True)
    if "run_mode" in given:  # Importing the launcher would take a tenth of a submission's time.
        from resil.launch.internal import controller_for

        controller_for(options.run_mode)
    if is_here and options.entrypoint and not options.init:  # That may be what fetches it.
        check_runnable(options.entrypoint)


def check_late_options(script: str, args: list[str], given: Given, ours: Collection[str]) -> None:
    """Point out options that seem to be meant for resil, but that come after the script."""
    words = takewhile(lambda word: word != "--", args)
    late = {word.partition("=")[0].replace("_", "-") for word in words}.intersection(ours)
    source = ""
    with suppress(OSError):  # A module or a command has no such file.
        if late and os.path.isfile(script):
            source = Path(script).read_text(errors="replace")
    for flag in sorted(late):
        name = flag[2:].replace("-", "_")
        is_the_scripts = re.search(rf"""(["']-*|--){name.replace("_", "[-_]")}\b""", source)
        if name in given or is_the_scripts:
            continue
        if flag == "--auto-resume":
            raise UsageError(
                f"{flag} after {script} goes to the script, and would protect nothing; put it "
                "before the script. If it is the script's own, put --no-auto-resume there"
            )
        warn(f"{flag} goes to the script; if it is meant for resil, put it before {script}")


def take_script_kind(given: Given) -> list[str]:
    """Remove `-m` and `--no-python`, which go with the script's name, and return them as words."""
    kinds = {"module": "-m", "no_python": "--no-python"}
    return [word for name, word in kinds.items() if given.pop(name, False)]
