"""What a worker tells the user. A launcher says it once for all ranks, and puts it in its log."""

import logging
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from resil.core.ipc.link import launcher_link, record_event
from resil.core.system.environment import STRICT_VARIABLE

_log = logging.getLogger("resil.core")

_LONGEST_TRACEBACK = 6000  # A report to the launcher is one packet.
_reported_losses: set[str] = set()
_topics_logged: set[str] = set()  # With no launcher, this process leaves out the repeats itself.


def log_once(text: str, topic: str | None = None) -> None:
    """Of the texts with one `topic`, only the first is shown."""
    if link := launcher_link():
        link.send("remark", text=text, topic=topic)
    elif (topic or text) not in _topics_logged:
        _topics_logged.add(topic or text)
        _log.warning("%s", text)


@contextmanager
def optional_work(loss: str) -> Iterator[None]:
    """Let the script go on if the block fails, and say once what is lost by that.

    This is for work beside the training that calls code whose errors cannot be listed, such as a
    user's optimizer or a private part of torch.
    """
    try:
        yield
    except Exception as error:
        if os.environ.get(STRICT_VARIABLE):
            raise
        if loss not in _reported_losses:
            _reported_losses.add(loss)
            reason = str(error).partition("\n")[0][:200]
            log_once(f"{loss} ({type(error).__name__}: {reason})")


def report_unprotected(
    problem: str, error: BaseException | None = None, *, is_lasting: bool = False
) -> None:
    """It reaches the console, the report, `resil status` and `--notify`."""
    if not launcher_link():
        _log.error("%s", problem)
    trace = "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:] if error else ""
    record_event("unprotected", problem=problem, traceback=trace, is_lasting=is_lasting)
