"""`resil checkpoints`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from resil.cli._output import print_table
from resil.core import ResilError, UsageError
from resil.core.records.checks import DamagedRecordError
from resil.core.storage import resumable
from resil.core.storage.run_home import RunHome
from resil.core.storage.stores import Location, Url, location, names_in
from resil.core.text import format_duration, format_size, short_path

if TYPE_CHECKING:
    from resil.checkpoint import StoredCheckpoint


def checkpoints(
    directory: Annotated[
        str | None,
        typer.Argument(
            metavar="[DIR]",
            help="This is a folder or a URL of checkpoints. The default is --auto-resume's.",
        ),
    ] = None,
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
    folder = location(directory or resumable.DEFAULT_PARENT)
    loops = _loops_in(folder)
    if not loops and folder == resumable.DEFAULT_PARENT:
        raise UsageError(
            "no run of --auto-resume has trained in this folder; name a Checkpointer's"
        )
    if not loops:
        return _show(folder, verify, export, step)
    if export:
        return _show(_loop_to_export(loops).folder, verify, export, step)
    return max(_show_loop(loop, verify, step) for loop in loops)


class _Loop(NamedTuple):
    run: RunHome
    folder: Location
    saved_at: float  # It is 0 if there is no checkpoint.


def _loops_in(directory: Location) -> list[_Loop]:
    """Return the training loops of --auto-resume in or below a folder, the newest last."""
    from resil.checkpoint import list_checkpoints

    if isinstance(directory, Url):
        folders: list[Location] = [file.parent for file in directory.find(resumable.OBJECTS, 3)]
    else:
        patterns = (f"{'*/' * depth}{resumable.LOOP}{'[0-9a-f]' * 8}" for depth in range(3))
        folders = [folder.absolute() for pattern in patterns for folder in directory.glob(pattern)]
    loops = []
    for folder in folders:
        home = folder.parent.parent if folder.parent.name.startswith("rank-") else folder.parent
        saved_at = max((each.saved_at for each in list_checkpoints(folder)), default=0)
        loops.append(_Loop(RunHome(home), folder, saved_at))
    return sorted(loops, key=lambda loop: loop.saved_at)


def _loop_to_export(loops: list[_Loop]) -> _Loop:
    """A run that is set aside counts only if no other has a checkpoint."""
    loops = [loop for loop in loops if loop.saved_at] or loops
    loops = [loop for loop in loops if not loop.run.is_set_aside()] or loops
    if len(runs := {short_path(loop.run.folder) for loop in loops}) > 1:
        names = ", ".join(sorted(runs))
        raise UsageError(f"there are several runs; name the one to export, of {names}")
    if loops[-1].run.is_set_aside():
        print(f"this is from the run that is set aside in {runs.pop()}")
    return loops[-1]


def _show_loop(loop: _Loop, verify: bool, step: int | None) -> int:
    from resil.checkpoint import list_checkpoints

    record, damage = loop.run.read()
    title = f"{record.command}{' (finished)' * record.is_finished}" if record else "A run"
    print(f"{title}{' (set aside)' * loop.run.is_set_aside()}")
    found = None
    try:
        found = resumable.read_record(loop.folder / resumable.OBJECTS, "loop", "weights", "values")
    except DamagedRecordError as error:
        damage.append(f"{error}, which no resume needs")
    for problem in damage:
        print(problem)
    place = f" at {found['loop']}" if found else ""
    print(f"The loop{place} has its state in {short_path(loop.folder)}\n")
    if found:
        sizes = [[name, format_size(size)] for name, size in found["weights"].items()]
        print_table(["OBJECT", "SIZE"], [*sizes, *([name, ""] for name in found["values"])])
        print()
    if not list_checkpoints(loop.folder):
        print("Nothing is on disk yet.\n")
        return 0
    status = _show(loop.folder, verify, None, step)
    print()
    return status


def _show(directory: Location, verify: bool, export: Path | None, step: int | None) -> int:
    from resil import checkpoint

    found = checkpoint.list_checkpoints(directory)
    if not found:
        absent = ", or does not exist" * (isinstance(directory, Url) and not names_in(directory))
        raise UsageError(
            f"{directory} has no checkpoints{absent}; name the folder that holds step-..."
        )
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
