"""torchrun's options that mean less, or nothing, under resil."""

import logging
import signal

from resil.cli import _values

_log = logging.getLogger("resil.cli")


def ignore(why: str, **given: object) -> None:
    """Say once that these options, where they were given, change nothing."""
    for name, value in given.items():
        if value:
            _log.warning("--%s has no effect: %s", name.replace("_", "-"), why)


def stop_signals(text: str | None) -> list[int]:
    signals = _values.signals("--signals-to-handle", text)
    usual = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
    if left_out := [each.name for each in usual if signals and each not in signals]:
        _log.warning("--signals-to-handle only adds: resil still handles %s", ", ".join(left_out))
    return signals
