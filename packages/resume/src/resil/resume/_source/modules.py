"""Have the script's own modules imported with their loops marked.

A project may have thousands of modules. So none is parsed before that is needed, and what comes
of parsing one is cached.
"""

from __future__ import annotations

import ast
import codecs
import re
import sys
import warnings
import zlib
from functools import cache, cached_property
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any, NamedTuple

from resil.core.ipc.remarks import log_once
from resil.core.source_cache import SourceCache
from resil.core.text import is_library, short_path
from resil.resume._source.liveness import Liveness
from resil.resume._source.loops import Sites
from resil.resume._source.patches import patches_in
from resil.resume._source.rewriting import RUNTIME, Marked, rewrite

_LOOP_STATEMENT = re.compile(rb"\n[ \t\f]*(?:for|while)\b")  # It always begins a line.
# It names no file, so that the bytecode serves every copy of the source.
_FIND_RUNTIME = f"{RUNTIME} = __import__('sys').modules[{__name__!r}].sites_of_caller()"

# These are a module's marked code, if it has marks, its loops, and those too deep for a mark.
_Compiled = tuple[CodeType | None, list[tuple[str, int, bool]], list[int]]


class _Summary(NamedTuple):
    digest: int
    patches: set[str]


class _OwnFile:
    """A file's source as it was imported. The file itself may have been edited since."""

    def __init__(self, sites: Sites, source: bytes | ast.Module) -> None:
        self.sites, self._source = sites, source

    def tree(self) -> ast.Module:
        """It is not kept, as the trees of a large project would take gigabytes."""
        return _parse(self._source) if isinstance(self._source, bytes) else self._source

    @cached_property
    def summary(self) -> _Summary:
        if isinstance(self._source, bytes):
            return _Summary(*_cache.get("summary", self._source, lambda: _summary_of(self.tree())))
        return _Summary(*_summary_of(self._source))

    @cached_property
    def keys(self) -> set[str]:
        if isinstance(self._source, bytes):
            return _cache.get("keys", self._source, lambda: _keys_in(self.tree()))
        return _keys_in(self._source)

    @cached_property
    def marks_a_loop(self) -> bool:
        if isinstance(self._source, bytes) and b"mark_loop" not in self._source:
            return False
        calls = (node.func for node in ast.walk(self.tree()) if isinstance(node, ast.Call))
        return any(ast.unparse(call).endswith("mark_loop") for call in calls)


_files: dict[str, _OwnFile] = {}
_cache = SourceCache(__file__)
own_modules: set[str] = {"__main__"}


def is_own_file(file: str) -> bool:
    return file in _files


@cache
def liveness_in(file: str) -> Liveness:
    return Liveness(_files[file].tree())


def source_digests() -> dict[str, int]:
    """They go by module. Comments and the places of lines make no difference."""
    return {file.sites.module: file.summary.digest for file in list(_files.values())}


def patched_names() -> set[str]:
    """Return the full names of the attributes that the script assigns in what it imports."""
    return {name for file in list(_files.values()) for name in file.summary.patches}


def keys_by_module() -> dict[str, set[str]]:
    """Return the texts by which each module looks something up, or that it passes on first."""
    return {file.sites.module: file.keys for file in list(_files.values())}


def any_marks_a_loop() -> bool:
    return any(file.marks_a_loop for file in list(_files.values()))


def mark_script(module: ast.Module, file: str) -> list[ast.stmt]:
    body, marked, too_deep = rewrite(module)
    _register("__main__", file, module, marked, too_deep)
    vars(sys.modules["__main__"])[RUNTIME] = _files[file].sites
    return body


def sites_of_caller() -> Sites:
    return _files[sys._getframe(1).f_code.co_filename].sites


def mark_imports(package: str | None) -> None:
    """A `package` that is run with -m counts as the script's own, even if it is installed."""
    get_code = SourceFileLoader.get_code

    def get_marked_code(loader: Any, name: str) -> CodeType | None:
        if is_library(loader.path) and name.partition(".")[0] != package:
            return get_code(loader, name)
        source, plain = loader.get_data(loader.path), None

        def compile_with_marks() -> _Compiled:
            nonlocal plain
            plain = get_code(loader, name)  # Python itself reports the errors and the warnings.
            return _compile_with_marks(source, loader.path)

        compiled: _Compiled = None, [], []
        if _may_have_a_loop(source):
            compiled = _cache.get("code", source, compile_with_marks)
        code, loops, too_deep = compiled
        code = _renamed(code, loader.path) if code else plain or get_code(loader, name)
        if code:
            _register(name, code.co_filename, source, list(map(Marked._make, loops)), too_deep)
        return code

    SourceFileLoader.get_code = get_marked_code  # type: ignore[method-assign,assignment]


def _register(
    name: str, file: str, source: bytes | ast.Module, marked: list[Marked], too_deep: list[int]
) -> None:
    _files[file] = _OwnFile(Sites(name, file, marked), source)
    own_modules.add(name)
    if too_deep:
        places = ", ".join(f"{short_path(file)}:{line}" for line in too_deep)
        log_once(
            f"auto-resume cannot follow the loop at {places}, as Python allows no more blocks "
            "inside each other. A resume goes through such a loop again, and resumes each "
            "training inside it on its own; to avoid that, move the inner loops into a function"
        )


def _may_have_a_loop(source: bytes) -> bool:
    lines = b"\n" + source.removeprefix(codecs.BOM_UTF8).replace(b"\r", b"\n")
    return bool(_LOOP_STATEMENT.search(lines))


def _parse(source: bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Compiling the plain code has shown them already.
        return ast.parse(source)


def _compile_with_marks(source: bytes, file: str) -> _Compiled:
    module = _parse(source)
    body, marked, too_deep = rewrite(module)
    if not marked:
        return None, [], too_deep
    start = 0 if ast.get_docstring(module) is None else 1
    while getattr(body[start], "module", None) == "__future__":
        start += 1
    body.insert(
        start, ast.increment_lineno(ast.parse(_FIND_RUNTIME).body[0], body[start].lineno - 1)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        code = compile(ast.Module(body, []), file, "exec", dont_inherit=True)
    return code, [(loop.name, loop.line, loop.looks_like_training) for loop in marked], too_deep


def _renamed(code: CodeType, file: str) -> CodeType:
    """The cache may have it from another copy of the source."""
    if code.co_filename == file:
        return code
    constants = tuple(
        _renamed(constant, file) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
    )
    return code.replace(co_filename=file, co_consts=constants)


def _summary_of(tree: ast.Module) -> tuple[int, set[str]]:
    return zlib.crc32(ast.dump(tree).encode(errors="backslashreplace")), patches_in(tree)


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
