"""A run is finished when its training has ended, and not merely when its script exits 0."""

from resil.core import ExitStatus
from resil.core.ipc.link import launcher_link
from resil.core.ipc.remarks import log_once
from resil.resume._report import describe


class Ending:
    """It follows the latest loop that trains, or the latest call of a framework's Trainer."""

    def __init__(self) -> None:
        self._error: str | None = None

    def note_start(self) -> None:
        _tell_launcher(has_ended=False)

    def note_end(self, error: BaseException | None, *, is_followed: bool = False) -> None:
        """It `is_followed` if an earlier start has got to a later loop."""
        self._error = describe(error) if error and _is_a_failure(error) else None
        _tell_launcher(has_ended=not (error or is_followed))

    def object_to_status_0(self) -> None:
        """A scheduler would take a script that has swallowed its error for a success."""
        if self._error:
            log_once(f"the script exited after an error, so the run is not finished: {self._error}")
            raise SystemExit(ExitStatus.STOPPED.value)


def _is_a_failure(error: BaseException) -> bool:
    """A script may also leave its loop on purpose, as by `EarlyStop` or Optuna's `TrialPruned`."""
    return type(error) is Exception or type(error).__name__.endswith("Error")


def _tell_launcher(*, has_ended: bool) -> None:
    if link := launcher_link():
        link.send("training", has_ended=has_ended)
