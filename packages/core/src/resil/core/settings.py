"""Find and read a project's defaults: `resil.toml`, or `[tool.resil]` in `pyproject.toml`."""

import datetime
import difflib
import json
import os
import shlex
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


class Settings:
    """The nearest file from the working folder up. Its folder counts as the project's."""

    def __init__(self) -> None:
        self.folder, self.file = Path.cwd(), None
        for folder in (self.folder, *self.folder.parents):
            files = [folder / "resil.toml", folder / "pyproject.toml"]
            marks = [folder / ".resil" / "ledger.json", folder / ".git"]
            self.file = next(filter(os.path.isfile, files), None)
            if self.file or any(map(os.path.exists, marks)):
                self.folder = folder
                return

    @cached_property
    def table(self) -> Mapping[str, Any]:
        if not self.file:
            return {}
        try:
            data = self.file.read_bytes()
            whole = tomllib.loads(data.decode(json.detect_encoding(data)))
        except (OSError, ValueError, RecursionError) as error:
            reason = getattr(error, "strerror", error)
            raise UsageError(
                f'cannot read {self.file}: {reason}. Text needs quotes, as in time = "12h"'
            ) from None
        ours = whole["tool"].get("resil") if isinstance(whole.get("tool"), dict) else None
        if isinstance(ours, dict) and ours:
            return ours
        return whole if self.file.name == "resil.toml" else {}

    def given(self, table: object, options: Mapping[str, Option], title: str = "") -> Given:
        """The values of one table as if they had been typed. `title` names it in messages."""
        given = {}
        for name, value in self.by_name(table, options, title).items():
            given[name] = _as_typed(value, options[name], f"{self.file}: {name}")
            options[name].value_of(given[name], f"{self.file}: {name}")
        return given

    def by_name(self, table: object, options: Mapping[str, Option], title: str) -> dict[str, Any]:
        """The table with option names for keys. Raises UsageError for a key that is none."""
        if not isinstance(table, dict):
            raise UsageError(f"{self.file}: write {title} as a table, with its keys below it")
        known = [name for name, option in options.items() if option.storable]
        values = {key.replace("-", "_"): value for key, value in table.items()}
        for name in (name for name in values if name not in known):
            command = "launch" if title == "[launch]" else "submit"
            hint = suggestion(name, known if title else [*known, "profiles", "launch"])
            if name in options:
                hint = f"; {options[name].flag} can be given only on the command line"
            where, hint = title and f" in {title}", hint or f"; see resil {command} --help"
            raise UsageError(f"{self.file}: unknown key {name!r}{where}{hint}")
        return values


def suggestion(typed: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(typed.lower(), list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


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
    return shlex.join(texts) if "ARGS" in option.usage and items is value else ",".join(texts)
