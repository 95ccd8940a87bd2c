"""`resil status`."""

import csv
import io
import json
import math
import re
import sys
import time
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import filterfalse
from typing import TYPE_CHECKING, Annotated, Any

import typer

from resil import slurm
from resil.cli._experiments import Ids, Name, Root, States, differences, differing_parts, matching
from resil.cli._output import print_table, warn
from resil.core import UsageError
from resil.core.masking import mask_message, mask_text, mask_words
from resil.core.settings import suggestion
from resil.core.text import short_path

if TYPE_CHECKING:
    from resil.slurm import Sheep

Row = dict[str, Any]

_WATCH_GAP_S = 5.0
_WIDEST_ARGUMENTS = 60
_MOST_METRICS = 4
_FIGURES = ("job", "restarts", "requeues", "step")
_IN_CSV = ("signature", "name", "arguments", "state", *_FIGURES, "commit", "note", "folder")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def status(
    ids: Ids = None,
    states: States = None,
    name: Name = None,
    sort: Annotated[
        str | None,
        typer.Option(metavar="METRIC", help="Put the lowest first, or with a - the highest."),
    ] = None,
    metrics: Annotated[
        list[str] | None,
        typer.Option("--metric", metavar="PATTERN", help="Show these metrics, as in 'val*'."),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until all jobs end.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    root: Root = None,
) -> None:
    """Show the state, the progress and the latest metrics of each experiment."""
    if as_json and as_csv:
        raise UsageError("give --json or --csv, not both")
    shepherd = slurm.Shepherd(root, warn)
    shepherd.update()
    while True:
        flock = matching(shepherd, ids, states, name)
        rows = _sorted(list(map(_row, flock, differences(flock), _parameters(flock))), sort)
        names = _metric_names(rows, metrics or ["*"])
        if rows and metrics and not names:
            warn(f"no experiment has a metric that matches {' or '.join(metrics)}")
        if as_json:
            for row in rows:  # JSON has no NaN.
                own = row["metrics"]
                row["metrics"] = {k: _finite_or_text(own[k]) for k in names if k in own}
            print(json.dumps({"version": 1, "experiments": rows}), flush=True)
        elif as_csv:
            _print_csv(rows, names)
        elif rows:
            print("\033[H\033[J" if watch and sys.stdout.isatty() else "", end="")
            _print_rows(rows, metrics, sort)
        elif shepherd.flock():
            print("no experiment matches")
        else:
            print(
                f"no experiment in {short_path(shepherd.tracker.root.path)} yet; see resil submit"
            )
        if not watch or all(sheep.is_done() for sheep in flock):
            return
        sys.stdout.flush()
        time.sleep(_WATCH_GAP_S)
        while not shepherd.tracker.update_while_waiting():
            time.sleep(_WATCH_GAP_S)


def _row(sheep: "Sheep", arguments: str, parameters: dict[str, str]) -> Row:
    from resil.core.metrics import latest_metrics
    from resil.slurm.internal import cause_of, note_on, read_progress

    folder, record = str(sheep.folder), sheep.record
    progress = read_progress(folder)
    (logged_step, latest) = latest_metrics(folder)
    cause = cause_of(sheep, progress, record)
    return {
        "signature": sheep.sig,
        "name": sheep.name and mask_text(sheep.name),
        "arguments": arguments,
        "parameters": parameters,
        "state": sheep.state(),
        "reason": sheep.reason or None,
        "job": sheep.job_id,
        "restarts": progress.restarts if record else 0,
        "requeues": record.requeues if record else 0,
        "step": progress.step or logged_step,
        "metrics": latest,
        "cause": cause and mask_message(cause),
        "unprotected": mask_message(progress.unprotected)
        if record and progress.unprotected
        else None,
        "not_resumed": bool(record) and progress.began_again,
        "note": note_on(sheep, (progress, record)),
        "commit": progress.commit,
        "is_clean": progress.is_clean,
        "nodes": progress.nodes,
        "folder": folder,
    }


def _parameters(flock: "list[Sheep]") -> list[dict[str, str]]:
    """Return the differing arguments that have a name, by that name."""
    parts = differing_parts(flock)
    pairs = {part: _pair(part) for part in {part for own in parts for part in own}}
    return [dict(filter(None, map(pairs.get, own))) for own in parts]


def _pair(part: tuple[str, ...]) -> tuple[str, str] | None:
    key, equals, value = "=".join(mask_words(part)).partition("=")
    is_named = re.fullmatch(r"[-+]*[A-Za-z_][\w./@-]*", key) and (equals or key.startswith("-"))
    return (key.lstrip("-+"), value if equals else "true") if is_named else None


def _sorted(rows: list[Row], sort: str | None) -> list[Row]:
    """Those that lack the value, or whose value is NaN, come last."""
    if not sort or not rows:
        return rows
    name, is_descending = sort.removeprefix("-"), sort.startswith("-")

    def key(row: Row) -> tuple[bool, Any] | None:
        value = row["metrics"].get(name, row["parameters"].get(name, row.get(name)))
        if isinstance(value, str) and not _NUMBER.fullmatch(value):
            return True, value
        number = float(value) if isinstance(value, str | int | float) else math.nan
        return None if math.isnan(number) else (False, number)

    known = {*rows[0], *(k for row in rows for k in (*row["metrics"], *row["parameters"]))}
    if name not in known:  # Jobs that have yet to start have no metrics, so this is no error.
        warn(f"no experiment has the metric {name!r} to sort by{suggestion(name, known)}")
    having = sorted(filter(key, rows), key=lambda row: key(row) or (), reverse=is_descending)
    return [*having, *filterfalse(key, rows)]


def _metric_names(rows: list[Row], patterns: Iterable[str]) -> list[str]:
    """Losses come first, and then the metrics that most experiments have."""
    counts = Counter(name for row in rows for name in row["metrics"])
    names = sorted(counts, key=lambda name: ("loss" not in name.lower(), -counts[name]))
    chosen = (
        name
        for pattern in patterns
        for name in names
        if name == pattern or fnmatchcase(name, pattern)
    )
    return list(dict.fromkeys(chosen))


def _print_rows(rows: list[Row], patterns: list[str] | None, sort: str | None) -> None:
    names = _metric_names(rows, [(sort or "").removeprefix("-"), *(patterns or ["*"])])
    shown = names if patterns else names[:_MOST_METRICS]

    def cells(row: Row) -> list[str]:
        arguments, values = row["arguments"], row["metrics"]
        if len(arguments) > _WIDEST_ARGUMENTS:
            arguments = f"{arguments[:20]}...{arguments[23 - _WIDEST_ARGUMENTS :]}"
        state = f"{row['state']} ({row['reason']})" if row["reason"] else row["state"]
        figures = ["" if row[key] is None else str(row[key]) for key in _FIGURES]
        figures += [f"{values[name]:.5g}" if name in values else "" for name in shown]
        return [row["signature"], arguments, state, *figures, row["note"]]

    header = ["SIGNATURE", "ARGUMENTS", "STATE", *map(str.upper, _FIGURES), *shown, "NOTE"]
    print_table(header, list(map(cells, rows)))
    if more := len(names) - len(shown):
        warn(f"{more} more metric{'s are' if more > 1 else ' is'} not shown; see --metric or --csv")


def _print_csv(rows: list[Row], metrics: list[str]) -> None:
    parameters = list(dict.fromkeys(key for row in rows for key in row["parameters"]))
    header = list(_IN_CSV)
    for kind, names in (("parameter", parameters), ("metric", metrics)):
        header += [f"{kind}:{name}" if name in header else name for name in names]
    _print_csv_row(header)
    for row in rows:
        cells = [*map(row.get, _IN_CSV), *map(row["parameters"].get, parameters)]
        _print_csv_row([*cells, *map(row["metrics"].get, metrics)])


def _print_csv_row(cells: Iterable[object]) -> None:
    """The writer quotes a carriage return only if its own lines end in one, so that is cut off."""
    line = io.StringIO()
    csv.writer(line, lineterminator="\r\n").writerow(map(_inert, cells))
    print(line.getvalue().removesuffix("\r\n"))


def _inert(cell: object) -> object:
    """A spreadsheet would run text that begins like a formula."""
    is_risky = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
    return f"'{cell}" if is_risky and not _NUMBER.fullmatch(str(cell)) else cell


def _finite_or_text(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)
