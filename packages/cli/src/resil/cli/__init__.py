"""The `resil` command. It only parses options, calls the other packages and prints."""

import os
from typing import NoReturn

__all__ = ["main"]


def main() -> NoReturn:
    if os.getpid() == 1:  # This comes before the slow imports, in which a signal would be lost.
        from resil.cli._init import stay_behind_as_init

        stay_behind_as_init()
    from resil.cli import _app

    _app.main()
