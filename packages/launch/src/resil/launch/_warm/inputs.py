"""Watch what the imports read, so that no worker is forked from a copy that is out of date."""

import genericpath
import os
import site
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from resil.core.hooks import audit
from resil.core.text import is_library
from resil.launch._warm.nondeterministic_imports import is_nondeterministic

# The launcher gives these a new value for each attempt.
PER_ATTEMPT_VARIABLES = ("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE")
# These change when the job's nodes do. A template outlasts that, unless its imports used them.
PLACE_VARIABLES = {"RANK", "WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK"}
PLACE_VARIABLES |= {"ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "RESIL_WORKER_NAME"}
PLACE_VARIABLES |= {"RESIL_ENDPOINT", "RESIL_SERVER_ENDPOINTS", "RESIL_TRAINER_ENDPOINTS"}

_CHANGING_VARIABLES = {*PER_ATTEMPT_VARIABLES, *PLACE_VARIABLES}
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib", "/usr/share/")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_GO_BETWEENS = (__file__, audit.__file__, "<", _STANDARD_LIBRARY)
_EXISTENCE_TESTS = {"exists", "isfile", "isdir", "is_file", "is_dir", "resolve"}
_AUDITED = {"open", "exec", "import", "os.listdir", "os.scandir", "tempfile.mkdtemp"}
_USES_ARGV = "uses sys.argv, which --resume-args changes"


def _is_users(path: str) -> bool:
    is_bytecode = "/__pycache__/" in path or path.startswith(sys.pycache_prefix or ())
    return not (is_library(path) or path.startswith(_SYSTEM_FOLDERS) or is_bytecode)


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _inode(path: str) -> int | None:
    return (_stamp(path) or [None])[0]


def _caller() -> str | None:
    """Return the file whose code asked, directly or through the standard library."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_GO_BETWEENS):
        if "importlib" in frame.f_code.co_filename:  # It searches folders for every import.
            return None
        frame = frame.f_back
    return str(frame.f_code.co_filename)


def _called_by_user() -> bool:
    return bool((file := _caller()) and _is_users(file))


class Inputs:
    """It notes files, to check them before each fork. An input sure to change is a hazard."""

    def __init__(self, arguments_change: bool, before_place_is_used: Callable[[], None]) -> None:
        # Installing or removing a package changes its site folder.
        sites = [*site.getsitepackages(), site.getusersitepackages()]
        self.files = {folder: _stamp(folder) for folder in sites}
        self.variables_used: set[str] = set()
        self._before_place_is_used = before_place_is_used
        self._existed: dict[str, bool] = {}
        self._open_inodes: dict[str, int | None] = {}
        self._new_modules: list[str] = []
        self._wanted_modules: list[str] = []
        # torch 2.8 and 2.9 write a module into such a folder, which goes when the worker exits.
        self.temporary_folders: list[str] = []
        self._hazard: str | None = None
        self._watching = True
        self._undo = ExitStack()
        self._argv = sys.argv
        self._arguments_change = arguments_change
        self._undo.callback(audit.on_audit_events(_AUDITED, self._audit))
        self._watch_environment()
        self._watch_stat()
        if arguments_change:
            self._watch_arguments()

    def close(self) -> None:
        self._watching = False
        self._undo.close()

    def hazard(self, unseeded_draws: bool) -> str | None:
        """Call this after each import. It describes what that import must not have read."""
        self._watching = False
        self._record_failed_imports()
        # This is checked only now, because imports often look for a folder and then make it.
        self._existed = {path: _stamp(path) is not None for path in self._existed}
        if self._arguments_change and sys.argv is not self._argv:
            self._hazard = _USES_ARGV
        modules, self._new_modules = self._new_modules, []
        findings = (is_nondeterministic(module, unseeded_draws) for module in modules)
        found = self._hazard or next(filter(None, findings), None)
        self._watching = True
        return found

    def record_open_files(self, paths: list[str]) -> None:
        """A log that has been rotated is no longer the file that its descriptor points to."""
        self._open_inodes = {path: _inode(path) for path in paths}

    def changed(self) -> str | None:
        """Return a path that is no longer as the imports found it, if there is one."""
        changed = [
            *(path for path, stamp in self.files.items() if _stamp(path) != stamp),
            *(path for path, was in self._existed.items() if (_stamp(path) is not None) != was),
            *(path for path, inode in self._open_inodes.items() if _inode(path) != inode),
        ]
        return changed[0] if changed else None

    def set_arguments(self, arguments: list[str]) -> None:
        for argv in (sys.argv, self._argv):  # `from sys import argv` holds the second list.
            argv[1:] = arguments

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        if not self._watching:
            return
        subject = details[0]
        if event == "open":
            if not isinstance(subject, int) and details[2] & os.O_ACCMODE == os.O_RDONLY:
                self._record_file(os.fsdecode(subject))
        elif event == "tempfile.mkdtemp":
            self.temporary_folders.append(os.path.join(os.path.abspath(os.fsdecode(subject)), ""))
        elif event == "exec":
            path = getattr(subject, "co_filename", "")
            # The script's own statements have passed a stricter test, the prelude's.
            is_script = path == getattr(sys.modules["__main__"], "__file__", None)
            if path.endswith(".py") and self._record_file(path) and not is_script:
                self._new_modules.append(path)
        elif event != "import":
            self._record_listing(subject or ".")
        elif _called_by_user():
            self._wanted_modules.append(subject)

    def _record_listing(self, folder: Any) -> None:
        if _called_by_user():
            self._hazard = f"lists the folder {folder}"

    def _counts_stat_of(self, path: str) -> bool:
        return _called_by_user()

    def _record_file(self, path: str) -> bool:
        path = os.path.abspath(path)
        if users := _is_users(path) and not f"{path}/".startswith(tuple(self.temporary_folders)):
            self.files.setdefault(path, _stamp(path))
        return users

    def _record_failed_imports(self) -> None:
        missing = [name for name in self._wanted_modules if name not in sys.modules]
        self._wanted_modules.clear()
        for name in missing:
            for folder in filter(_is_users, (os.path.abspath(folder) + "/" for folder in sys.path)):
                stem = folder + name.replace(".", "/")
                self._existed |= {f"{stem}.py": False, f"{stem}/__init__.py": False}

    def _watch_stat(self) -> None:
        """Notice `os.path.exists`, which has no audit event. We wrap the `stat` that it calls,
        because `from os.path import exists` would keep a wrapper of its own name for good."""

        def watched(original: Callable[..., Any]) -> Callable[..., Any]:
            def stat(path: Any, *args: Any, **kwargs: Any) -> Any:
                is_path = self._watching and isinstance(path, str | os.PathLike)
                if is_path and self._counts_stat_of(name := os.path.abspath(os.fsdecode(path))):
                    if sys._getframe(1).f_code.co_name in _EXISTENCE_TESTS:
                        self._existed.setdefault(name, _stamp(name) is not None)
                    else:
                        self._record_file(name)
                return original(path, *args, **kwargs)

            return stat

        watched_os = SimpleNamespace(**{**vars(os), "stat": watched(os.stat)})
        for owner, name, value in (
            (genericpath, "os", watched_os),
            (Path, "stat", watched(Path.stat)),
        ):
            self._undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

    def _watch_environment(self) -> None:
        inputs, plain = self, type(os.environ)
        listed: deque[str] = deque()  # A copy of all variables reads them in this order.

        class Watched(plain):  # type: ignore[valid-type,misc]
            def __iter__(self) -> Iterator[str]:
                listed.clear()
                listed.extend(super().__iter__())
                keys: Iterator[str] = super().__iter__()
                return keys

            def __setitem__(self, key: str, value: str) -> None:
                inputs.variables_used.add(key)
                super().__setitem__(key, value)

            def setdefault(self, key: str, value: str) -> Any:
                inputs.variables_used.add(key)
                return super().setdefault(key, value)

            def __getitem__(self, key: str) -> Any:
                if is_copied := bool(listed) and listed[0] == key:
                    listed.popleft()
                if key not in _CHANGING_VARIABLES or (is_copied and not _called_by_user()):
                    pass  # A library that copies the whole environment is not after these.
                elif key in PER_ATTEMPT_VARIABLES:
                    inputs._hazard = f"reads {key}, which changes with each attempt"
                else:
                    inputs._before_place_is_used()
                    inputs.variables_used.add(key)
                return super().__getitem__(key)

        os.environ.__class__ = Watched
        self._undo.callback(setattr, os.environ, "__class__", plain)

    def _watch_arguments(self) -> None:
        def watched(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(argv: list[str], *args: Any) -> Any:
                reads_script_name = method.__name__ == "__getitem__" and args == (0,)
                if not reads_script_name:
                    self._hazard = _USES_ARGV
                return method(argv, *args)

            return call

        special = ("getitem", "setitem", "delitem", "iter", "contains", "len", "add", "iadd")
        uses = [*(f"__{name}__" for name in special), *(n for n in dir(list) if n[0] != "_")]
        spy = type("list", (list,), {name: watched(getattr(list, name)) for name in uses})
        sys.argv = self._argv = spy(sys.argv)
        self._undo.callback(lambda: setattr(sys, "argv", list.copy(sys.argv)))


class SetUpInputs(Inputs):
    """A script's set-up hands its folders to libraries, so what those look at counts too."""

    def __init__(self) -> None:
        super().__init__(False, lambda: None)
        for name in ("stat", "lstat", "access"):
            original = getattr(os, name)
            self._undo.callback(setattr, os, name, original)
            setattr(os, name, self._recording(original))

    def _recording(self, look: Callable[..., Any]) -> Callable[..., Any]:
        def watched(path: Any, *args: Any, **kwargs: Any) -> Any:
            # The standard library's calls are seen above, where it is known what they are for.
            is_direct = sys._getframe(1).f_code.co_filename == _caller()
            if self._watching and is_direct and isinstance(path, str | os.PathLike):
                self._record_file(os.fsdecode(path))
            return look(path, *args, **kwargs)

        return watched

    def _record_listing(self, folder: Any) -> None:
        if _caller() and not isinstance(folder, int):
            self._record_file(os.fsdecode(folder))

    def _counts_stat_of(self, path: str) -> bool:
        return bool(_caller()) and _is_users(path)
