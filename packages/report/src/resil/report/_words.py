"""Put an account into sentences, table rows and JSON."""

import re
import time
from typing import Any

from resil.core import ExitStatus
from resil.core.text import format_duration
from resil.report._account import Account

JSON_VERSION = 1

_WORTH_A_HINT_S = 1.0
_HINTS = {
    "stop": "Exit handlers, a SIGTERM handler and a large process's memory all make it longer.",
    "start": "A warm start skips the imports; the launcher's log says why one was cold.",
    "set-up": "On one node, --restart-mode standby does it ahead of time. Otherwise, cache what "
    "the script works out from its data.",
    "process group": "It waits for the slowest rank, so look at what comes before it on that one.",
    "DDP": "Its constructor sends every weight to all ranks. If they all use one seed, "
    "init_sync=False leaves that out.",
    "restore": "A disk is far slower than a snapshot, so call snapshot() in each step.",
    "first step": "It includes the start of the loader's workers, and torch.compile's tracing. "
    "Compiling each repeated block, and not the whole model, traces only one of them.",
}


def clock(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def state(account: Account) -> str:
    words: dict[int | None, str] = {
        None: "last heard of",
        ExitStatus.FINISHED: "finished",
        ExitStatus.STOPPED: "stopped",
        ExitStatus.INTERRUPTED: "interrupted",
    }
    return words.get(account.status, f"failed with status {account.status}")


def headline(account: Account) -> str:
    step = f" at step {account.step:,}" if account.step and not _has_blind_restart(account) else ""
    wall = format_duration(account.wall_s)
    return f"Goodput {account.goodput:.1%} of {wall}; {state(account)}{step}"


def _has_blind_restart(account: Account) -> bool:
    resumed = account.interruptions[: None if account.status == ExitStatus.FINISHED else -1]
    return any(each.steps_redone is None for each in resumed)


def time_rows(account: Account) -> list[list[str]]:
    wall_s = account.wall_s or 1
    return [[part, format_duration(s), f"{s / wall_s:.1%}"] for part, s in account.seconds.items()]


def interruption_rows(account: Account) -> list[list[str]]:
    rows = []
    for each in account.interruptions:
        redone = "?" if each.steps_redone is None else str(each.steps_redone)
        rows.append([clock(each.at), format_duration(each.cost_s), redone, each.cause])
    return rows


def remarks(account: Account) -> list[str]:
    said = [f"Training went on although {problem}." for problem in account.bad_numbers[:1]]
    if rollbacks := account.rollbacks:
        times = "once" if len(rollbacks) == 1 else f"{len(rollbacks)} times"
        steps = ", ".join(dict.fromkeys(str(step) for step, _ in rollbacks))
        skips = ", ".join(dict.fromkeys(str(step) for step, skip in rollbacks if skip))
        skipped = f"Skipped the update of step {skips}." if skips else "No update was skipped."
        said.append(f"Rolled back {times}, as the numbers went bad at step {steps}. {skipped}")
    said += [
        f"In the last steps that were timed, {each.describe()}." for each in account.stragglers
    ]
    said += _recovery(account.phases)
    if (interval_s := account.best_interval_s) is not None:
        said.append(
            f"Save about every {format_duration(interval_s)}: a failure came every "
            f"{format_duration(account.failure_gap_s or 0)} of training, and a save holds it up "
            f"for {format_duration(account.save_cost_s or 0)}."
        )
    else:
        has_failed = account.failure_gap_s is not None
        lacking = "no save by one of resil's savers" if has_failed else "no failure"
        said.append(f"No checkpoint interval is suggested, as there was {lacking}.")
    if not account.sees_steps:
        said.append("No optimizer step was seen, so all of each attempt counts as training.")
    elif _has_blind_restart(account):
        said.append(
            "? marks a restart that did not show its step. What it redid counts as training."
        )
    if account.skipped:
        said.append(f"{account.skipped:,} lines of the events could not be read.")
    return said


def _recovery(phases: dict[str, float]) -> list[str]:
    if not phases:
        return []
    parts = ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in phases.items())
    largest = max(phases, key=phases.__getitem__)
    has_hint = phases[largest] >= _WORTH_A_HINT_S and largest in _HINTS
    hint = [f"The largest is {largest}. {_HINTS[largest]}"] if has_hint else []
    return [f"A typical recovery has these phases: {parts}.", *hint]


def as_json(account: Account) -> dict[str, Any]:
    return {
        "version": JSON_VERSION,
        "exit_status": account.status,
        "began": account.began,
        "wall_s": account.wall_s,
        "goodput": account.goodput,
        "step": account.step,
        "seconds": {re.sub("[- ]", "_", part): s for part, s in account.seconds.items()},
        "interruptions": [
            {"time": i.at, "cause": i.cause, "cost_s": i.cost_s, "steps_redone": i.steps_redone}
            for i in account.interruptions
        ],
        "rollbacks": [{"step": step, "skipped": skip} for step, skip in account.rollbacks],
        "recovery_phases_s": account.phases,
        "stragglers": [each._asdict() for each in account.stragglers],
        "mean_time_to_failure_s": account.failure_gap_s,
        "mean_save_s": account.save_cost_s,
        "suggested_interval_s": account.best_interval_s,
        "skipped_lines": account.skipped,
    }
