"""What a worker tells the user. A launcher says it once for all ranks, and puts it in its log."""

import logging
import traceback

from resil.core.ipc.link import launcher_link, record_event

_log = logging.getLogger("resil.core")

_LONGEST_TRACEBACK = 6000  # A report to the launcher is one packet.


def log_once(text: str) -> None:
    if link := launcher_link():
        link.send("remark", text=text)
    else:
        _log.warning("%s", text)


def report_unprotected(
    problem: str, error: BaseException | None = None, *, is_lasting: bool = False
) -> None:
    """It reaches the console, the report, `resil status` and `--notify`."""
    if not launcher_link():
        _log.error("%s", problem)
    trace = "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:] if error else ""
    record_event("unprotected", problem=problem, traceback=trace, is_lasting=is_lasting)
