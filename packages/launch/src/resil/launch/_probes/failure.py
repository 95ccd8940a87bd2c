"""Report the exception that ends a worker, and keep resil's frames out of its traceback."""

import contextlib
import sys
import time
import traceback
from types import TracebackType

from resil.core import ExitStatus
from resil.core.ipc.link import Link
from resil.core.system.gpu import own_gpu_uuid
from resil.core.text import users_frame, without_our_frames

_LONGEST_MESSAGE, _LONGEST_TRACEBACK = 2000, 6000


def report(link: Link, error: BaseException, *, before_script: bool) -> None:
    """Tell the launcher at once. Exit handlers may take long, and the victims will not wait."""
    returncode = ExitStatus.USAGE.value if is_a_refusal(error) else 1
    if isinstance(error, SystemExit):
        returncode = error.code & 0xFF if isinstance(error.code, int) else 1
        if error.code is None or returncode == 0:
            return
        error = error.__context__ or error  # Hydra and others catch, print and exit.
    frames = traceback.extract_tb(without_our_frames(error.__traceback__))
    place = users_frame([(f.filename, f.lineno or 0, f.name) for f in frames])
    message = traceback.format_exception_only(error)[-1].partition(":")[2].strip()
    if isinstance(error, SyntaxError) and error.filename:
        place = (error.filename, error.lineno or 0, "<module>")
    else:
        # If its __str__ is broken, the message that `traceback` has made already says so.
        with contextlib.suppress(Exception):
            message = str(error)
    lines = traceback.format_exception(type(error), error, without_our_frames(error.__traceback__))
    link.send(
        "raised",
        at=time.monotonic(),
        type=type(error).__name__,
        message=message[:_LONGEST_MESSAGE],
        traceback="".join(line[:_LONGEST_MESSAGE] for line in lines)[-_LONGEST_TRACEBACK:],
        place=place,
        returncode=returncode,
        before_script=before_script,
        gpu=own_gpu_uuid(),
    )


def is_a_refusal(error: BaseException) -> bool:
    """It goes by name, since the launcher does not import the package that raises it."""
    return type(error).__name__ == "ResumeError"


def hide_our_frames_when_printed() -> None:
    """Leave the printing, the exit handlers and the exit status to the interpreter itself."""
    scripts_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, tb: TracebackType | None) -> None:
        sys.excepthook = scripts_hook
        sys.last_traceback = error.__traceback__ = without_our_frames(tb)
        scripts_hook(kind, error, error.__traceback__)

    sys.excepthook = hook
