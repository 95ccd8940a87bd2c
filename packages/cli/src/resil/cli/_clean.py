"""`resil clean`."""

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
        str, typer.Option(metavar="7d", show_default=False, help="Leave what has changed since.")
    ] = "0",
    remove: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND", help="Delete the checkpoints, runs or clones that it shows."),
    ] = None,
    root: Root = None,
) -> None:
    """Show what finished runs, old checkpoints and unused clones take."""
    from resil.cli._leftovers import Leftovers

    kinds = {word.strip() for each in remove or () for word in each.split(",")}
    for word in kinds - set(_KINDS):
        raise UsageError(f"--remove takes checkpoints, runs or clones, not {word!r}")
    age_s, shepherd = parse_duration(older_than), slurm.Shepherd(root, warn)
    with ExitStack() as stack:
        if kinds and shepherd._root.path.exists():  # Meanwhile, nobody can submit one of them.
            stack.enter_context(shepherd._root.locked())
        chosen = select(shepherd, ids, states or (None if ids else ["completed"]), name)
        leftovers = Leftovers(shepherd, chosen, age_s, with_the_rest=not (ids or states or name))
        items = [each for each in leftovers.items if each.kind in (kinds or _KINDS)]
        if kinds:
            leftovers.move_to_trash(items)
    if kinds:
        leftovers.empty_trash()  # This can take long, so it holds no lock.
    items.sort(key=lambda each: -each.size)
    if rows := [[i.kind, format_size(i.size), short_path(i.path), i.what] for i in items]:
        print_table(["KIND", "SIZE", "PLACE", "WHAT IT IS"], rows[:_MOST_LISTED])
        print(f"and {len(rows) - _MOST_LISTED:,} smaller ones\n" * (len(rows) > _MOST_LISTED))
    for kind in _KINDS:
        if sizes := [each.size for each in items if each.kind == kind]:
            total = f"{format_size(sum(sizes))} in {len(sizes):,} folder{'s' * (len(sizes) > 1)}"
            print(f"removed {kind}: {total}" if kinds else f"--remove {kind} would free {total}")
    for reason in leftovers.kept:
        print(f"kept {reason}")
    if not items:
        print("there is nothing to remove")
