"""`resil checkpoints`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from resil import slurm
from resil.cli._output import print_table, warn
from resil.cli._state_folders import StateFolder, find_states
from resil.cli._trainer_checkpoints import TrainerCheckpoint
from resil.core import ResilError, UsageError
from resil.core.records.checks import DamagedRecordError
from resil.core.storage import resumable
from resil.core.storage.stores import Location, Url, location, names_in
from resil.core.text import format_duration, format_size, short_path

if TYPE_CHECKING:
    from resil.checkpoint import StoredCheckpoint

    Checkpoint = StoredCheckpoint | TrainerCheckpoint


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
    if directory:
        states = find_states(location(directory), other_levels=2)
    else:
        states = _states_of_this_project()
    if directory and not states:
        folder = location(directory)
        return _show(_checkpoints_in(folder), folder, verify, export, step)
    if export:
        state = _state_to_export(states)
        if not state.checkpoints:
            raise UsageError(f"{short_path(state.folder)} has no checkpoints yet")
        return _show(state.checkpoints, state.folder, verify, export, step)
    return max(_show_state(state, verify, step) for state in states)


def _states_of_this_project() -> list[StateFolder]:
    experiments = slurm.Shepherd(None, warn).tracker.root.path / "experiments"
    states = [
        *find_states(resumable.DEFAULT_PARENT, other_levels=0),
        *find_states(experiments, other_levels=0),
    ]
    if not states:
        raise UsageError(
            "no run of --auto-resume has trained in this folder; name its --checkpoint-dir, or a "
            "Checkpointer's folder"
        )
    return sorted(states, key=lambda state: state.saved_at)


def _checkpoints_in(directory: Location) -> "list[StoredCheckpoint]":
    from resil.checkpoint import list_checkpoints

    if found := list_checkpoints(directory):
        return found
    is_absent = isinstance(directory, Url) and not names_in(directory)
    absent = ", or does not exist" if is_absent else ""
    raise UsageError(f"{directory} has no checkpoints{absent}; name the folder that holds step-...")


def _state_to_export(states: list[StateFolder]) -> StateFolder:
    """A run that is set aside counts only if no other has a checkpoint."""
    states = [state for state in states if state.saved_at] or states
    states = [state for state in states if not state.run.is_set_aside()] or states
    if len(runs := {short_path(state.run.folder) for state in states}) > 1:
        names = ", ".join(sorted(runs))
        raise UsageError(f"there are several runs; name the one to export, of {names}")
    if states[-1].run.is_set_aside():
        print(f"this is from the run that is set aside in {runs.pop()}")
    return states[-1]


def _show_state(state: StateFolder, verify: bool, step: int | None) -> int:
    record, damage = state.run.read()
    title = record.command if record else "A run"
    if record and record.is_finished:
        title += " (finished)"
    if state.run.is_set_aside():
        title += " (set aside)"
    print(title)
    # Lightning's callback has such a folder without --auto-resume too, and then no record.
    if record or state.kind == "loop":
        for problem in damage:
            print(problem)
    for problem in state.damage:
        print(problem)
    if state.kind == "loop":
        _describe_loop(state.folder)
    else:
        name = "Lightning" if state.kind == "lightning" else "transformers"
        print(f"The {name} Trainer has its state in {short_path(state.folder)}\n")
    status = 1 if state.damage else 0
    if state.checkpoints:
        status |= _show(state.checkpoints, state.folder, verify, None, step)
    elif not state.damage:
        print("Nothing is on disk yet.")
    print()
    return status


def _describe_loop(folder: Location) -> None:
    found = None
    try:
        found = resumable.read_record(folder / resumable.OBJECTS, "loop", "weights", "values")
    except DamagedRecordError as error:
        print(f"{error}, which no resume needs")
    place = f" at {found['loop']}" if found else ""
    print(f"The loop{place} has its state in {short_path(folder)}\n")
    if found:
        sizes = [[name, format_size(size)] for name, size in found["weights"].items()]
        print_table(["OBJECT", "SIZE"], [*sizes, *([name, ""] for name in found["values"])])
        print()


def _show(
    found: "Sequence[Checkpoint]",
    directory: Location,
    verify: bool,
    export: Path | None,
    step: int | None,
) -> int:
    chosen = [checkpoint for checkpoint in found if step in (None, checkpoint.step)]
    if not chosen:
        steps = ", ".join(str(checkpoint.step) for checkpoint in found[-10:])
        raise UsageError(f"{short_path(directory)} has no step {step}; choose from {steps}")
    if export:
        _export_newest(chosen, export, must_be_finite=step is None)
        return 0
    return _list(chosen, verify)


def _export_newest(chosen: "Sequence[Checkpoint]", file: Path, *, must_be_finite: bool) -> None:
    from resil.checkpoint import export_checkpoint

    for checkpoint in reversed(chosen):
        step = checkpoint.step
        if flaw := checkpoint.damage(verify=True) or (must_be_finite and _bad_numbers(checkpoint)):
            print(f"passing over step {step}: {flaw}")
            continue
        if isinstance(checkpoint, TrainerCheckpoint):
            raise UsageError(
                f"step {step} is the Trainer's own checkpoint, and needs no export; load it from "
                f"{short_path(checkpoint.path)}"
            )
        export_checkpoint(checkpoint, file)
        print(f"wrote step {step} to {file}")
        return
    raise ResilError("there is no whole checkpoint to export")


def _list(chosen: "Sequence[Checkpoint]", verify: bool) -> int:
    # A Trainer's checkpoints are not all in one folder, so each needs its path.
    has_paths = any(isinstance(checkpoint, TrainerCheckpoint) for checkpoint in chosen)
    rows, status = [], 0
    for checkpoint in chosen:
        damage = checkpoint.damage(verify=verify)
        flaw = f"damaged: {damage}" if damage else _bad_numbers(checkpoint)
        age_s = max(0, round(time.time() - checkpoint.saved_at))
        row = [
            str(checkpoint.step),
            format_size(checkpoint.size) if checkpoint.saved_at else "",
            format_duration(age_s) if checkpoint.saved_at else "",
            str(checkpoint.world_size or ""),
            flaw or _health(checkpoint, verify),
        ]
        rows.append([*row, short_path(checkpoint.path)] if has_paths else row)
        status = 1 if flaw else status
    header = ["STEP", "SIZE", "AGE", "RANKS", "HEALTH"]
    print_table([*header, "PATH"] if has_paths else header, rows)
    return status


def _bad_numbers(checkpoint: "Checkpoint") -> str | None:
    return checkpoint.nonfinite and f"not finite: {checkpoint.nonfinite}"


def _health(checkpoint: "Checkpoint", verify: bool) -> str:
    doubt = "; it was saved after an exception" if checkpoint.is_suspect else ""
    return ("verified" if verify else "complete") + doubt
