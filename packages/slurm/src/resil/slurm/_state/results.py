"""Plain values as Python literals, which unlike pickles run no code when they are read."""

import ast
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from resil.core import ResilError, UsageError
from resil.core.environment import RUN_DIR_VARIABLE
from resil.core.files import replacing

FORMAT_VERSION = 1
_FILE = "result.json"
_LONGEST_RESULT = 1_000_000
_SINGLE = (type(None), bool, int, float, str, bytes)


class NoResultError(ResilError):
    """The job has completed, but has left no value."""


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


def _as_builtin(value: Any) -> object:
    """A result has cost too much to refuse because it is a defaultdict or a named tuple."""
    if isinstance(value, Mapping):
        return {key: _as_builtin(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_as_builtin, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _plain(value: Any, what: str) -> object:
    if type(value) in _SINGLE:
        return value
    if type(value) in (list, tuple):
        return type(value)(_plain(each, what) for each in value)
    if type(value) is dict:
        return {_plain(key, what): _plain(each, what) for key, each in value.items()}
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


def forget_result() -> None:
    if file := _own_file():
        file.unlink(missing_ok=True)


def store_result(value: object) -> None:
    """A value that cannot be stored is no failure, as a restart would only do the work again."""
    if file := _own_file():
        try:
            stored = {"value": to_literal(_as_builtin(value), "its result", _LONGEST_RESULT)}
        except (UsageError, RecursionError) as error:
            stored = {"problem": str(error)}
        with replacing(file) as draft:
            draft.write_text(json.dumps({"version": FORMAT_VERSION, **stored}))


def _own_file() -> Path | None:
    """Every rank makes the call, and the result is that of rank 0."""
    is_first = os.environ.get("RANK", "0") == "0"
    return Path(os.environ[RUN_DIR_VARIABLE], _FILE) if is_first else None


def read_result(folder: Path) -> Any:
    try:
        stored = json.loads((folder / _FILE).read_bytes())
        if stored["version"] > FORMAT_VERSION:
            raise NoResultError("its result was written by a newer resil; upgrade")
        if "problem" in stored:
            raise NoResultError(stored["problem"])
        return from_literal(stored["value"])
    except FileNotFoundError:
        raise NoResultError("it exited before it returned a result") from None
    except (OSError, ValueError, SyntaxError, KeyError, TypeError) as error:
        raise NoResultError(f"{folder / _FILE} cannot be read ({error})") from None
