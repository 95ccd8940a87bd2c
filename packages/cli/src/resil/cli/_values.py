"""Turn the text of an option into its value, or into an error that names the option."""

import re
import shlex

from resil.core import UsageError, parse_duration
from resil.core.processes import catchable_signal

_INTEGER = r"-?\d{1,9}"


def duration(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except UsageError as error:
        raise UsageError(f"{flag}: {error}") from None


def optional_duration(flag: str, text: str | None) -> float | None:
    return None if text is None else duration(flag, text)


def hang_timeout(text: str | None) -> tuple[float | None, bool]:
    """The limit, and whether it is only the least of a learnt one: `5m`, `auto` or `auto:10s`."""
    word, colon, least = (text or "").partition(":")
    if word.lower() != "auto":
        return optional_duration("--hang-timeout", text), False
    return optional_duration("--hang-timeout", least if colon else None), True


def integers(flag: str, text: str | None, example: str) -> list[int]:
    if not text:
        return []
    if not re.fullmatch(rf"\s*{_INTEGER}\s*(,\s*{_INTEGER}\s*)*,?", text):
        raise UsageError(f"{flag} takes numbers with commas between, as in {example}, not {text!r}")
    return [int(number) for number in re.findall(_INTEGER, text)]


def boolean(flag: str, text: str) -> bool:
    if text.lower() not in ("1", "true", "t", "yes", "y", "0", "false", "f", "no", "n"):
        raise UsageError(f"{flag} takes true or false, not {text!r}")
    return text.lower()[0] in "1ty"


def worker_count(text: str | None) -> int | str | None:
    if text is None or text.isidentifier():
        return text
    if not re.fullmatch(_INTEGER, text.strip()):
        raise UsageError(f"--nproc-per-node takes a number, auto, cpu or gpu, not {text!r}")
    return int(text)


def streams(flag: str, text: str) -> int | dict[int, int]:
    if re.fullmatch(r"[0-3]", text):
        return int(text)
    if not re.fullmatch(r"\d{1,9}:[0-3](,\d{1,9}:[0-3])*", text):
        raise UsageError(
            f"{flag} takes 1 (stdout), 2 (stderr), 3 (both) or RANK:STREAMS pairs "
            f"as in 0:1,1:2, not {text!r}"
        )
    return {int(rank): int(choice) for rank, choice in re.findall(r"(\d+):(\d)", text)}


def filters(text: str | None) -> list[str]:
    """Commas separate, and a double comma stands for a comma."""
    words = (text or "").replace(",,", "\0").split(",")
    return [word.replace("\0", ",") for word in words if word]


def signals(flag: str, text: str | None) -> list[int]:
    try:
        return [catchable_signal(name) for name in (text or "").split(",") if name.strip()]
    except UsageError as error:
        raise UsageError(f"{flag}: {error}") from None


def words(flag: str, text: str | None) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise UsageError(f"{flag}: {str(error).lower()} in {text!r}; quote as in a shell") from None
