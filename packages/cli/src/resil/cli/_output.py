"""What the commands print: messages, warnings and tables."""

import logging
import sys
from collections.abc import Sequence

from resil import launch
from resil.core.masking import mask_urls

_log = logging.getLogger("resil")


def show_messages(*, beside_workers: bool = False) -> None:
    """Show what the libraries have to say. Beside workers, that must never block the caller."""
    handler = launch.ConsoleHandler() if beside_workers else logging.StreamHandler()
    handler.setFormatter(None if beside_workers else logging.Formatter("[resil] %(message)s"))
    handler.setLevel(logging.INFO)
    _log.setLevel(logging.DEBUG)  # The files that the libraries keep get the details too.
    _log.addHandler(handler)


def warn(text: str) -> None:
    for handler in _log.handlers:  # Earlier messages may still be waiting to be written.
        handler.flush()
    print(f"resil: {mask_urls(text)}", file=sys.stderr)


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print plain columns, which suit grep as well as a terminal. Control characters are shown."""
    lines = [list(map(printable, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))
