"""Plain values as Python literals, which unlike pickles run no code when they are read."""

import ast
import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from resil.core import ResilError, UsageError
from resil.core.records.checks import DamagedRecordError
from resil.core.system.environment import RUN_DIR_VARIABLE
from resil.slurm._state.stored import FORMAT_VERSION, read_stored, reason_of, write_stored

_FILE = "result.json"
_LONGEST_RESULT = 1_000_000
_SINGLE = (type(None), bool, int, float, str, bytes)


class NoResultError(ResilError):
    """The job has completed, but has left no value."""


class _Result(Struct, kw_only=True, omit_defaults=True):
    version: int
    value: str = ""
    problem: str = ""  # This says why there is no value.


def to_literal(value: object, what: str, longest: int) -> str:
    """Raises UsageError, which begins with `what`, if the value would not come back as it is."""
    try:
        text = repr(_plain(value, what))
        if len(text) > longest:
            raise ValueError
        from_literal(text)
    except UsageError:
        raise
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        limit = f"the limit is {longest:,} characters"
        raise UsageError(f"{what} is too large or deep, as {limit}; put it in a file") from None
    return text


def from_literal(text: str) -> Any:
    return ast.literal_eval(_NonFinite().visit(ast.parse(text, mode="eval")))


def call_arguments(words: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """Return the positional and the named arguments of an `Executor`'s call."""
    args, kwargs = [], {}
    for word in words:
        if pair := re.fullmatch(r"(\w+)=(.*)", word):
            kwargs[pair[1]] = from_literal(pair[2])
        else:
            args.append(from_literal(word))
    return args, kwargs


def _as_builtin(value: object) -> object:
    """A result has cost too much to refuse because it is a defaultdict or a named tuple."""
    if isinstance(value, Mapping):
        return {key: _as_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_as_builtin, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _plain(value: Any, what: str) -> object:
    if type(value) in _SINGLE:
        return value
    if type(value) in (list, tuple):
        return type(value)(_plain(item, what) for item in value)
    if type(value) is dict:
        return {_plain(key, what): _plain(item, what) for key, item in value.items()}
    if getattr(value, "shape", None) == () and hasattr(value, "item"):  # numpy's or torch's
        return _plain(value.item(), what)
    raise UsageError(
        f"{what} holds a {type(value).__name__}, and nothing is pickled; use numbers, strings, "
        "bytes, None, lists, tuples and dicts"
    )


class _NonFinite(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        value = {"nan": math.nan, "inf": math.inf}.get(node.id)
        return node if value is None else ast.Constant(value)


def set_result_aside() -> None:
    """An earlier run's result must not pass for this one's."""
    if (file := _own_file()) and file.exists():
        when = time.strftime("%Y%m%d-%H%M%S")
        file.rename(file.with_name(f"result.{when}-{os.urandom(2).hex()}.json"))


def store_result(value: object) -> None:
    """A value that cannot be stored is no failure, as a restart would only do the work again."""
    if file := _own_file():
        result = _Result(version=FORMAT_VERSION)
        try:
            result.value = to_literal(_as_builtin(value), "its result", _LONGEST_RESULT)
        except (UsageError, RecursionError) as error:
            result.problem = str(error)
        write_stored(file, result)


def _own_file() -> Path | None:
    """Every rank makes the call, and the result is that of rank 0."""
    is_first = os.environ.get("RANK", "0") == "0"
    return Path(os.environ[RUN_DIR_VARIABLE], _FILE) if is_first else None


def read_result(folder: Path) -> Any:
    path = folder / _FILE
    try:
        result = read_stored(path, _Result)
        if result.problem:
            raise NoResultError(result.problem)
        return from_literal(result.value)
    except FileNotFoundError:
        raise NoResultError("it exited before it returned a result") from None
    except (OSError, DamagedRecordError) as error:
        raise NoResultError(f"{path} cannot be read ({reason_of(error)})") from None
    except (ValueError, SyntaxError):  # Version 1 has no check.
        raise NoResultError(f"{path} cannot be read (its value is damaged)") from None
