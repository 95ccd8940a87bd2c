"""Find and read a project's defaults: `resil.toml`, or `[tool.resil]` in `pyproject.toml`."""

import datetime
import difflib
import logging
import os
import re
import reprlib
import shlex
import stat
import sys
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from string import Template
from typing import Any

from resil.core._errors import UsageError
from resil.core.options import Given, Option

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_log = logging.getLogger("resil.core")

_LARGEST_BYTES = 1_000_000
_MOST_LEVELS = 32
_KEY_PART = r"""[ \t]*(?:[\w-]+|"(?:\\.|[^"\\\n])*"|'[^'\n]*')[ \t]*"""
# tomllib's time and memory grow with the square of a key's parts, so such a key must not reach it.
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{_MOST_LEVELS}}}", re.MULTILINE)

# What people bring along from submitit and sbatch, where a bare number has another unit.
_IN_OUR_WORDS = {
    "timeout-min": 'time = "{}m"',
    "mem-gb": 'mem = "{}G"',
    "signal-delay-s": 'lead-time = "{}s"',
    "additional-parameters": "sbatch = {{KEY = VALUE}}",
    "srun-args": "srun = [ARG]",
}


class Settings:
    """The nearest file from the working folder up. Its folder counts as the project's."""

    def __init__(self, is_wanted: bool = True, start: str | None = None) -> None:
        self.is_wanted = is_wanted
        self.folder = Path(start or Path.cwd())
        self.file = None
        for folder in (self.folder, *self.folder.parents):
            files = [folder / "resil.toml", folder / "pyproject.toml"]
            marks = [folder / ".resil" / "ledger.json", folder / ".git"]
            file = next(filter(_is_trusted_file, files), None)
            if file or any(map(os.path.exists, marks)):
                self.folder, self.file = folder, file if is_wanted else None
                return

    @cached_property
    def table(self) -> Mapping[str, Any]:
        if not self.file:
            return {}
        try:
            whole = _read_toml(self.file)
        except (OSError, ValueError) as error:
            reason = str(getattr(error, "strerror", error))[:200]
            is_bare = reason.startswith(("Invalid value", "Expected newline"))
            hint = '. Text needs quotes, the straight kind, as in time = "12h"' if is_bare else ""
            raise UsageError(f"cannot read {self.file}: {reason}{hint}") from None
        ours = whole["tool"].get("resil") if isinstance(whole.get("tool"), dict) else None
        if isinstance(ours, dict) and ours:
            return ours
        return whole if self.file.name == "resil.toml" else {}

    def given(self, table: object, options: Mapping[str, Option], title: str = "") -> Given:
        """The values of one table as if they had been typed. `title` names it in messages."""
        given = {}
        for name, value in self.by_name(table, options, title).items():
            where = f"{self.file}: {options[name].flag[2:]}"
            option, typed = options[name], _as_typed(value, options[name], where)
            if option.takes_path and option.is_repeatable:
                typed = [expanded_path(path, where) for path in typed]
            elif option.takes_path:
                typed = expanded_path(typed, where)
            option.value_of(typed, where)
            given[name] = typed
        return given

    def by_name(self, table: object, options: Mapping[str, Option], title: str) -> dict[str, Any]:
        """The table with option names for keys. Raises UsageError for a key that is none."""
        if not isinstance(table, dict):
            raise UsageError(f"{self.file}: write {title} as a table, with its keys below it")
        known = [option.flag[2:] for option in options.values() if option.storable]
        for key in (key for key in table if key.replace("_", "-") not in known):
            if key.replace("-", "_") in options:
                raise UsageError(f"{self.file}: {key} can be given only on the command line")
            usual = key.replace("_", "-").removeprefix("slurm-")
            hint = suggestion(usual, known if title else [*known, "profiles", "launch"])
            if usual in _IN_OUR_WORDS:
                hint = f"; write {_IN_OUR_WORDS[usual].format(table[key])}"
                if title == "[launch]":
                    hint += ", above the [launch] table"
            hint = hint or f"; see resil {'launch' if title == '[launch]' else 'submit'} --help"
            raise UsageError(
                f"{self.file}: unknown key {key[:60]!r}{title and f' in {title}'}{hint}"
            )
        return {key.replace("-", "_"): value for key, value in table.items()}


def suggestion(typed: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(typed[:100].lower(), list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def expanded_path(typed: str, where: str, base: Path = Path()) -> str:
    """Expand `~` and `$NAME` in a path of the file, as a shell would on the command line."""
    if "$" in typed and os.path.exists(base / os.path.expanduser(typed)):
        # Earlier releases took the name as it stands, so it may hold a run's checkpoints.
        _log.warning("%s: using the folder that is named %s; move it to expand that", where, typed)
        return os.path.expanduser(typed)
    variables = {name: value for name, value in os.environ.items() if value}
    try:
        return Template(os.path.expanduser(typed)).substitute(variables)
    except KeyError as error:
        raise UsageError(f"{where} names ${error.args[0]}, which is not set; set it") from None
    except ValueError:
        raise UsageError(f"{where} takes only $NAME and ${{NAME}}, and $$ for a $") from None


def _read_toml(file: Path) -> dict[str, Any]:
    """Raises OSError, or ValueError with the cause."""
    too_deep = ValueError(f"it is nested over {_MOST_LEVELS} levels deep")
    if file.stat().st_size > _LARGEST_BYTES:
        raise ValueError("it is over 1 MB")
    try:
        text = file.read_bytes().decode("utf-8-sig")
        if _DEEP_KEY.search(text):
            raise too_deep
        whole = tomllib.loads(text)
    except UnicodeError:
        raise ValueError("it is not UTF-8; save it as that") from None
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [whole]
    for _ in range(_MOST_LEVELS):
        tables = (value.values() if isinstance(value, dict) else value for value in level)
        level = [value for table in tables for value in table if isinstance(value, dict | list)]
    if level:
        raise too_deep
    return whole


def _is_trusted_file(file: Path) -> bool:
    """Anyone can leave a file in a folder such as /tmp, and its shell lines would run as us."""
    if not os.path.isfile(file):
        return False
    return file.lstat().st_uid in (0, os.geteuid()) or not file.parent.stat().st_mode & stat.S_IWOTH


def _as_typed(value: object, option: Option, where: str) -> Any:
    if isinstance(value, dict) and "KEY[=VALUE]" in option.usage:
        return [
            key if setting is True else f"{key}={','.join(_texts(setting, f'{where}.{key}'))}"
            for key, setting in value.items()
            if setting is not False
        ]
    if option.is_switch:
        if not isinstance(value, bool):
            raise UsageError(f"{where} takes true or false, not {reprlib.repr(value)}")
        return value
    texts = _texts(value, where)
    if option.is_repeatable:
        return texts
    is_command = isinstance(value, list) and option.usage.endswith(("ARGS", "CMD"))
    return shlex.join(texts) if is_command else ",".join(texts)


def _texts(value: object, where: str) -> list[str]:
    """Return one value, or each of a list, as it would be typed."""
    texts = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, datetime.date | datetime.time):
            texts.append(item.isoformat())
        elif type(item) in (str, int, float):
            texts.append(str(item))
        else:
            raise UsageError(f"{where} takes text or a number, not {reprlib.repr(value)}")
    return texts
