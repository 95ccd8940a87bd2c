"""`resil report`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from resil.cli._experiments import find_experiment
from resil.cli._output import print_table
from resil.core import UsageError
from resil.core.text import short_path


def report(
    run: Annotated[
        str | None,
        typer.Argument(
            metavar="RUN", help="Give a run folder, a signature or a job id, or get the latest run."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a web page too.")] = None,
) -> None:
    """Show where a run's time went."""
    from resil.report import _words
    from resil.report._account import account_for
    from resil.report._page import page
    from resil.report._reading import read_run

    folder = _folder(run)
    try:
        account = account_for(read_run(folder))
        if account is None:
            raise UsageError(
                f"{short_path(folder)} has no events of resil launch; name a run folder"
            )
        if html:
            html.write_text(page(account, short_path(folder)), "utf-8", "backslashreplace")
    except OSError as error:
        raise UsageError(f"cannot use {error.filename}: {error.strerror}") from None
    if as_json:
        print(json.dumps(_words.as_json(account)))
        return
    print(f"{short_path(folder)}\n{_words.headline(account)}\n")
    print_table(["PART", "TIME", "SHARE"], _words.time_rows(account))
    if rows := _words.interruption_rows(account):
        print()
        print_table(["INTERRUPTED", "COST", "STEPS REDONE", "CAUSE"], rows)
    print("", *_words.remarks(account), *([f"Wrote {html}."] if html else []), sep="\n")


def _folder(run: str | None) -> Path:
    from resil.launch._output.run_folder import DEFAULT_PARENT

    if run is None:
        folders = [DEFAULT_PARENT / "latest", *DEFAULT_PARENT.parent.glob("experiments/*")]
        if found := [each for each in folders if (each / "events").is_dir()]:
            return max(found, key=lambda each: (each / "events").stat().st_mtime).resolve()
        raise UsageError("there is no run here; name its folder, signature or job id")
    for folder in (Path(run), DEFAULT_PARENT / run):
        if os.path.isdir(folder):
            return folder.resolve()
    if os.sep in run:
        raise UsageError(f"there is no folder {run}; name a run's --run-dir")
    return find_experiment(run).folder
