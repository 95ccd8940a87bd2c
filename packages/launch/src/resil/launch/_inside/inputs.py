"""Watch what the imports read, so that no worker is forked from a copy that is out of date."""

import functools
import os
import site
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from resil.core._places import is_library
from resil.launch._inside.moments import depends_on_the_moment

# The launcher gives these a new value for each attempt.
PER_ATTEMPT_VARIABLES = ("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE")

_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib", "/usr/share/")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_PATH_TESTS = [
    *((os.path, name) for name in ("exists", "isfile", "isdir")),
    *((Path, name) for name in ("exists", "is_file", "is_dir")),
]


def _is_users(path: str) -> bool:
    return not (is_library(path) or path.startswith(_SYSTEM_FOLDERS) or "/__pycache__/" in path)


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _called_by_user() -> bool:
    """Whether the nearest caller outside resil and the standard library is the user's code."""
    frame: Any = sys._getframe(1)
    ours = (__file__, "<", _STANDARD_LIBRARY)
    while frame.f_back and frame.f_code.co_filename.startswith(ours):
        frame = frame.f_back
    return _is_users(frame.f_code.co_filename)


class Inputs:
    """Files become stamps to check before each fork. What is sure to change is a hazard."""

    def __init__(self, arguments_change: bool) -> None:
        # Installing or removing a package changes its site folder.
        sites = [*site.getsitepackages(), site.getusersitepackages()]
        self._stamps = {folder: _stamp(folder) for folder in sites}
        self._tested: dict[str, bool] = {}
        self._new_modules: list[str] = []
        self._hazard: str | None = None
        self._watching = True
        self._undo = ExitStack()
        self._argv = sys.argv
        sys.addaudithook(self._audit)
        self._watch_environment()
        for owner, name in _PATH_TESTS:
            self._watch_path_test(owner, name)
        if arguments_change:
            self._watch_arguments()

    def close(self) -> None:
        self._watching = False  # an audit hook cannot be removed
        self._undo.close()

    def hazard(self, unseeded_draws: bool) -> str | None:
        """Call after each import."""
        modules, self._new_modules = self._new_modules, []
        # Taken only now, because imports often look for a folder and then make it.
        self._tested = {path: _stamp(path) is not None for path in self._tested}
        self._watching = False
        findings = (depends_on_the_moment(module, unseeded_draws) for module in modules)
        found = self._hazard or next(filter(None, findings), None)
        self._watching = True
        return found

    def changed(self) -> str | None:
        """A path that is no longer as the imports found it."""
        edited = (path for path, stamp in self._stamps.items() if _stamp(path) != stamp)
        came_or_went = (p for p, was in self._tested.items() if (_stamp(p) is not None) != was)
        return next(edited, None) or next(came_or_went, None)

    def set_arguments(self, arguments: list[str]) -> None:
        for argv in (sys.argv, self._argv):  # `from sys import argv` holds the second
            argv[1:] = arguments

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        if not self._watching:
            return
        if event == "open":
            path, _, flags = details
            if not isinstance(path, int) and flags & os.O_ACCMODE == os.O_RDONLY:
                self._note_file(os.fsdecode(path))
        elif event == "exec" and hasattr(details[0], "co_filename"):
            path = details[0].co_filename
            # The script's own statements have passed a stricter test, the prelude's.
            is_script = path == getattr(sys.modules["__main__"], "__file__", None)
            if path.endswith(".py") and self._note_file(path) and not is_script:
                self._new_modules.append(path)

    def _note_file(self, path: str) -> bool:
        path = os.path.abspath(path)
        if users := _is_users(path):
            self._stamps.setdefault(path, _stamp(path))
        return users

    def _watch_path_test(self, owner: object, name: str) -> None:
        original: Callable[..., bool] = getattr(owner, name)

        @functools.wraps(original)
        def watched(path: Any, *args: Any, **kwargs: Any) -> bool:
            if self._watching and isinstance(path, str | os.PathLike) and _called_by_user():
                self._tested.setdefault(os.path.abspath(path), False)
            return original(path, *args, **kwargs)

        setattr(owner, name, watched)
        self._undo.callback(setattr, owner, name, original)

    def _watch_environment(self) -> None:
        inputs, plain = self, type(os.environ)
        listed: set[str] = set()

        class Watched(plain):  # type: ignore[valid-type,misc]
            def __iter__(self) -> Iterator[str]:
                listed.update(PER_ATTEMPT_VARIABLES)
                keys: Iterator[str] = super().__iter__()
                return keys

            def __getitem__(self, key: str) -> Any:
                if key in PER_ATTEMPT_VARIABLES:
                    # A library that copies the whole environment is not after these.
                    if key not in listed or _called_by_user():
                        inputs._hazard = f"reads {key}, which changes with each attempt"
                    listed.discard(key)
                return super().__getitem__(key)

        os.environ.__class__ = Watched
        self._undo.callback(setattr, os.environ, "__class__", plain)

    def _watch_arguments(self) -> None:
        def watched(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(argv: list[str], *args: Any) -> Any:
                if args != (0,):  # the script's name stays the same
                    self._hazard = "reads sys.argv, which --resume-args changes"
                return method(argv, *args)

            return call

        reads = ("__getitem__", "__iter__", "__contains__", "__len__", "__add__", "copy", "index")
        spy = type("list", (list,), {name: watched(getattr(list, name)) for name in reads})
        sys.argv = self._argv = spy(sys.argv)
        self._undo.callback(lambda: setattr(sys, "argv", list.copy(sys.argv)))
