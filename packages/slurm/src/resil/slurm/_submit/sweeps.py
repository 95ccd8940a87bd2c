"""Expand --sweep and --grid into the arguments of each experiment."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from itertools import product, takewhile
from pathlib import Path

from resil.core import UsageError
from resil.slurm._shell import ContinuedError, shell_words

MOST_EXPERIMENTS = 10_000
_LARGEST_GRID_BYTES = 10 << 20
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_A_WHOLE_COMMAND = re.compile(r"(\$|(\S*/)?python[\d.]*|torchrun|resil|srun|sbatch) \S")


def expand(sweeps: Sequence[str], grid: Path | None, script: str = "") -> list[list[str]]:
    """Combine each row of the grid with each combination of the sweeps' values."""
    keys = [sweep.partition("=")[0] for sweep in sweeps]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise UsageError(f"--sweep names {twice[0]} twice; give all of its values in one")
    axes: list[list[list[str]]] = [_read_grid(grid, Path(script).name) if grid else [[]]]
    axes += [[[word] for word in _axis(sweep)] for sweep in sweeps]
    if (count := math.prod(map(len, axes))) > MOST_EXPERIMENTS:
        limit = f"the limit is {MOST_EXPERIMENTS:,}"
        raise UsageError(f"that is {count:,} experiments, and {limit}; sweep fewer")
    return [[word for words in choice for word in words] for choice in product(*axes)]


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


def _read_grid(path: Path, script: str) -> list[list[str]]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_GRID_BYTES + 1)
        if len(data) > _LARGEST_GRID_BYTES:
            raise ValueError("it is over 10 MB")
        text = data.decode(json.detect_encoding(data))
        if "\0" in text:
            raise ValueError("it is not text")
        if path.suffix.lower() in (".yaml", ".yml", ".toml", ".csv", ".tsv", ".py"):
            raise ValueError(f"resil does not read {path.suffix}")
        if path.suffix.lower() == ".json" or text.lstrip().startswith(("[", "{")):
            # Numbers stay as they were typed: 1e-3 and 0.001 are two signatures.
            rows = _from_json(json.loads(text, parse_float=str, parse_int=str))
        else:
            rows = list(_from_lines(text, script))
        if not rows:
            raise ValueError("it lists no experiment")
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(
            f"--grid {path}: {getattr(error, 'strerror', error)}; it takes a line of arguments for "
            "each experiment, or a JSON list"
        ) from None
    return rows


def _from_lines(text: str, script: str) -> Iterator[list[str]]:
    begun = ""
    for number, line in enumerate(text.splitlines(), 1):
        if begun and line.lstrip().startswith("#"):
            raise ValueError(f"line {number}: a comment would end the line that goes on to it")
        try:
            words, begun = _from_line(number, begun + line.rstrip()), ""
        except ContinuedError:
            begun += line.rstrip()[:-1]
            continue
        lead = takewhile(lambda word: not word.startswith("-"), words)
        names_script = script.endswith(".py") and any(Path(word).name == script for word in lead)
        if names_script or _A_WHOLE_COMMAND.match(" ".join(words[:2])):
            raise ValueError(f"line {number}: it begins with {words[0]}; keep only the arguments")
        if words:
            yield words
    if begun:
        raise ValueError("the last line ends in a backslash")


def _from_line(number: int, line: str) -> list[str]:
    try:
        return shell_words(line)
    except ValueError as error:
        raise type(error)(f"line {number}: {error}") from None


def _from_json(rows: object) -> list[list[str]]:
    if not isinstance(rows, list):
        raise ValueError("it is not a list")
    return [_from_row(number, row) for number, row in enumerate(rows, 1)]


def _from_row(number: int, row: object) -> list[str]:
    if isinstance(row, dict):
        return [f"{key}={_word(value)}" for key, value in row.items()]
    return list(map(_word, row)) if isinstance(row, list) else _from_line(number, _word(row))


def _word(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_word, value))}]"
    if isinstance(value, dict):
        raise ValueError("a value is an object; write its keys out, as in model.lr")
    return value if isinstance(value, str) else json.dumps(value)
