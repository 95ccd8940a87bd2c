"""Call the function that an experiment names."""

import importlib
import pkgutil
import sys
from operator import attrgetter

from resil.slurm._state.results import call_arguments, set_result_aside, store_result


def _call_with_literals(name: str, words: list[str]) -> None:
    """This is an `Executor`'s call. A script's name need not suit `pkgutil.resolve_name`."""
    module, _, qualified = name.partition(":")
    function = attrgetter(qualified)(importlib.import_module(module))
    args, kwargs = call_arguments(words)
    set_result_aside()
    store_result(function(*args, **kwargs))


if __name__ == "__main__":
    del sys.argv[0]
    if sys.argv[0] == "--call":
        _, name, *words = sys.argv
        sys.argv[:] = [name]
        _call_with_literals(name, words)
    else:  # It runs as a console script would: with no arguments, and the rest in `sys.argv`.
        result = pkgutil.resolve_name(sys.argv[0])()
        sys.exit(result if type(result) is int else 0)
