"""Tell `resil launch` that the work is going on. Under any other launcher these do nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

from resil.core import parse_duration
from resil.core.ipc.link import launcher_link
from resil.core.text import Duration


def heartbeat() -> None:
    """Mark progress in a loop that steps no optimizer, such as an evaluation."""
    if link := launcher_link():
        link.counters.beat()


@contextmanager
def section(name: str, timeout: Duration) -> Iterator[None]:
    """Give a stretch of code, such as a save, a limit of its own in place of `--hang-timeout`.

    The other ranks may wait for it meanwhile. It is a context manager and a decorator.
    """
    limit_s = parse_duration(timeout)
    if link := launcher_link():
        with link.counters.in_section(name, limit_s):
            yield
    else:
        yield
