"""The `resil` command. It only parses options, calls the other packages and prints."""

from resil.cli._app import main

__all__ = ["main"]
