"""The `resil` command: parse, call, print."""

from resil.cli._app import main

__all__ = ["main"]
