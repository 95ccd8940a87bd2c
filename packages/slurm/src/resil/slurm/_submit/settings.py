"""The defaults and profiles that resil.toml gives to `resil submit` and to a `Shepherd`."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import msgspec

from resil.core import UsageError
from resil.core.options import fields_from, over_stored, without_rivals
from resil.core.settings import Settings, suggestion
from resil.launch._spec.flags import LAUNCH_OPTIONS, launch_words
from resil.slurm._config import SUBMIT_OPTIONS, SlurmConfig
from resil.slurm._state.ledger import Choices

_SBATCH_FOR_ONE_TIME = ("begin", "deadline", "dependency", "hold")


def default_root(settings: Settings) -> Path:
    typed = os.path.expanduser(str(settings.table.get("root", ".resil")))
    if (settings.folder / typed).exists():
        return settings.folder / typed
    if "$" in (root := os.path.expandvars(typed)):
        raise UsageError(f"{settings.file}: root is {root}, which names a variable that is not set")
    return settings.folder / root


class SubmitDefaults:
    def __init__(self, settings: Settings, profile: str | None) -> None:
        """The keys of every table are checked, so that a misplaced one shows at once."""
        self._choices = Choices(profile=profile, settings=settings.is_wanted)
        table, options = dict(settings.table), LAUNCH_OPTIONS | SUBMIT_OPTIONS
        settings.by_name(table.pop("launch", {}), LAUNCH_OPTIONS, "[launch]")
        tables = table.pop("profiles", {})
        if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
            raise UsageError(f"{settings.file}: a profile is a table, as in [profiles.big]")
        if profile is not None and profile not in tables:
            where = settings.file or "resil.toml or pyproject.toml"
            hint = suggestion(profile, tables)
            raise UsageError(f"there is no profile {profile!r} in {where}{hint}")
        for name, each in tables.items():
            if "root" in settings.by_name(each, options, f"[profiles.{name}]"):
                raise UsageError(f"{settings.file}: root is the same for all profiles; move it up")
        stored, chosen = settings.given(table, options), dict(tables.get(profile, {}))
        if all(isinstance(each.get("sbatch"), dict) for each in (table, chosen)):
            chosen["sbatch"] = table["sbatch"] | chosen["sbatch"]
        stored |= settings.given(chosen, options)
        self._config = fields_from(SlurmConfig, stored)
        self.launch = {name: value for name, value in stored.items() if name not in SUBMIT_OPTIONS}
        self.ignore: list[str] = stored.get("ignore", [])
        self.config_files = [settings.folder / path for path in stored.get("config_files", ())]

    def choices(self, config: SlurmConfig) -> Choices:
        """Return what a retry should keep of `config`, as plain values."""
        given = _given_fields(config)
        plain: dict[str, Any] = {
            "time": config.minutes,
            "lead_time": config.lead_time and config.lead_s,
            "signal": config.signal and config.warning_signal,
            "python": config.python and os.fspath(config.python),
            "sbatch": {k: v for k, v in config.extra.items() if k not in _SBATCH_FOR_ONE_TIME},
            "launch_options": [w for w in config.launch_options if w != "--resume-anyway"],
        }
        kept = {name: plain.get(name, value) for name, value in given.items()}
        return msgspec.structs.replace(self._choices, config=kept)

    def complete(self, config: SlurmConfig) -> SlurmConfig:
        """Fill in the fields that `config` was not given."""
        given = _given_fields(config)
        fields = over_stored(self._config, given, SUBMIT_OPTIONS)
        if not (fields.get("gpus", "nodes" in fields) or "gpus_per_node" in given):
            fields.pop("gpus_per_node", None)  # A stored value only says how large the nodes are.
        if fields.get("one_task_per_node", True):
            typed = map(_launch_name, config.launch_options)
            stored = without_rivals(self.launch, typed, LAUNCH_OPTIONS)
            fields["launch_options"] = [*launch_words(stored), *config.launch_options]
        return SlurmConfig(**fields)


def over_earlier(earlier: Choices, config: SlurmConfig) -> SlurmConfig:
    """Combine a retry's options with the last command's. An option that is given again replaces
    its earlier values, so that a command which is typed again means the same."""
    given = _given_fields(config)
    known = {field.name for field in dataclasses.fields(SlurmConfig)}
    stored = {name: value for name, value in earlier.config.items() if name in known}
    if "gpus" in given:  # The number of nodes went with the earlier number of GPUs.
        stored.pop("nodes", None)
    fields = without_rivals(stored, given, SUBMIT_OPTIONS) | given
    fields["sbatch"] = {**stored.get("sbatch", {}), **config.extra}
    typed = set(map(_launch_name, config.launch_options))
    words = stored.get("launch_options", []) if config.one_task_per_node else []
    kept = without_rivals(dict.fromkeys(map(_launch_name, words)), typed, LAUNCH_OPTIONS).keys()
    words = [word for word in words if _launch_name(word) in kept - typed]
    fields["launch_options"] = [*words, *config.launch_options]
    return SlurmConfig(**fields)


def _given_fields(config: SlurmConfig) -> dict[str, Any]:
    passed, defaults = vars(config).get("_passed", ()), dataclasses.asdict(SlurmConfig())
    values = {name: getattr(config, name) for name in defaults}
    return {name: v for name, v in values.items() if name in passed or v != defaults[name]}


def _launch_name(word: str) -> str:
    name = word.partition("=")[0][2:].replace("-", "_")
    return name if name in LAUNCH_OPTIONS else name.removeprefix("no_")
