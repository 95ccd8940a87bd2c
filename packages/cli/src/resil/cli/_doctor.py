"""`resil doctor`."""

import textwrap
from collections import Counter
from itertools import chain
from typing import Annotated

import typer

from resil.core.storage.stores import Url, location


def doctor(
    checkpoint_dir: Annotated[
        str,
        typer.Option(
            metavar="DIR",
            help="Check this folder or URL, and not the current one.",
            show_default=False,
        ),
    ] = ".",
    quick: Annotated[bool, typer.Option("--quick", help="Leave out the training job.")] = False,
) -> int:
    """Check that this machine can keep a run alive."""
    from resil.doctor import _machine, _slurm, _training

    counts, place = Counter[str](), location(checkpoint_dir)
    for finding in chain(
        _machine.versions(),
        _machine.memory(),
        _machine.store(place) if isinstance(place, Url) else _machine.folder(place.expanduser()),
        _machine.addresses(),
        _slurm.preemption(),
        () if quick else _training.drill(),
    ):
        counts[finding.verdict] += 1
        lead = f"{finding.verdict:<8} {finding.topic:<9} "
        text = f"{finding.text}. {finding.advice}"
        wrapper = textwrap.TextWrapper(100, lead, " " * len(lead), break_on_hyphens=False)
        print(wrapper.fill(text), flush=True)
    print(f"\nProblems: {counts['problem']}. Warnings: {counts['warning']}.")
    return int(counts["problem"] > 0)
