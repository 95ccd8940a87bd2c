"""`resil status`, `resil logs` and `resil cancel`."""

import json
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from resil import slurm
from resil.cli._output import print_table, warn
from resil.core import ResilError, UsageError
from resil.core.text import short_path
from resil.launch._output.secrets import mask_command

if TYPE_CHECKING:
    from resil.slurm import Sheep, Shepherd

Root = Annotated[
    str | None, typer.Option(metavar="DIR", help="Look here, not in the project's .resil.")
]
_ID_HELP = "Give a signature, the start of one, or a job id."
_FEWEST_DIGITS = 4
_LOG_POLL_S = 0.2
_FIRST_GAP_S, _LONGEST_GAP_S = 1.0, 30.0  # The gap between questions to Slurm grows.
_WATCH_GAP_S = 5.0
_WIDEST_ARGUMENTS = 60


def status(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help=_ID_HELP)] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until all jobs end.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    root: Root = None,
) -> None:
    """Show the state and the progress of each experiment."""
    shepherd = slurm.Shepherd(root, warn)
    while True:
        shepherd.update()
        flock = [s for each in ids for s in _find(shepherd, each)] if ids else shepherd.flock()
        rows = list(map(_row, flock, differences(flock)))
        if as_json:
            print(json.dumps({"version": 1, "experiments": rows}), flush=True)
        elif rows:
            print("\033[H\033[J" if watch and sys.stdout.isatty() else "", end="")
            _print_rows(rows)
        else:
            print(f"no experiment in {short_path(shepherd._root.path)} yet; see resil submit")
        if not watch or all(sheep.is_done() for sheep in flock):
            return
        sys.stdout.flush()
        time.sleep(_WATCH_GAP_S)


def logs(
    id_: Annotated[str, typer.Argument(metavar="ID", help=_ID_HELP)],
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Follow it to its end.")] = False,
    rank: Annotated[int | None, typer.Option(metavar="N", help="Show only this rank.")] = None,
    root: Root = None,
) -> None:
    """Show an experiment's output, from all of its jobs."""
    shepherd = slurm.Shepherd(root, warn)
    sheep = _find_one(shepherd, id_)
    log = sheep.log if rank is None else sheep.folder / f"rank-{rank}.log"
    if follow and not sheep.is_done():
        wait_for(shepherd, [sheep], (log, 0))
    elif log.exists():
        _copy(log, 0)
    else:
        ranks = sorted(int(file.stem[5:]) for file in sheep.folder.glob("rank-[0-9]*.log"))
        hint = (
            f"its ranks are {ranks[0]} to {ranks[-1]}" if ranks else f"the job is {sheep.state()}"
        )
        raise ResilError(f"there is no {short_path(log)}; {hint}")


def cancel(
    ids: Annotated[
        list[str], typer.Argument(metavar="ID...", help=f"{_ID_HELP} An array's id works too.")
    ],
    root: Root = None,
) -> None:
    """Cancel experiments. Their workers get a notice first."""
    shepherd = slurm.Shepherd(root, warn)
    shepherd.update()
    flock = []
    for each in ids:
        flock += _find(shepherd, each)
        if each != flock[-1].job_id and shepherd.get_sheep_from_job_id(each):
            sheep = flock[-1]
            raise UsageError(
                f"job {each} was replaced by {sheep.job_id}; cancel that, or {sheep.sig}"
            )
    over = {sheep.sig: sheep.state() for sheep in flock if sheep.is_done()}
    for sheep in flock:
        shepherd.cancel_lazy(sheep)
    shepherd.commit()
    for sheep in flock:
        done = f"was {over[sheep.sig]} already" if sheep.sig in over else "is cancelled"
        print(f"{sheep.sig}: job {sheep.job_id or '(none)'} {done}")


def wait_for(shepherd: "Shepherd", flock: "list[Sheep]", log: tuple[Path, int] | None) -> int:
    """Wait for as long as the jobs take. Return the status of the first that did not complete."""
    gap_s, ask_at, said = _FIRST_GAP_S, 0.0, ""
    path, offset = log or (None, 0)
    while True:
        if time.monotonic() >= ask_at:
            shepherd.update()
            ask_at, gap_s = time.monotonic() + gap_s, min(gap_s * 1.1, _LONGEST_GAP_S)
        is_over = all(sheep.is_done() for sheep in flock)
        offset = _copy(path, offset) if path else 0
        states = Counter(map(_state, flock))
        now = ", ".join(f"{n} {state}" if len(flock) > 1 else state for state, n in states.items())
        if now != said:
            warn(said := now)
        if is_over:
            break
        time.sleep(_LOG_POLL_S if path else _FIRST_GAP_S)
    for sheep in flock:
        if sheep.state() != "COMPLETED":
            if note := _row(sheep, "")["note"]:
                warn(f"{sheep.sig}: {note}")
            return (sheep._record and sheep._record.exit_status) or 1
    return 0


def differences(flock: "list[Sheep]") -> list[str]:
    """For each experiment, return those of its arguments that not all of them have."""
    parts = [_parts(sheep) for sheep in flock]
    common = set.intersection(*map(set, parts)) if len(flock) > 1 else set()
    shown: dict[tuple[str, ...], str] = {}
    for part in {part for each in parts for part in each} - common:
        shown[part] = mask_command(part)
    return [" ".join(shown[part] for part in each if part not in common) for each in parts]


def _parts(sheep: "Sheep") -> list[tuple[str, ...]]:
    """Split the command into parts to compare. An option stays together with its value."""
    target, *args = sheep.argv
    parts: list[tuple[str, ...]] = [(f"({sheep.name})",)] if sheep.name else []
    parts.append((short_path(target),))
    for word in args:
        last = parts[-1]
        is_value = not word.startswith("-") or word[1:2].isdigit()
        if is_value and len(last) == 1 and last[0].startswith("-") and "=" not in last[0]:
            parts[-1] = (*last, word)
        else:
            parts.append((word,))
    return parts


def find_experiment(id_: str) -> "Sheep":
    return _find_one(slurm.Shepherd(None, warn), id_)


def _find(shepherd: "Shepherd", id_: str) -> "list[Sheep]":
    """An array's id finds all its jobs. A short number may be a job's, so it is never a prefix."""
    if sheep := shepherd.get_sheep_from_job_id(id_):
        return [sheep]
    if array := [each for each in shepherd.flock() if (each.job_id or "").startswith(f"{id_}_")]:
        return array
    may_be_prefix = not id_.isdecimal() or len(id_) >= _FEWEST_DIGITS
    if may_be_prefix and (sheep := shepherd.get_sheep_from_sig(id_)):
        return [sheep]
    root = short_path(shepherd._root.path)
    raise UsageError(f"no experiment or job {id_!r} in {root}; see resil status")


def _find_one(shepherd: "Shepherd", id_: str) -> "Sheep":
    first, *others = _find(shepherd, id_)
    if others:
        raise UsageError(f"{id_} is an array; name one of its jobs, such as {first.job_id}")
    return first


def _state(sheep: "Sheep") -> str:
    return f"{sheep.state()} ({sheep.reason})" if sheep.reason else str(sheep.state())


def _row(sheep: "Sheep", arguments: str) -> dict[str, Any]:
    from resil.slurm._state.progress import read_progress

    folder, state, record = str(sheep.folder), sheep.state(), sheep._record
    progress = read_progress(folder)
    has_run = record is not None
    cause = progress.cause if has_run and sheep.is_done() and state != "COMPLETED" else None
    notes = [cause, record and record.note]
    if has_run and progress.began_again:
        notes.append("requeued, with no sign of having resumed")
    if has_run and progress.changed_files:
        notes.append(f"{progress.changed_files[0]} has changed")
    if state == "FAILED" and not any(notes):
        notes.append(f"see resil logs {sheep.sig}")
    return {
        "signature": sheep.sig,
        "name": sheep.name,
        "arguments": arguments,
        "state": state,
        "reason": sheep.reason or None,
        "job": sheep.job_id,
        "restarts": progress.restarts if has_run else 0,
        "requeues": record.requeues if record else 0,
        "step": progress.step,
        "cause": cause,
        "not_resumed": has_run and progress.began_again,
        "note": "; ".join(note for note in notes if note),
        "folder": folder,
    }


def _print_rows(rows: list[dict[str, Any]]) -> None:
    def cells(row: dict[str, Any]) -> list[str]:
        arguments = row["arguments"]
        if len(arguments) > _WIDEST_ARGUMENTS:
            arguments = "..." + arguments[3 - _WIDEST_ARGUMENTS :]
        state = f"{row['state']} ({row['reason']})" if row["reason"] else row["state"]
        figures = (row[key] for key in ("job", "restarts", "requeues", "step", "note"))
        return [row["signature"], arguments, state, *("" if f is None else str(f) for f in figures)]

    header = ["SIGNATURE", "ARGUMENTS", "STATE", "JOB", "RESTARTS", "REQUEUES", "STEP", "NOTE"]
    print_table(header, list(map(cells, rows)))


def _copy(log: Path, offset: int) -> int:
    """Print the log from `offset` on. Opening it anew each time makes NFS look for more."""
    with suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(offset)
        while block := file.read(1 << 16):
            sys.stdout.buffer.write(block)
        sys.stdout.flush()
        return file.tell()
    return offset
