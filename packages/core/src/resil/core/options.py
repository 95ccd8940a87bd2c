"""Declare an option once, as a field of a dataclass.

The command line, its help, the command reference and the keys of resil.toml all come from that.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from resil.core._errors import UsageError

# What was given, by option name and still as text. A switch is a bool, and a repeatable a list.
Given = dict[str, Any]

INTEGER = r"-?\d{1,9}"
NO_END = 2**63  # The end of a range that has no upper limit.


class WrongFormError(ValueError):
    """An option's parser raises this, with the form that it wanted and the text that it got."""

    def __init__(self, form: str, text: str) -> None:
        super().__init__(f"takes {form}, not {text!r}")


class Option(NamedTuple):
    group: str | None  # This is its heading in the help. With None, it is not listed.
    usage: str  # As in "-t --tee STREAMS", "--dry-run", "--[no-]git-save" or "--init CMD...".
    help: str = ""
    parse: Callable[[Any], Any] | None = None
    allowed: Sequence[Any] | None = None  # It is a range, or a tuple of choices.
    torchrun: bool = False  # Then it has a PET_ variable, and can be abbreviated.
    storable: bool = True  # Options that belong to one command would be a trap as defaults.
    rivals: str = ""  # If this option is given, stored values of these options are dropped.

    @property
    def flag(self) -> str:
        return next(w for w in self.usage.split() if w.startswith("--")).replace("[no-]", "")

    @property
    def name(self) -> str:
        return self.flag[2:].replace("-", "_")

    @property
    def is_switch(self) -> bool:
        return self.usage.split()[-1].startswith("-")

    @property
    def is_repeatable(self) -> bool:
        return self.usage.endswith("...")

    @property
    def takes_path(self) -> bool:
        return self.usage.split()[-1].removesuffix("...") in ("DIR", "DIR|URL", "FILE", "GLOB")

    def value_of(self, given: Any, where: str | None = None) -> Any:
        if self.takes_path and isinstance(given, str):
            given = os.path.expanduser(given)  # A shell leaves the ~ in --log-dir=~/logs as it is.
        try:
            return self.parse(given) if self.parse else given
        except WrongFormError as error:
            raise UsageError(f"{where or self.flag} {error}") from None
        except ValueError as error:
            raise UsageError(f"{where or self.flag}: {error}") from None

    def words(self, given: Any) -> list[str]:
        """What one would type to give it that value."""
        if self.is_switch and given:
            return [self.flag]
        if self.is_switch:
            return [f"--no-{self.flag[2:]}"] if "[no-]" in self.usage else []
        return [f"{self.flag}={value}" for value in (given if self.is_repeatable else [given])]


def option(*declaration: Any, default: Any = None, **details: Any) -> Any:
    """Make the dataclass field of an `Option`. A switch is off, and a repeatable is empty."""
    declared = Option(*declaration, **details)
    if default is None and (declared.is_switch or declared.is_repeatable):
        default = False if declared.is_switch else ()
    if default is dict:
        return dataclasses.field(default_factory=dict, metadata={Option: declared})
    return dataclasses.field(default=default, metadata={Option: declared})


def options_of(*owners: type) -> dict[str, Option]:
    """The options that these dataclasses declare, by name."""
    return {declared.name: declared for owner in owners for declared in _by_field(owner).values()}


def fields_from(owner: type, given: Given) -> dict[str, Any]:
    """Parse what was given for the options of `owner`, as arguments for its constructor."""
    declared = _by_field(owner).items()
    return {field: o.value_of(given[o.name]) for field, o in declared if o.name in given}


def check_allowed(instance: Any) -> None:
    for field, declared in _by_field(instance).items():
        value, allowed = getattr(instance, field), declared.allowed
        if isinstance(allowed, range) and isinstance(value, int) and int(value) not in allowed:
            least, most = allowed[0], allowed[-1]
            span = f"{least} or more" if allowed.stop == NO_END else f"from {least} to {most}"
        elif isinstance(allowed, tuple) and value is not None and value not in allowed:
            span = f"{', '.join(map(str, allowed[:-1]))} or {allowed[-1]}"
        else:
            continue
        raise UsageError(f"{declared.flag} must be {span}, not {value!r}")


def over_stored(stored: Given, given: Given, options: Mapping[str, Option]) -> Given:
    """Combine defaults from resil.toml with what was given, which wins or adds to them."""
    merged = without_rivals(stored, given, options)
    for name, value in given.items():
        earlier = merged.get(name)
        if isinstance(earlier, dict):
            value = {**earlier, **value}
        merged[name] = [*earlier, *value] if isinstance(earlier, list) else value
    return merged


def without_rivals(stored: Given, given: Iterable[str], options: Mapping[str, Option]) -> Given:
    rivals = " ".join(options[name].rivals for name in given if name in options).split()
    return {name: value for name, value in stored.items() if name not in rivals}


def integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise WrongFormError("a whole number", text) from None


def integers(text: str) -> list[int]:
    if not re.fullmatch(rf"(\s*{INTEGER}\s*(,\s*{INTEGER}\s*)*,?)?", text):
        raise WrongFormError("numbers with commas between, as in 0,2", text)
    return [int(number) for number in re.findall(INTEGER, text)]


def _by_field(owner: Any) -> dict[str, Option]:
    return {f.name: f.metadata[Option] for f in dataclasses.fields(owner) if Option in f.metadata}
