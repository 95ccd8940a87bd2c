"""A short loop before a CUDA graph's capture is a warm-up. It counts as part of the set-up.

A resume skips a loop that has ended. But a capture fails unless its kernels have run before.
"""

from resil.checkpoint import list_checkpoints
from resil.core.ipc.remarks import optional_work
from resil.core.storage.stores import Location, names_in, remove, write_whole

MOST_WARM_UP_STEPS = 100
_MARK = ".warm-up"


def mark_as_warm_up(loop_folder: Location) -> None:
    with optional_work("cannot note the warm-up of a CUDA graph, so a resume may skip it"):
        write_whole(loop_folder / _MARK, b"This loop runs again at each start.\n")
        for checkpoint in list_checkpoints(loop_folder):
            remove(checkpoint.path)


def is_warm_up(loop_folder: Location) -> bool:
    return _MARK in names_in(loop_folder)
