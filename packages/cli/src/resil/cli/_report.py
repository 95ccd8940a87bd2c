"""`resil report`."""

import json
import os
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from resil import slurm
from resil.cli._experiments import Root, differences
from resil.cli._output import print_table, printable, warn
from resil.core import UsageError
from resil.core.storage.runs import DEFAULT_PARENT, LATEST
from resil.core.system.files import open_private
from resil.core.text import short_path

if TYPE_CHECKING:
    from resil.report.internal import ReportedRun

_MOST_RUNS = 100


def report(
    runs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN]...",
            help="Give run folders or experiments to compare, or get the latest run.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a web page too.")] = None,
    root: Root = None,
) -> None:
    """Show where a run's time went and why it failed, or compare several runs."""
    from resil.report.internal import load_run, pages, words

    folders = _folders(runs or [], root)
    if len(folders) > _MOST_RUNS:
        fix = "choose some with resil status --sort"
        raise UsageError(f"that is {len(folders)} runs, and the limit is {_MOST_RUNS}; {fix}")
    try:
        loaded = [load_run(folder, title) for folder, title in folders.items()]
        run, are_several = loaded[0], len(loaded) > 1
        if not (are_several or run.account or run.metrics):
            log = run.folders[0] / "job.log"
            fix = f"see {short_path(log)}" if log.exists() else "see resil status"
            raise UsageError(f"{run.title} has no events of resil launch; {fix}")
        if html:
            page = pages.page(run) if run.account and not are_several else pages.comparison(loaded)
            with open(html, "wb", opener=open_private) as file:
                file.write(page.encode(errors="backslashreplace"))
    except OSError as error:
        raise UsageError(f"cannot use {error.filename}: {error.strerror}") from None
    if as_json:
        if are_several:
            reports = list(map(words.run_as_json, loaded))
            print(json.dumps({"version": words.JSON_VERSION, "runs": reports}))
        else:
            print(json.dumps(words.run_as_json(run)))
        return
    if run.account and not are_several:
        _print_one(run)
    else:
        print_table(*words.comparison_rows(loaded))
    if html:
        print(f"Wrote {html}.")


def _print_one(run: "ReportedRun") -> None:
    from resil.report.internal import words

    account = run.account
    assert account
    lines = [run.title, words.headline(account), *words.facts(run), ""]
    if account.fatal:
        lines += [*words.failure_story(account.fatal).splitlines(), ""]
    print(*map(printable, lines), sep="\n")
    print_table(["PART", "TIME", "SHARE"], words.time_rows(account))
    print("", *words.costs(account), sep="\n")
    if rows := words.interruption_rows(account):
        print()
        print_table(["INTERRUPTED", "AFTER STEP", "COST", "STEPS REDONE", "CAUSE"], rows)
    if remarks := words.remarks(account):
        print("", *map(printable, remarks), sep="\n")


def _folders(runs: list[str], root: str | None) -> dict[Path, str]:
    """Return each run's folder with its title."""
    from resil.slurm.internal import find_sheep

    shepherd = cache(lambda: slurm.Shepherd(root, warn))
    if not runs:
        folders = [] if root else [LATEST]
        folders += shepherd().tracker.root.path.glob("experiments/*")
        records = [folder / name for folder in folders for name in ("events", "metrics")]
        if not (found := list(filter(Path.is_dir, records))):
            raise UsageError("there is no run here; name its folder, signature or job id")
        runs = [str(max(found, key=lambda record: record.stat().st_mtime).parent)]
    titles, flock = {}, []
    for run in runs:
        places = (Path(run), DEFAULT_PARENT / run)
        if folder := next((place for place in places if _is_a_run(place)), None):
            titles[folder.resolve()] = short_path(folder.resolve())
        elif os.sep in run or run == ".":
            raise UsageError(f"{run} is no run folder; name a run's --run-dir")
        else:
            for sheep in find_sheep(shepherd(), run):
                flock.append(sheep)
                path = short_path(sheep.folder)
                titles[sheep.folder] = f"{path} ({sheep.name})" if sheep.name else path
    if len(titles) > 1:
        labels = zip(flock, differences(flock), strict=True)
        titles |= {sheep.folder: f"{sheep.sig} {label}" for sheep, label in labels}
    return titles


def _is_a_run(folder: Path) -> bool:
    return os.path.isdir(folder / "events") or os.path.isdir(folder / "metrics")
