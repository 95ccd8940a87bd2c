"""`resil launch`. Its options are declared in `resil.launch._spec`."""

from resil.cli._output import show_messages
from resil.core.options import Given
from resil.launch._spec.entrypoint import check_runnable
from resil.launch._spec.flags import launch_options, with_settings


def launch(script: str, args: list[str], given: Given, _: Given) -> int:
    """Run a training script, and restart it when it fails.

    Everything after SCRIPT goes to the script. Every option of torchrun is accepted, including
    those that are not listed here. An option whose value ends in ... can be repeated.
    """
    from resil.launch._controllers.modes import controller_for

    show_messages(beside_workers=not given.get("dry_run"))
    options = launch_options(with_settings(given), script, args)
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
        from resil.launch._controllers.modes import controller_for

        controller_for(options.run_mode)
    if is_here and options.entrypoint and not options.init:  # That may be what fetches it.
        check_runnable(options.entrypoint)


def take_script_kind(given: Given) -> list[str]:
    """Remove `-m` and `--no-python`, which go with the script's name, and return them as words."""
    kinds = {"module": "-m", "no_python": "--no-python"}
    return [word for name, word in kinds.items() if given.pop(name, False)]
