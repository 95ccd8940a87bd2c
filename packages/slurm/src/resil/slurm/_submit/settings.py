"""The defaults and profiles that resil.toml gives to `resil submit` and to a `Shepherd`."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from resil.core import UsageError
from resil.core.options import Given, fields_from, over_stored, without_rivals
from resil.core.settings import Settings, expanded_path, suggestion
from resil.launch.internal import LAUNCH_OPTIONS, launch_words
from resil.slurm._config import SUBMIT_OPTIONS, SlurmConfig
from resil.slurm._sbatch import PASSED_ON, gpus_in_gres, gres_without_gpus, spelt_for_sbatch
from resil.slurm._state.ledger import Choices

_SBATCH_FOR_ONE_TIME = ("begin", "deadline", "dependency", "hold")
_SBATCH_GPU_SHARES = {"gpus-per-task", "gpus-per-socket"}
_SBATCH_MEMORY = {"mem", "mem-per-gpu", "mem-per-cpu"}


def default_root(settings: Settings) -> Path:
    typed = str(settings.table.get("root", ".resil"))
    return settings.folder / expanded_path(typed, f"{settings.file}: root", settings.folder)


class SubmitDefaults:
    def __init__(self, settings: Settings, profile: str | None) -> None:
        """The keys of every table are checked, so that a misplaced one shows at once."""
        self._choices = Choices(profile=profile, settings=settings.is_wanted)
        table = _with_sbatch_table(settings.table)
        options = LAUNCH_OPTIONS | SUBMIT_OPTIONS
        settings.by_name(table.pop("launch", {}), LAUNCH_OPTIONS, "[launch]")
        tables = table.pop("profiles", {})
        if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
            raise UsageError(f"{settings.file}: a profile is a table, as in [profiles.big]")
        if profile is not None and profile not in tables:
            where = settings.file or "resil.toml or pyproject.toml"
            hint = suggestion(profile, tables)
            raise UsageError(f"there is no profile {profile!r} in {where}{hint}")
        tables = {name: _with_sbatch_table(keys) for name, keys in tables.items()}
        for name, keys in tables.items():
            if "root" in settings.by_name(keys, options, f"[profiles.{name}]"):
                raise UsageError(f"{settings.file}: root is the same for all profiles; move it up")
        table.pop("root", None)  # `default_root` has read it.
        usual, chosen = (settings.given(keys, options) for keys in (table, tables.get(profile, {})))
        stored = usual | chosen
        lower = fields_from(SlurmConfig, usual)
        upper = fields_from(SlurmConfig, chosen)
        self._config = _less_what_is_asked_again(lower, upper)
        self._config |= upper | {"sbatch": self._config["sbatch"] | upper.get("sbatch", {})}
        # In a profile, false takes an option of the top level's sbatch table away.
        for name, value in _sbatch_table(tables.get(profile, {})).items():
            if value is False:
                self._config["sbatch"].pop(name.replace("_", "-"), None)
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

    def complete(self, config: SlurmConfig, in_script: Given | None = None) -> SlurmConfig:
        """Fill in the fields that `config` was not given, first from the script's #SBATCH lines."""
        given, fields = _given_fields(config), self._config
        for upper in (in_script or {}, given):
            fields = over_stored(_less_what_is_asked_again(fields, upper), upper, SUBMIT_OPTIONS)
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
    stored = _less_what_is_asked_again(stored, given)
    fields = without_rivals(stored, given, SUBMIT_OPTIONS) | given
    fields["sbatch"] = {**stored.get("sbatch", {}), **config.extra}
    typed = set(map(_launch_name, config.launch_options))
    words = stored.get("launch_options", []) if config.one_task_per_node else []
    kept = without_rivals(dict.fromkeys(map(_launch_name, words)), typed, LAUNCH_OPTIONS).keys()
    words = [word for word in words if _launch_name(word) in kept - typed]
    fields["launch_options"] = [*words, *config.launch_options]
    return SlurmConfig(**fields)


def _with_sbatch_table(table: Mapping[str, Any]) -> dict[str, Any]:
    """Move keys such as `gres` into the table `sbatch`, as the command line takes them too."""
    moved = {key: value for key, value in table.items() if key.replace("_", "-") in PASSED_ON}
    rest = {key: value for key, value in table.items() if key not in moved}
    can_merge = isinstance(rest.get("sbatch", {}), dict)
    return rest | {"sbatch": moved | _sbatch_table(rest)} if moved and can_merge else dict(table)


def _sbatch_table(table: Mapping[str, Any]) -> dict[str, Any]:
    return table["sbatch"] if isinstance(table.get("sbatch"), dict) else {}


def _less_what_is_asked_again(lower: Given, upper: Given) -> Given:
    """GPUs and memory can be asked for in several ways. One in `upper` replaces all in `lower`."""
    sbatch, again = (spelt_for_sbatch(fields.get("sbatch", {})) for fields in (lower, upper))
    dropped_fields, dropped_options = set[str](), set[str]()
    asks_sbatch_for_gpus = gpus_in_gres(again.get("gres", "")) or again.keys() & _SBATCH_GPU_SHARES
    if asks_sbatch_for_gpus:
        dropped_fields.add("gpus")
    if asks_sbatch_for_gpus or upper.keys() & {"gpus", "gpus_per_node"}:
        dropped_options |= _SBATCH_GPU_SHARES
        if others := gres_without_gpus(sbatch.pop("gres", "")):
            sbatch["gres"] = others
    if again.keys() & _SBATCH_MEMORY or upper.keys() & {"mem", "mem_per_gpu"}:
        dropped_fields |= {"mem", "mem_per_gpu"}
        dropped_options |= _SBATCH_MEMORY
    kept = {name: value for name, value in lower.items() if name not in dropped_fields}
    return kept | {"sbatch": {key: sbatch[key] for key in sbatch if key not in dropped_options}}


def _given_fields(config: SlurmConfig) -> dict[str, Any]:
    passed = vars(config).get("_passed", ())
    defaults = dataclasses.asdict(SlurmConfig())
    values = {name: getattr(config, name) for name in defaults}
    return {name: v for name, v in values.items() if name in passed or v != defaults[name]}


def _launch_name(word: str) -> str:
    name = word.partition("=")[0][2:].replace("-", "_")
    return name if name in LAUNCH_OPTIONS else name.removeprefix("no_")
