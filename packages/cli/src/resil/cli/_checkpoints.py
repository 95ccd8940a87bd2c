"""`resil checkpoints`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from resil.cli._output import print_table
from resil.core import ResilError, UsageError
from resil.core.text import format_duration, format_size

if TYPE_CHECKING:
    from resil.checkpoint import StoredCheckpoint


def checkpoints(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="This is a Checkpointer's folder.")
    ],
    verify: Annotated[bool, typer.Option("--verify", help="Read and check every byte.")] = False,
    export: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write the newest whole checkpoint to a file for torch.load."
        ),
    ] = None,
    step: Annotated[int | None, typer.Option(metavar="N", help="Use only this step.")] = None,
) -> int:
    """List, verify or export checkpoints. The exit status is 1 if one is damaged or has NaN."""
    from resil import checkpoint

    found = checkpoint.list_checkpoints(directory)
    if not found:
        raise UsageError(f"{directory} has no checkpoints; name the folder that holds step-...")
    chosen = [each for each in found if step in (None, each.step)]
    if not chosen:
        steps = ", ".join(str(each.step) for each in found[-10:])
        raise UsageError(f"{directory} has no step {step}; choose from {steps}")
    if export:
        for each in reversed(chosen):
            if damage := each.damage(verify=True) or (step is None and _bad_numbers(each)):
                print(f"passing over step {each.step}: {damage}")
                continue
            checkpoint.export_checkpoint(each, export)
            print(f"wrote step {each.step} to {export}")
            return 0
        raise ResilError("there is no whole checkpoint to export")
    damages = [each.damage(verify=verify) for each in chosen]
    rows = [
        [
            str(each.step),
            format_size(each.size) if each.saved_at else "",
            format_duration(max(0, round(time.time() - each.saved_at))) if each.saved_at else "",
            str(each.world_size or ""),
            f"damaged: {damage}" if damage else _bad_numbers(each) or _health(each, verify),
        ]
        for each, damage in zip(chosen, damages, strict=True)
    ]
    print_table(["STEP", "SIZE", "AGE", "RANKS", "HEALTH"], rows)
    return int(any(damages) or any(map(_bad_numbers, chosen)))


def _bad_numbers(checkpoint: "StoredCheckpoint") -> str | None:
    return checkpoint.nonfinite and f"not finite: {checkpoint.nonfinite}"


def _health(checkpoint: "StoredCheckpoint", verify: bool) -> str:
    doubt = "; it was saved after an exception" if checkpoint.is_suspect else ""
    return ("verified" if verify else "complete") + doubt
