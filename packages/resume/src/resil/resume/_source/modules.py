"""Have the script's own modules imported with their loops marked. Nothing marked is cached."""

from __future__ import annotations
import __future__

import ast
import sys
import warnings
import zlib
from functools import cache
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from resil.core.text import is_library
from resil.resume._source.liveness import Liveness
from resil.resume._source.loops import Sites
from resil.resume._source.rewriting import RUNTIME, rewrite

_trees: dict[str, ast.Module] = {}  # They go by file, and are the source as it was imported.
_sites: dict[str, Sites] = {}
own_modules: set[str] = {"__main__"}


def is_own_file(file: str) -> bool:
    return file in _trees


@cache
def liveness_in(file: str) -> Liveness:
    return Liveness(_trees[file])


def source_digests() -> dict[str, int]:
    """They go by module. Comments and the places of lines make no difference."""
    return {_sites[file].module: _digest_of(file) for file in _trees}


@cache
def _digest_of(file: str) -> int:
    return zlib.crc32(ast.dump(_trees[file]).encode(errors="backslashreplace"))


def keys_by_module() -> dict[str, set[str]]:
    """Return the texts by which each module looks something up, or that it passes on first."""
    return {_sites[file].module: _keys_in(tree) for file, tree in _trees.items()}


def _keys_in(tree: ast.Module) -> set[str]:
    keys = set()
    for node in ast.walk(tree):
        match node:
            case (
                ast.Subscript(slice=ast.Constant(str(key)))
                | ast.Call(args=[ast.Constant(str(key)), *_])
                | ast.Compare(left=ast.Constant(str(key)))
            ):
                keys.add(key)
    return keys


def any_marks_a_loop() -> bool:
    calls = (n.func for tree in _trees.values() for n in ast.walk(tree) if isinstance(n, ast.Call))
    return any(ast.unparse(call).endswith("mark_loop") for call in calls)


def mark_script(module: ast.Module, file: str) -> list[ast.stmt]:
    body = _marked("__main__", module, file)
    vars(sys.modules["__main__"])[RUNTIME] = _sites[file]
    return body


def sites_of(file: str) -> Sites:
    return _sites[file]


def mark_imports(package: str | None) -> None:
    """A `package` that is run with -m counts as the script's own, even if it is installed."""
    get_code = SourceFileLoader.get_code

    def get_marked_code(loader: Any, name: str) -> CodeType | None:
        code = get_code(loader, name)
        is_own = not is_library(loader.path) or name.partition(".")[0] == package
        return _recompiled(code, loader, name) if code and is_own else code

    SourceFileLoader.get_code = get_marked_code  # type: ignore[method-assign,assignment]


def _marked(name: str, module: ast.Module, file: str) -> list[ast.stmt]:
    body, marked = rewrite(module)
    _trees[file], _sites[file] = module, Sites(name, file, marked)
    own_modules.add(name)
    return body


def _recompiled(plain: CodeType, loader: Any, name: str) -> CodeType:
    file = plain.co_filename
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Compiling the plain code has shown them already.
        module = ast.parse(loader.get_data(loader.path))
        body = _marked(name, module, file)
        if not _sites[file].by_number:
            return plain
        start = 0 if ast.get_docstring(module) is None else 1
        while getattr(body[start], "module", None) == "__future__":
            start += 1
        text = f"{RUNTIME} = __import__('sys').modules[{__name__!r}].sites_of({file!r})"
        body.insert(start, ast.increment_lineno(ast.parse(text).body[0], body[start].lineno - 1))
        flags = plain.co_flags & __future__.annotations.compiler_flag
        try:
            code: CodeType = compile(ast.Module(body, []), file, "exec", flags, dont_inherit=True)
        except SyntaxError:  # Python allows 20 blocks inside each other, and a mark adds one.
            return plain
        return code
