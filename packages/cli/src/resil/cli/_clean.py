"""`resil clean`."""

import re
from contextlib import ExitStack
from typing import Annotated

import typer

from resil import slurm
from resil.cli._experiments import Ids, Name, Root, States, select
from resil.cli._output import print_table, warn
from resil.core import UsageError, parse_duration
from resil.core.text import format_size, short_path

_KINDS = ("checkpoints", "runs", "clones")
_MOST_LISTED = 20


def clean(
    ids: Ids = None,
    states: States = None,
    name: Name = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="7d", help="Leave what has changed since.")
    ] = None,
    remove: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND", help="Delete the checkpoints, runs or clones that it shows."),
    ] = None,
    root: Root = None,
) -> None:
    """Show what finished runs, old checkpoints and unused clones take."""
    from resil.cli._leftovers import Leftovers
    from resil.slurm.internal import state_filter

    kinds = {word.strip() for listed in remove or () for word in listed.split(",")}
    if unknown := kinds - set(_KINDS):
        raise UsageError(f"--remove takes checkpoints, runs or clones, not {min(unknown)!r}")
    if older_than is not None and not re.search("[a-z:]", older_than):
        raise UsageError("--older-than needs a unit, as in 12h or 30d")
    age_s, shepherd = parse_duration(older_than or 0), slurm.Shepherd(root, warn)
    with ExitStack() as stack:
        # While the lock is held, nobody can submit one of them.
        if kinds and shepherd.tracker.root.path.exists():
            stack.enter_context(shepherd.tracker.root.locked())
        chosen = select(shepherd, ids, None, name)
        is_wanted = state_filter(states or ["completed"])
        leftovers = Leftovers(shepherd, chosen, is_wanted, age_s, verifies="checkpoints" in kinds)
        if not ids and name is None:
            leftovers.add_what_is_no_experiment()
        items = [item for item in leftovers.items if item.kind in (kinds or _KINDS)]
        if kinds:
            leftovers.move_to_trash(items)
    if kinds:
        leftovers.empty_trash()  # This can take long, so it holds no lock.
    items.sort(key=lambda item: -item.size)
    if rows := [[i.kind, format_size(i.size), short_path(i.path), i.what] for i in items]:
        print_table(["KIND", "SIZE", "PLACE", "WHAT IT IS"], rows[:_MOST_LISTED])
        if len(rows) > _MOST_LISTED:
            print(f"and {len(rows) - _MOST_LISTED:,} smaller ones")
        print()
    for kind in _KINDS:
        if sizes := [item.size for item in items if item.kind == kind]:
            noun = "folders" if len(sizes) > 1 else "folder"
            total = f"{format_size(sum(sizes))} in {len(sizes):,} {noun}"
            print(f"removed {kind}: {total}" if kinds else f"--remove {kind} would free {total}")
    for reason, folders in leftovers.kept.items():
        which = short_path(folders[0]) if len(folders) == 1 else f"{len(folders):,} runs"
        print(f"kept {which}: {reason}")
    if not items:
        print("there is nothing to remove")
