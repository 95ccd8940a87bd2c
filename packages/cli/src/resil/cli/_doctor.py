"""`resil doctor`."""

import os
import textwrap
from collections import Counter
from typing import Annotated

import typer

from resil.core.storage.stores import location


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
    from resil.doctor.internal import examine

    if os.environ.get("SLURM_PROCID", "0") != "0" and int(os.environ.get("SLURM_NTASKS", 1)) > 1:
        return 0  # srun has started one for each task, and the first tries the other nodes.
    counts = Counter[str]()
    for finding in examine(location(checkpoint_dir), with_training=not quick):
        counts[finding.verdict] += 1
        lead = f"{finding.verdict:<8} {finding.topic:<9} "
        text = f"{finding.text}. {finding.advice}"
        wrapper = textwrap.TextWrapper(100, lead, " " * len(lead), break_on_hyphens=False)
        print(wrapper.fill(text), flush=True)
    print(f"\nProblems: {counts['problem']}. Warnings: {counts['warning']}.")
    return int(counts["problem"] > 0)
