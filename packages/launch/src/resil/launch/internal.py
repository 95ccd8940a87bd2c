"""What resil's other packages may use of this one, beyond its public names."""

from typing import TYPE_CHECKING

from resil.core.lazy import lazy_exports

if TYPE_CHECKING:
    from resil.launch._controllers.modes import controller_for
    from resil.launch._output.console import console
    from resil.launch._spec.entrypoint import check_runnable
    from resil.launch._spec.flags import LAUNCH_OPTIONS, launch_options, launch_words, with_settings
    from resil.launch._spec.options import GROUPS

# These are imported on first use, so that `resil --help` loads only the options.
_HOMES = {
    "_controllers.modes": "controller_for",
    "_output.console": "console",
    "_spec.entrypoint": "check_runnable",
    "_spec.flags": "LAUNCH_OPTIONS launch_options launch_words with_settings",
    "_spec.options": "GROUPS",
}

__all__ = [
    "GROUPS",
    "LAUNCH_OPTIONS",
    "check_runnable",
    "console",
    "controller_for",
    "launch_options",
    "launch_words",
    "with_settings",
]

__getattr__ = lazy_exports("resil.launch", _HOMES)
