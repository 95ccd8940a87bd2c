"""Read a grid file, and refuse what would make jobs with nonsense arguments."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path

from resil.core import UsageError
from resil.slurm._shell import is_continued, shell_words, unquoted_words

MOST_EXPERIMENTS = 10_000
_LARGEST_BYTES = 10_000_000
_LONGEST_ROW = 100_000
_MOST_LEVELS = 32

_A_WHOLE_COMMAND = re.compile(r"(\$|(\S*/)?python[\d.]*|torchrun|resil|srun|sbatch) \S")
_BULLET = re.compile(r"([-*+]|\d{1,5}[.)]|\(\d{1,5}\))$|[\u2022\u2023\u2043\u00b7\u25a0-\u25ff]")
_RULE = re.compile(r"[-=_*+]{3,}")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060\ufeff\ufffd]")
_PAIRS_WITH_A_COMMA = re.compile(r"[-+]*[\w./]+=[^,\[({]*,[-+]*[A-Za-z_][\w./-]*=")
_HEADING = re.compile(r"[A-Za-z][\w.]*")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class KeyedRow(list[str]):
    """The arguments are `key=value` pairs that have no order, as those of a JSON object."""


def read_grid(path: Path, script: str) -> list[list[str]]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_BYTES + 1)
        if len(data) > _LARGEST_BYTES:
            raise ValueError("it is over 10 MB")
        if path.suffix.lower() in (".yaml", ".yml", ".toml", ".csv", ".tsv", ".py"):
            raise ValueError(f"resil does not read {path.suffix}")
        text = data.decode("utf-8-sig")
        if "\0" in text:
            raise UnicodeError
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith(("[", "{"))
        rows = _from_json(text, script) if is_json else _from_lines(text, script)
        if not rows:
            raise ValueError("it lists no experiment")
    except UnicodeError:
        raise UsageError(f"--grid {path} is not UTF-8 text; save it as that") from None
    except (OSError, ValueError) as error:
        raise UsageError(
            f"--grid {path}: {getattr(error, 'strerror', error)}; it takes a line of arguments for "
            "each experiment, or a JSON list"
        ) from None
    return rows


def _check_count(rows: Sequence[object]) -> None:
    if len(rows) > MOST_EXPERIMENTS:
        raise ValueError(f"it lists over {MOST_EXPERIMENTS:,} experiments, which is the limit")


def _from_lines(text: str, script: str) -> list[list[str]]:
    lines = list(islice(_joined_lines(text), MOST_EXPERIMENTS + 1))
    _check_count(lines)
    rows = [_from_line(f"line {number}", line, script) for number, line in lines]
    if len(lines) > 1 and _is_heading(lines[0][1], [line for _, line in lines[1:]]):
        raise ValueError(
            f"line {lines[0][0]}: it looks like a title or a table's heading, so put a # before "
            "it, and give each value its name, as in --lr 0.1"
        )
    return list(filter(None, rows))


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each row with the number of its first line. Each line is looked at only once."""
    pieces, first, length = list[str](), 0, 0
    for number, typed in enumerate(text.splitlines(), 1):
        line = typed.removeprefix("\ufeff").rstrip()  # `cat` leaves each file's byte-order mark.
        is_comment = line.lstrip().startswith("#")
        if pieces and is_comment:
            raise ValueError(f"line {number}: a comment would end the line that goes on to it")
        if not pieces:
            if is_comment or not line:
                continue
            first, length = number, 0
        if (length := length + len(line)) > _LONGEST_ROW:
            raise ValueError(f"line {first}: the row has over {_LONGEST_ROW:,} characters")
        if is_continued(line):
            pieces.append(line[:-1])
        else:
            yield first, "".join([*pieces, line]).rstrip()
            pieces = []
    if pieces:
        raise ValueError("the last line ends in a backslash")


def _from_line(place: str, line: str, script: str) -> list[str]:
    try:
        words = shell_words(line)
        _check_how_it_was_typed(unquoted_words(line))
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    lead = takewhile(lambda word: not word.startswith("-"), words)
    names_script = script.endswith(".py") and any(
        f"/{word}".endswith(f"/{script}") for word in lead
    )
    if names_script or _A_WHOLE_COMMAND.match(" ".join(words[:2])):
        raise ValueError(f"{place}: it begins with {words[0][:40]}; keep only the arguments")
    return words


def _check_how_it_was_typed(words: Sequence[str]) -> None:
    """A shell would pass all of these on. Quotation marks say that they are meant."""
    if words and _RULE.fullmatch(words[0]):
        raise ValueError("it is a rule, and no arguments; put a # before it")
    if words and _BULLET.match(words[0]):
        raise ValueError(f"it begins with the bullet {words[0][:6]}; take that out")
    for before, word in zip(["", *words], words, strict=False):
        is_a_value = before.startswith("-") and "=" not in before
        if mark := _INVISIBLE.search(word):
            raise ValueError(f"it has the hidden character U+{ord(mark[0]):04X}; type it again")
        if word.endswith(",") or (_PAIRS_WITH_A_COMMA.match(word) and not is_a_value):
            raise ValueError(
                f"{word[:40]} has a comma; put only spaces between arguments, or quote it"
            )
        if word == "=" or (word.endswith(":") and not is_a_value and "=" not in word):
            raise ValueError(f"{word[:40]} would be an argument; write KEY=VALUE with no spaces")


def _is_heading(first: str, others: Sequence[str]) -> bool:
    """Rows of bare words can be a script's positional arguments, so the first must stand out."""
    headings = _cells(first)
    if not all(map(_HEADING.fullmatch, headings)):
        return False
    if "\t" in first.strip():  # That is how a spreadsheet's cells are pasted.
        return True
    rows = [cells for cells in map(_cells, others) if cells]
    if all(re.match(r"-+[A-Za-z]|[^=]+=", row[0]) for row in rows):
        return len(headings) > 1 or first.strip().istitle()
    if any(len(row) != len(headings) for row in rows):
        return False
    return any(all(map(_NUMBER.fullmatch, column)) for column in zip(*rows, strict=True))


def _cells(line: str) -> list[str]:
    return [cell for word in unquoted_words(line) for cell in word.split(",")]


def _from_json(text: str, script: str) -> list[list[str]]:
    try:
        # Numbers stay as they were typed: 1e-3 and 0.001 are two signatures.
        items = json.loads(
            text, parse_float=str, parse_int=str, object_pairs_hook=_with_each_key_once
        )
    except RecursionError:
        raise ValueError(f"it is nested over {_MOST_LEVELS} levels deep") from None
    if not isinstance(items, list):
        raise ValueError("it is not a list")
    _check_count(items)
    return [_from_item(f"item {number}", item, script) for number, item in enumerate(items, 1)]


def _with_each_key_once(pairs: list[tuple[str, object]]) -> dict[str, object]:
    values: dict[str, object] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"an object has the key {key[:40]!r} twice")
        values[key] = value
    return values


def _from_item(place: str, item: object, script: str) -> list[str]:
    if isinstance(item, dict):
        words: list[str] = KeyedRow(f"{key}={_word(value)}" for key, value in item.items())
    elif isinstance(item, list):
        words = list(map(_word, item))
    elif isinstance(item, str):
        words = [item]
    else:
        raise ValueError(f"{place} is {json.dumps(item)}")
    if sum(map(len, words)) > _LONGEST_ROW:
        raise ValueError(f"{place} has over {_LONGEST_ROW:,} characters")
    return _from_line(place, item.strip(), script) if isinstance(item, str) else words


def _word(value: object, level: int = 3) -> str:
    """The list of all rows is at level 1, and a row at level 2."""
    if isinstance(value, list):
        if level > _MOST_LEVELS:
            raise ValueError(f"it is nested over {_MOST_LEVELS} levels deep")
        return f"[{','.join(_word(item, level + 1) for item in value)}]"
    if isinstance(value, dict):
        raise ValueError("a value is an object; write its keys out, as in model.lr")
    return value if isinstance(value, str) else json.dumps(value)
