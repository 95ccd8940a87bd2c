"""Durations, sizes, paths and lines of code, as users type and read them."""

import glob
import os
import re
from collections.abc import Sequence
from datetime import timedelta
from types import TracebackType

from resil.core._errors import UsageError

Duration = float | str | timedelta

_LONGEST_S = 10 * 365 * 86400
_UNITS = {
    0.001: "ms",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
}
_UNIT_S = {name: seconds for seconds, names in _UNITS.items() for name in names.split()}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_TERM = rf"({_NUMBER})\s*([a-z]+)\s*"
_CLOCK = r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)"

Place = tuple[str, int, str]  # It holds the file, the line and the function.

_LIBRARY = re.compile(r"^<|/(site|dist)-packages/|/lib(64)?/python3\.\d+t?/|/src/resil/")
_GO_BETWEEN = re.compile(
    r"/resil/(launch/_(worker|warm|probes|helpers)/|resume/|checkpoint/_state/data/"
    r"|core/hooks/after_)"
)


def parse_duration(value: Duration) -> float:
    """Return the seconds in `30`, `"90m"`, `"1h30m"`, `"12:00:00"`, `"1-00:00:00"` or a timedelta.

    A bare number is seconds. `"1:30"` is refused, as people mean hours by it and Slurm minutes.
    """
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float):
        seconds = float(value)
    else:
        seconds = _parse_text(str(value).strip().lower())
    if not 0 <= seconds <= _LONGEST_S:
        shown = repr(value) if len(repr(value)) < 60 else f"{repr(value)[:40]}..."
        raise UsageError(f"{shown} is not a duration; write it as 30s, 90m, 1h30m or 12:00:00")
    return seconds


def _parse_text(text: str) -> float:
    if len(text) > 100:
        return float("nan")
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if clock := re.fullmatch(_CLOCK, text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    if re.fullmatch(f"(?:{_TERM})+", text):
        terms = re.findall(_TERM, text)
        return sum(float(count) * _UNIT_S.get(unit, float("nan")) for count, unit in terms)
    return float("nan")


def format_duration(seconds: float) -> str:
    """Spell a duration for a message, to about three figures."""
    if seconds < 99.95:
        return f"{round(seconds, 3):.3g} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.3g} min"
    return f"{seconds / 3600:.1f} h"


def format_size(count: float) -> str:
    """Spell a number of bytes for a message, to three figures."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def counted(count: int, noun: str) -> str:
    """Spell a count with its noun, as in `1 step` and `2 steps`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def is_url(place: object) -> bool:
    """Whether the text of a folder, as in an event or a variable, names one in an object store."""
    text = str(place)
    return "://" in text and not text.startswith("file://")


def is_library(file: str) -> bool:
    return bool(_LIBRARY.search(file)) or file.startswith(_INSTALLED_ELSEWHERE)


def _installed_elsewhere() -> tuple[str, ...]:
    """Return the paths of the packages that `pip install --target` has put on the path."""
    ours = os.path.abspath(os.path.join(__file__, "../../.."))
    folders = {ours, *map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))}
    found = {os.path.join(ours, "resil", "")}
    for folder in folders:
        if _LIBRARY.search(f"{folder}/"):
            continue
        for record in glob.glob(f"{glob.escape(folder)}/*.dist-info/RECORD"):
            with open(record, encoding="utf-8") as lines:
                tops = {re.split("(?<=/)|,", line, maxsplit=1)[0] for line in lines}
            found.update(os.path.join(folder, top) for top in tops if top.strip())
    return tuple(found)


# This is read at once, since audit hooks ask about files and must not open more of them.
_INSTALLED_ELSEWHERE = _installed_elsewhere()


def without_our_frames(tb: TracebackType | None) -> TracebackType | None:
    """Leave out what stands between a script and torch only because resil runs the script."""
    kept = []
    while tb:
        if not _GO_BETWEEN.search(tb.tb_frame.f_code.co_filename):
            kept.append(tb)
        tb = tb.tb_next
    for entry in reversed(kept):
        tb = TracebackType(tb, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return tb


def users_frame(outermost_first: Sequence[Place]) -> Place | None:
    """Return the innermost frame in the user's own code, or else the innermost of all."""
    frames = [frame for frame in outermost_first if not is_library(frame[0])] or outermost_first
    return frames[-1] if frames else None


def describe_place(place: Place) -> str:
    file, line, function = place
    in_package = file.rpartition("-packages/")[2]
    return f"{short_path(in_package)}:{line} in {function}"


def short_path(path: object) -> str:
    return str(path).removeprefix(os.getcwd() + os.sep)
