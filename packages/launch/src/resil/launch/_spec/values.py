"""Turn the text of a launch option into its value. The caller adds the flag to any error."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from resil.core import parse_duration
from resil.core.options import INTEGER, WrongFormError
from resil.core.storage.stores import location
from resil.core.system.processes import catchable_signal
from resil.core.system.shell import until_one_fails


def hang_timeout(text: str) -> float | None:
    """Read `5m`, `warn`, `auto` or `auto:10s`, in which the duration is the limit's least value."""
    if text.lower() == "warn":
        return None
    word, colon, least = text.partition(":")
    if word.lower() != "auto":
        return parse_duration(text)
    return parse_duration(least) if colon else None


def folder_or_url(text: str) -> Path | str:
    return place if isinstance(place := location(text), Path) else str(place)


def boolean(text: str) -> bool:
    if text.lower() not in ("1", "true", "t", "yes", "y", "0", "false", "f", "no", "n"):
        raise WrongFormError("true or false", text)
    return text.lower()[0] in "1ty"


def worker_count(text: str) -> int | str:
    if not (text.isidentifier() or re.fullmatch(INTEGER, text.strip())):
        raise WrongFormError("a number, auto, cpu or gpu", text)
    return text if text.isidentifier() else int(text)


def streams(text: str) -> int | dict[int, int]:
    if re.fullmatch(r"[0-3]", text):
        return int(text)
    if not re.fullmatch(r"\d{1,9}:[0-3](,\d{1,9}:[0-3])*", text):
        form = "1 (stdout), 2 (stderr), 3 (both) or RANK:STREAMS pairs as in 0:1,1:2"
        raise WrongFormError(form, text)
    return {int(rank): int(choice) for rank, choice in re.findall(r"(\d+):(\d)", text)}


def filters(text: str) -> list[str]:
    """Commas separate the filters, and a double comma stands for a comma."""
    return [word.replace("\0", ",") for word in text.replace(",,", "\0").split(",") if word]


def signals(text: str) -> list[int]:
    return [catchable_signal(name) for name in text.split(",") if name.strip()]


def words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ValueError(f"{str(error).lower()} in {text!r}; quote as in a shell") from None


def shell_text(text: str) -> str:
    """A shell would go on past a line that fails, and report only how the last one ended."""
    return until_one_fails(text) if "\n" in text.strip() else text


def shell_texts(texts: Sequence[str]) -> list[str]:
    return list(map(shell_text, texts))
