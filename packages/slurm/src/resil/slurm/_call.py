"""Call the function that an experiment names."""

import importlib
import pkgutil
import re
import sys
from operator import attrgetter

from resil.slurm._state.results import forget_result, from_literal, store_result


def _call_with_literals(name: str, words: list[str]) -> None:
    """This is an `Executor`'s call. A script's name need not suit `pkgutil.resolve_name`."""
    module, _, qualified = name.partition(":")
    function = attrgetter(qualified)(importlib.import_module(module))
    pairs = [re.fullmatch(r"(\w+)=(.*)", word) for word in words]
    args = [from_literal(word) for word, pair in zip(words, pairs, strict=True) if not pair]
    forget_result()
    store_result(function(*args, **{pair[1]: from_literal(pair[2]) for pair in pairs if pair}))


if __name__ == "__main__":
    del sys.argv[0]
    if sys.argv[0] == "--call":
        _, name, *words = sys.argv
        sys.argv[:] = [name]
        _call_with_literals(name, words)
    else:  # It runs as a console script would: with no arguments, and the rest in `sys.argv`.
        result = pkgutil.resolve_name(sys.argv[0])()
        sys.exit(result if type(result) is int else 0)
