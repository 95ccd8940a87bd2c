"""Expand --sweep and --grid into the arguments of each experiment."""

import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from resil.core import UsageError
from resil.slurm._submit.grids import MOST_EXPERIMENTS, KeyedRow, read_grid

_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def expand(sweeps: Sequence[str], grid: Path | None, script: str = "") -> list[list[str]]:
    """Combine each row of the grid with each combination of the sweeps' values."""
    keys = [sweep.partition("=")[0] for sweep in sweeps]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise UsageError(f"--sweep names {twice[0]} twice; give all of its values in one")
    no_grid: list[list[str]] = [KeyedRow() if sweeps else []]
    rows = read_grid(grid, Path(script).name) if grid else no_grid
    axes = list(map(_axis, sweeps))
    if (count := len(rows) * math.prod(map(len, axes))) > MOST_EXPERIMENTS:
        limit = f"the limit is {MOST_EXPERIMENTS:,}"
        raise UsageError(f"that is {count:,} experiments, and {limit}; sweep fewer")
    return [type(row)([*row, *choice]) for row in rows for choice in product(*axes)]


def _axis(sweep: str) -> list[str]:
    key, _, text = sweep.partition("=")
    values, awaited = [""], list[str]()
    for character in text:
        in_quotes = bool(awaited) and awaited[-1] in "'\""
        if character == "," and not awaited:
            values.append("")
            continue
        if awaited and character == awaited[-1]:
            awaited.pop()
        elif not in_quotes and character in _CLOSERS:
            awaited.append(_CLOSERS[character])
        elif not in_quotes and character in "'\"" and not values[-1][-1:].isalnum():
            awaited.append(character)
        values[-1] += character
    if awaited:
        raise UsageError(f"--sweep {sweep[:80]!r} lacks a closing {awaited[-1]}")
    if not key or not all(map(str.strip, values)):
        raise UsageError(f"--sweep takes KEY=VALUE,VALUE, as in lr=1e-3,3e-4, not {sweep[:80]!r}")
    return [f"{key}={value.strip()}" for value in values]
