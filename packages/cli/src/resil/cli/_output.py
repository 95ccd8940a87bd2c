"""What the commands print: messages, warnings and tables."""

import logging
import sys
from collections.abc import Sequence


def show_messages() -> None:
    """Show what the libraries have to say. The files that they keep get the details too."""
    from resil.launch import ConsoleHandler

    logger = logging.getLogger("resil")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(ConsoleHandler(logging.INFO))


def warn(text: str) -> None:
    print(f"resil: {text}", file=sys.stderr)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print plain columns, which suit grep as well as a terminal. Control characters are shown."""
    lines = [header, *([c if c.isprintable() else repr(c)[1:-1] for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))
