"""Find and read a project's defaults: `resil.toml`, or `[tool.resil]` in `pyproject.toml`."""

import datetime
import difflib
import json
import os
import shlex
import stat
import sys
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from resil.core._errors import UsageError
from resil.core.options import Given, Option

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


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
        self.is_wanted, self.folder, self.file = is_wanted, Path(start or Path.cwd()), None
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
            data = self.file.read_bytes()
            whole = tomllib.loads(data.decode(json.detect_encoding(data)))
        except (OSError, ValueError, RecursionError) as error:
            reason = str(getattr(error, "strerror", error))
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
            given[name] = _as_typed(value, options[name], where)
            options[name].value_of(given[name], where)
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
            raise UsageError(f"{self.file}: unknown key {key!r}{title and f' in {title}'}{hint}")
        return {key.replace("-", "_"): value for key, value in table.items()}


def suggestion(typed: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(typed.lower(), list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def _is_trusted_file(file: Path) -> bool:
    """Anyone can leave a file in a folder such as /tmp, and its shell lines would run as us."""
    if not os.path.isfile(file):
        return False
    return file.lstat().st_uid in (0, os.geteuid()) or not file.parent.stat().st_mode & stat.S_IWOTH


def _as_typed(value: Any, option: Option, where: str) -> Any:
    if isinstance(value, dict) and "KEY[=VALUE]" in option.usage:
        return [
            k if each is True else f"{k}={each}" for k, each in value.items() if each is not False
        ]
    if option.is_switch:
        if not isinstance(value, bool):
            raise UsageError(f"{where} takes true or false, not {value!r}")
        return value
    items = value if isinstance(value, list) else [value]
    if not all(type(each) in (str, int, float, datetime.time) for each in items):
        raise UsageError(f"{where} takes text or a number, not {value!r}")
    texts = list(map(str, items))
    if option.is_repeatable:
        return texts
    is_command = items is value and option.usage.endswith(("ARGS", "CMD"))
    return shlex.join(texts) if is_command else ",".join(texts)
