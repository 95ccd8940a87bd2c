"""A project's defaults and profiles: `resil.toml`, or `[tool.resil]` in `pyproject.toml`."""

import difflib
import json
import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from resil.core import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class Settings(NamedTuple):
    folder: Path  # the project's
    file: Path | None = None
    table: Mapping[str, Any] = {}

    @property
    def root(self) -> Path:
        return self.folder / os.path.expanduser(str(self.table.get("root", ".resil")))

    def values(self, profile: str | None, known: Collection[str]) -> dict[str, Any]:
        """Every profile is checked, so that a mistake shows before it is needed."""
        profiles = self.table.get("profiles", {})
        if not isinstance(profiles, dict) or not all(
            isinstance(p, dict) for p in profiles.values()
        ):
            raise UsageError(f"{self.file}: a profile is a table, as in [profiles.big]")
        defaults = self._checked({k: v for k, v in self.table.items() if k != "profiles"}, known)
        checked = {name: self._checked(table, known) for name, table in profiles.items()}
        if any("root" in table for table in checked.values()):
            raise UsageError(f"{self.file}: root is the same for all profiles; move it up")
        if profile is None:
            return defaults
        if profile not in checked:
            where = self.file or "resil.toml or pyproject.toml"
            raise UsageError(
                f"there is no profile {profile!r} in {where}{_suggestion(profile, checked)}"
            )
        chosen = checked[profile]
        if all(isinstance(each.get("sbatch"), dict) for each in (defaults, chosen)):
            chosen["sbatch"] = defaults["sbatch"] | chosen["sbatch"]
        return defaults | chosen

    def _checked(self, table: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
        values = {key.replace("-", "_"): value for key, value in table.items()}
        for key in values:
            if key not in known:
                hint = _suggestion(key, [*known, "profiles"]) or "; see resil submit --help"
                raise UsageError(f"{self.file}: unknown key {key!r}{hint}")
        return values


def find_settings() -> Settings:
    """The nearest, from here up. With none, the project is the nearest that has experiments."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        if (file := folder / "resil.toml").is_file():
            table = _read(file)
            return Settings(folder, file, _tool_table(table) or table)
        if (file := folder / "pyproject.toml").is_file():
            return Settings(folder, file, _tool_table(_read(file)))
        if (folder / ".resil" / "ledger.json").exists() or (folder / ".git").exists():
            return Settings(folder)
    return Settings(here)


def _tool_table(table: Mapping[str, Any]) -> Mapping[str, Any]:
    tool = table.get("tool")
    return tool["resil"] if isinstance(tool, dict) and isinstance(tool.get("resil"), dict) else {}


def _read(file: Path) -> dict[str, Any]:
    try:
        data = file.read_bytes()
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", error)
        raise UsageError(
            f'cannot read {file}: {reason}. Text needs quotes, as in time = "12h"'
        ) from None


def _suggestion(typed: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(typed.lower(), list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""
