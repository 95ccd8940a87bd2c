"""Tell `resil launch` that work is going on, so it sees no hang. See docs/guides/hangs.md."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from resil.core import parse_duration
from resil.core.ipc.link import launcher_link
from resil.core.text import Duration


def heartbeat() -> None:
    """Mark progress in a loop that steps no optimizer. Without `resil launch` it does nothing."""
    if link := launcher_link():
        link.counters.beat()


@contextmanager
def section(name: str, timeout: Duration) -> Iterator[None]:
    """Give a stretch of code, such as a save, a limit of its own in place of `--hang-timeout`.

    Use it as a context manager or a decorator. The other ranks may wait for this one meanwhile.
    """
    limit_s, link = parse_duration(timeout), launcher_link()
    with link.counters.in_section(name, limit_s) if link else nullcontext():
        yield
