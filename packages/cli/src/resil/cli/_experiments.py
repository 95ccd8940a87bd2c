"""`resil logs` and `resil cancel`, and what all the commands for experiments share."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from resil import slurm
from resil.cli._output import warn
from resil.core import ResilError, UsageError
from resil.core.masking import mask_command, mask_text
from resil.core.text import short_path

if TYPE_CHECKING:
    from resil.slurm import Sheep, Shepherd

_ID_HELP = "Give a signature or the start of one, a job id, or a name."
_NAME = "\0"  # It marks the part that is an experiment's name, as no argument can hold it.
STATE_HELP = "Take only those in this state, as in failed or running."
NAME_HELP = "Take only those whose name matches, as in 'ablation-*'."

Root = Annotated[
    str | None, typer.Option(metavar="DIR", help="Look here, not in the project's .resil.")
]
Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help=_ID_HELP)]
States = Annotated[list[str] | None, typer.Option("--state", metavar="STATE", help=STATE_HELP)]
Name = Annotated[str | None, typer.Option("--name", metavar="PATTERN", help=NAME_HELP)]


def select(
    shepherd: "Shepherd", ids: Sequence[str] | None, states: Sequence[str] | None, name: str | None
) -> "list[Sheep]":
    """Ask Slurm, and return the experiments that pass every filter."""
    shepherd.update()
    return matching(shepherd, ids, states, name)


def matching(
    shepherd: "Shepherd", ids: Sequence[str] | None, states: Sequence[str] | None, name: str | None
) -> "list[Sheep]":
    """Return those that passed every filter when Slurm was last asked. No id stands for all."""
    from resil.slurm.internal import find_sheep, has_name, state_filter

    if name == "":
        raise UsageError("--name is empty; give a name or a pattern")
    is_wanted = state_filter(states or ())
    flock = (
        [sheep for id_ in ids for sheep in find_sheep(shepherd, id_)] if ids else shepherd.flock()
    )
    named = (sheep for sheep in flock if name is None or has_name(sheep.experiment, name))
    return list({sheep.sig: sheep for sheep in named if is_wanted(sheep.state())}.values())


def logs(
    id_: Annotated[str, typer.Argument(metavar="ID", help=_ID_HELP)],
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Follow it to its end.")] = False,
    rank: Annotated[int | None, typer.Option(metavar="N", help="Show only this rank.")] = None,
    root: Root = None,
) -> None:
    """Show an experiment's output, from all of its jobs."""
    shepherd = slurm.Shepherd(root, warn)
    sheep = find_one(shepherd, id_)
    log = sheep.log if rank is None else sheep.folder / f"rank-{rank}.log"
    if follow and not sheep.is_done():
        wait_for(shepherd, [sheep], (log, 0))
    elif log.exists() and (rank is not None or log.stat().st_size):
        _copy(log, 0)
    else:
        ranks = sorted(int(file.stem[5:]) for file in sheep.folder.glob("rank-[0-9]*.log"))
        hint = (
            f"its ranks are {ranks[0]} to {ranks[-1]}" if ranks else f"the job is {sheep.state()}"
        )
        raise ResilError(f"there is no {short_path(log)}; {hint}")


def cancel(ids: Ids = None, states: States = None, name: Name = None, root: Root = None) -> None:
    """Cancel experiments. Their workers get a notice first."""
    if not (ids or states or name):
        raise UsageError("say what to cancel: give an id, --state pending, or --name '*' for all")
    shepherd = slurm.Shepherd(root, warn)
    flock = select(shepherd, ids, states, name)
    for id_ in ids or ():
        if (sheep := shepherd.get_sheep_from_job_id(id_)) and id_ != sheep.job_id:
            raise UsageError(
                f"job {id_} was replaced by {sheep.job_id}; cancel that, or {sheep.sig}"
            )
    if not ids:
        flock = [sheep for sheep in flock if not sheep.is_done()]
    if not flock:
        print("no live job matches, so nothing was cancelled")
    over = {sheep.sig: sheep.state() for sheep in flock if sheep.is_done()}
    for sheep in flock:
        shepherd.cancel_lazy(sheep)
    shepherd.commit()
    for sheep in flock:
        done = f"was {over[sheep.sig]} already" if sheep.sig in over else "is cancelled"
        print(f"{sheep.sig}: job {sheep.job_id or '(none)'} {done}")


def wait_for(shepherd: "Shepherd", flock: "list[Sheep]", log: tuple[Path, int] | None) -> int:
    """Wait for as long as the jobs take. Return the status of the first that did not complete."""
    from resil.slurm.internal import await_ends, note_on

    path, offset = log or (None, 0)

    def show_more() -> None:
        nonlocal offset
        offset = _copy(path, offset) if path else 0

    await_ends(shepherd, flock, warn, show_more)
    for sheep in flock:
        if sheep.state() != "COMPLETED":
            if note := note_on(sheep):
                warn(f"{sheep.sig}: {note}")
            return (sheep.record and sheep.record.exit_status) or 1
    return 0


def differences(flock: "Sequence[Sheep]") -> list[str]:
    """For each experiment, return those of its arguments that not all of them have."""
    return [" ".join(map(_masked, parts)) for parts in differing_parts(flock)]


def differing_parts(flock: "Sequence[Sheep]") -> list[list[tuple[str, ...]]]:
    targets = {target: short_path(target) for target in {s.experiment.target for s in flock}}
    parts = [_parts(sheep, targets[sheep.experiment.target]) for sheep in flock]
    common = set.intersection(*map(set, parts)) if len(flock) > 1 else set()
    return [[part for part in own if part not in common] for own in parts]


@cache
def _masked(part: tuple[str, ...]) -> str:
    return mask_text(part[1]) if part[0] == _NAME else mask_command(part)


def _parts(sheep: "Sheep", target: str) -> list[tuple[str, ...]]:
    """Split the command into parts to compare. An option stays together with its value."""
    parts: list[tuple[str, ...]] = [(_NAME, f"({sheep.name})")] if sheep.name else []
    parts.append((target,))
    for word in sheep.experiment.args:
        if sheep.experiment.env and word.lstrip("+").startswith(("hydra.", "hydra/")):
            continue  # These say how a Hydra sweep was launched, and not what it runs.
        last = parts[-1]
        is_value = not word.startswith("-") or word[1:2].isdigit()
        is_option = len(last) == 1 and last[0].startswith("-") and not last[0][1:2].isdigit()
        if is_value and is_option and "=" not in last[0]:
            parts[-1] = (*last, word)
        else:
            parts.append((word,))
    return parts


def find_one(shepherd: "Shepherd", id_: str) -> "Sheep":
    from resil.slurm.internal import find_sheep

    first, *others = find_sheep(shepherd, id_)
    if others:
        kind = "is an array" if (first.job_id or "").startswith(f"{id_}_") else "names several"
        raise UsageError(f"{id_} {kind}; name one of its jobs, such as {first.job_id}")
    return first


def _copy(log: Path, offset: int) -> int:
    """Print the log from `offset` on. Opening it anew each time makes NFS look for more."""
    with suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(offset)
        while block := file.read(1 << 16):
            sys.stdout.buffer.write(block)
        sys.stdout.flush()
        return file.tell()
    return offset
