"""Load the user's program into the real `__main__`, as `python script.py` or `-m` would.

`runpy` drops the script's globals before the interpreter exits, and DDP's destructor can
deadlock there.
"""

import builtins
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader, SourcelessFileLoader
from types import CodeType
from typing import Any, NamedTuple


class NotFoundError(Exception):
    """There is no such program. The message is Python's own for that case."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Script(NamedTuple):
    code: CodeType
    source: bytes | str | None


def enter(target: str, is_module: bool, arguments: list[str]) -> dict[str, Any]:
    """Erase the traces of `boot.py`, and return the globals that the script will run in."""
    flags = sys.orig_argv[: -len(sys.argv)]
    sys.orig_argv[:] = [*flags, *(["-m"] if is_module else []), target, *arguments]
    sys.argv[:] = ["-m" if is_module else target, *arguments]
    if not is_module and _is_archive(target):
        sys.path.insert(0, os.path.abspath(target))
    elif not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(target)))
    namespace = vars(sys.modules["__main__"])
    del namespace["_boot"]
    namespace.update(__doc__=None, __builtins__=builtins)
    return namespace


def load(target: str, is_module: bool, namespace: dict[str, Any]) -> Script:
    if is_module:
        spec = _find_module(target)
        sys.argv[0] = str(spec.origin)
        return _load_spec(spec, namespace)
    if _is_archive(target):
        if main := PathFinder.find_spec("__main__", sys.path[:1]):
            return _load_spec(main, namespace)
        raise NotFoundError(f"can't find '__main__' module in {sys.path[0]!r}", 1)
    path = os.path.join(os.getcwd(), target)  # Python does not normalise it either.
    kind = SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader
    loader = kind("__main__", path)
    namespace.update(__file__=path, __loader__=loader)
    try:
        source = loader.get_data(path)
    except OSError as error:
        message = f"can't open file {path!r}: [Errno {error.errno}] {error.strerror}"
        raise NotFoundError(message, 2) from None
    if kind is SourcelessFileLoader and (code := loader.get_code("__main__")):
        return Script(code, None)
    return Script(compile(source, path, "exec", dont_inherit=True), source)


def _is_archive(target: str) -> bool:
    return os.path.isdir(target) or target.endswith((".zip", ".pyz"))


def _find_module(name: str) -> ModuleSpec:
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The package exists, and one of its own imports failed.
        spec = None
    if spec is None:
        raise NotFoundError(f"No module named {name}", 1)
    return spec if spec.submodule_search_locations is None else _find_module(f"{name}.__main__")


def _load_spec(spec: ModuleSpec, namespace: dict[str, Any]) -> Script:
    loader: Any = spec.loader
    namespace.update(__file__=spec.origin, __cached__=spec.cached, __package__=spec.parent)
    namespace.update(__loader__=loader, __spec__=spec)
    code = loader.get_code(spec.name)
    if code is None:
        raise NotFoundError(f"No code object available for {spec.name}", 1)
    return Script(code, loader.get_source(spec.name))
