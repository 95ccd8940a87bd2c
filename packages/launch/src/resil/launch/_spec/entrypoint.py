"""What a container runs."""

import difflib
import os
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Literal

from resil.core import UsageError


@dataclass(frozen=True)
class Entrypoint:
    """What a container runs. Only a script or a module can restart warm and explain a failure."""

    kind: Literal["script", "module", "command"]
    target: str
    args: tuple[str, ...] = ()

    @classmethod
    def script(cls, path: str | os.PathLike[str], *args: str) -> "Entrypoint":
        """Run a Python script. A shell script or a binary is recognised, and run as a command."""
        path = os.fspath(path)
        if path.endswith((".sh", ".bash")) or _head(path, 4) == b"\x7fELF":
            return cls.command(os.path.join(".", path), *args)
        return cls("script", path, args)

    @classmethod
    def module(cls, name: str, *args: str) -> "Entrypoint":
        """Run a Python module, as `python -m` does."""
        return cls("module", name, args)

    @classmethod
    def command(cls, program: str | os.PathLike[str], *args: str) -> "Entrypoint":
        """Run any other program."""
        return cls("command", os.fspath(program), args)

    def with_args(self, args: Iterable[str]) -> "Entrypoint":
        return replace(self, args=tuple(args))


def python_executable() -> str:
    return os.environ.get("PYTHON_EXEC") or sys.executable


def python_with_torch() -> str:
    """Choose the Python for our helpers. The launcher may be installed apart from torch."""
    return sys.executable if find_spec("torch") else python_executable()


def command_line(entrypoint: Entrypoint) -> list[str]:
    """Return the words that one would type to run it."""
    target = entrypoint.target
    if entrypoint.kind != "command":
        flags = ["-u", "-m"] if entrypoint.kind == "module" else ["-u"]
        return [python_executable(), *flags, target, *entrypoint.args]
    if not shutil.which(target) and os.path.isfile(target):
        target = os.path.join(".", target)
    needs_shell = target.endswith((".sh", ".bash")) and not (
        (found := shutil.which(target)) and _head(found, 2) == b"#!"
    )
    shell = ["bash" if shutil.which("bash") else "sh"] if needs_shell else []
    return [*shell, target, *entrypoint.args]


def check_runnable(entrypoint: Entrypoint) -> None:
    target = entrypoint.target
    if entrypoint.kind == "command":
        if not os.path.exists(target) and not shutil.which(target):
            raise UsageError(f"no such command or file: {target}{_suggestion(target)}")
        if not shutil.which(command_line(entrypoint)[0]):
            raise UsageError(f"{target} is not an executable file; run chmod +x on it")
        return
    if not shutil.which(python_executable()):
        raise UsageError(f"PYTHON_EXEC is {python_executable()}, which cannot be run; unset it")
    if entrypoint.kind == "module":
        if target.endswith(".py") or os.sep in target or not all(target.split(".")):
            raise UsageError(f"-m takes a module's name, as in pkg.train; drop -m to run {target}")
        package = target.partition(".")[0]
        ours = python_executable() == sys.executable  # Another Python has other packages.
        if ours and not (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)):
            raise UsageError(
                f"no such module: {package}; install it, or run from its parent folder"
            )
    elif not os.path.exists(target):
        hint = "; add --no-python to run that command" if shutil.which(target) else ""
        raise UsageError(f"no such script: {target}{hint or _suggestion(target)}")


def sets_shell_traps(entrypoint: Entrypoint) -> bool:
    if entrypoint.kind != "command":
        return False
    words = command_line(entrypoint)
    texts = [*map(os.fsencode, words), *(_head(shutil.which(w) or w, 1 << 16) for w in words[:3])]
    return any(b"trap " in text and b"USR" in text and b"\0" not in text for text in texts)


def _suggestion(path: str) -> str:
    folder, name = os.path.split(path)
    try:
        close = difflib.get_close_matches(name, os.listdir(folder or "."), n=1)
    except OSError:
        close = []
    if close:
        return f"; did you mean {os.path.join(folder, close[0])}?"
    return "; check the path" + ("" if os.path.isabs(path) else f" from {os.getcwd()}")


def _head(path: str, size: int) -> bytes:
    try:
        if os.path.isfile(path):  # Reading a pipe would use it up.
            with open(path, "rb") as file:
                return file.read(size)
    except OSError:
        pass
    return b""
