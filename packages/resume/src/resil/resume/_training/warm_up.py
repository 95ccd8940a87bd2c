"""A short loop before the capture of a training step is a warm-up, and so part of the set-up.

A resume skips a loop that has ended. But a capture fails unless its kernels have run before.
"""

import time

from resil.checkpoint import list_checkpoints
from resil.core.ipc.remarks import log_once, optional_work
from resil.core.storage.stores import Location, names_in, remove, write_whole

_MOST_STEPS, _MOST_SECONDS = 100, 120.0
_MARK = ".warm-up"


def could_be_a_warm_up(steps: int, made_here: int, began_at: float) -> bool:
    """An earlier attempt may have made some of the steps. Repeating them all must be cheap."""
    seconds = time.monotonic() - began_at
    return steps <= _MOST_STEPS and seconds * steps <= _MOST_SECONDS * made_here


def mark_as_warm_up(loop_folder: Location) -> None:
    log_once("the loop before this CUDA graph is taken for its warm-up, and runs at each start")
    with optional_work("cannot note the warm-up of a CUDA graph, so a resume may skip it"):
        write_whole(loop_folder / _MARK, b"This loop runs again at each start.\n")
        for checkpoint in list_checkpoints(loop_folder):
            remove(checkpoint.path)


def is_warm_up(loop_folder: Location) -> bool:
    return _MARK in names_in(loop_folder)
