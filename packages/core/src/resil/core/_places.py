"""Paths and lines of code, as a user would want to be shown them."""

import os
import re
from collections.abc import Sequence

Place = tuple[str, int, str]  # file, line, function

_LIBRARY = re.compile(r"^<|/(site|dist)-packages/|/lib(64)?/python3\.\d+t?/|/src/resil/")


def is_library(file: str) -> bool:
    return bool(_LIBRARY.search(file))


def users_frame(outermost_first: Sequence[Place]) -> Place | None:
    """The innermost frame in the user's own code; failing that, the innermost of all."""
    frames = [frame for frame in outermost_first if not is_library(frame[0])] or outermost_first
    return frames[-1] if frames else None


def describe_place(place: Place) -> str:
    file, line, function = place
    in_package = file.rpartition("-packages/")[2]
    return f"{short_path(in_package)}:{line} in {function}"


def short_path(path: str | os.PathLike[str]) -> str:
    return os.fspath(path).removeprefix(os.getcwd() + os.sep)


def hide_from_git(folder: str | os.PathLike[str]) -> None:
    with open(os.path.join(folder, ".gitignore"), "w") as file:
        file.write("*\n")
