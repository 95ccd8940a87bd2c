"""Put an account into sentences, table rows and JSON."""

import math
import re
import textwrap
import time
from collections.abc import Sequence

import msgspec

from resil.core import ExitStatus
from resil.core.text import format_duration, short_path
from resil.report._account import SNAPSHOTS, Account, Interruption
from resil.report._run import ReportedRun

JSON_VERSION = 1

_WORTH_A_HINT_S, _WORTHWHILE_SHARE = 1.0, 0.01
_UNAVOIDABLE_STEPS = 2  # Even a script that saves after every step can lose so many.
# This is twice the default overhead, and more than the first few snapshots of a short run take.
_COSTLY_SNAPSHOTS_SHARE, _COSTLY_SNAPSHOTS_S = 0.1, 30.0
_MOST_METRICS = 6
_HINTS = {
    "stop": "Exit handlers, a SIGTERM handler and a large process's memory all make it longer.",
    "start": "A warm start skips the imports; the launcher's log says why one was cold.",
    "set-up": "On one node, --restart-mode standby does it ahead of time. Otherwise, cache what "
    "the script works out from its data.",
    "process group": "It waits for the slowest rank, so look at what comes before it on that one.",
    "DDP": "Its constructor sends every weight to all ranks. If they all use one seed, "
    "init_sync=False leaves that out.",
    "restore": "A disk is far slower than a snapshot, so call snapshot() after each step.",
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
    return any(interruption.steps_redone is None for interruption in resumed)


def time_rows(account: Account) -> list[list[str]]:
    wall_s = account.wall_s or 1
    return [[part, format_duration(s), f"{s / wall_s:.1%}"] for part, s in account.seconds.items()]


def costs(account: Account) -> list[str]:
    """Sum up the table of the parts."""
    protection_s, faults_s = account.protection_s, account.faults_s
    said = [
        f"Protection and faults cost {account.cost_share:.1%} of the run: "
        f"{format_duration(protection_s)} for snapshots and saving, and "
        f"{format_duration(faults_s)} for redone steps, hanging and restarting."
    ]
    waits = []
    if account.snapshot_cost_s is not None:
        waits.append(_count_and_mean(account.snapshots, "snapshot", account.snapshot_cost_s))
    if account.save_cost_s is not None:
        waits.append(_count_and_mean(len(account.saves), "save", account.save_cost_s))
    if waits:
        said.append(f"Training waited for {', and for '.join(waits)}.")
    return said


def _count_and_mean(count: int, noun: str, mean_s: float) -> str:
    mean = f"{mean_s * 1000:.3g} ms" if mean_s < 0.1 else format_duration(mean_s)
    return f"1 {noun} of {mean}" if count == 1 else f"{count:,} {noun}s of {mean} on average"


def interruption_rows(account: Account) -> list[list[str]]:
    rows = []
    for interruption in account.interruptions:
        bound = "" if interruption.has_all_steps else "at least "
        redone = "?" if interruption.steps_redone is None else f"{bound}{interruption.steps_redone}"
        step = "?" if interruption.step is None else f"{bound}{interruption.step}"
        rows.append(
            [
                clock(interruption.at),
                step,
                format_duration(interruption.cost_s),
                redone,
                interruption.cause,
            ]
        )
    return rows


def failure_story(interruption: Interruption) -> str:
    """Return all that someone needs who was not there when it failed."""
    failure = interruption.failure
    assert failure
    step = "" if interruption.step is None else f" after step {interruption.step:,}"
    host = f" on {failure.host}" if failure.host else ""
    lines = [f"It failed at {clock(interruption.at)}{step}{host}."]
    details = failure.details or f"Root cause: {failure.cause}"
    if failure.traceback:  # The end of the log would only repeat it.
        details = re.sub(r"\n  The end of .*(\n    \| .*)*", "", details)
    lines += [details, textwrap.indent(failure.traceback.rstrip(), "  ")]
    if reason := failure.remark.removeprefix("not restarting: "):
        lines.append(
            f"Why resil gave up: {reason}" if reason != failure.remark else f"Then: {reason}"
        )
    lines.append(interruption.command and f"Command: {interruption.command}")
    lines.append(f"Log: {short_path(failure.log)}" if failure.log else "")
    return "\n".join(filter(None, lines))


def facts(run: ReportedRun) -> list[str]:
    said = [f"The job has ended, as {run.note}."] if run.note else []
    if len(run.folders) > 1:
        said.append(f"It took {len(run.folders)} launches, from {short_path(run.folders[0])} on.")
    if run.checkpoint:
        step, path = run.checkpoint
        of_step = "" if step is None else f" of step {step:,},"
        said.append(f"The newest checkpoint is{of_step} in {short_path(path)}.")
    elif run.account and run.account.fatal:
        said.append("resil knows of no checkpoint.")
    if latest := [f"{name} {points[-1].value:.5g}" for name, points in run.metrics.items()]:
        more = f", and {len(latest) - _MOST_METRICS} more" if len(latest) > _MOST_METRICS else ""
        said.append(f"The latest metrics are {', '.join(latest[:_MOST_METRICS])}{more}.")
    if origin := run.provenance:
        changes = "" if origin.is_clean else ", with uncommitted changes"
        code = f", from commit {origin.commit[:12]}{changes}" if origin.commit else ""
        said.append(f"Its last job ran on {origin.nodes}{code}.")
    return said


def comparison_rows(runs: Sequence[ReportedRun]) -> tuple[list[str], list[list[str]]]:
    names = metric_names(runs)[:_MOST_METRICS]

    def row(run: ReportedRun) -> list[str]:
        values = [f"{run.metrics[n][-1].value:.5g}" if n in run.metrics else "" for n in names]
        logged = max((points[-1].step for points in run.metrics.values()), default="")
        if not (account := run.account):
            return [run.title, "no launch", str(logged), "", "", "", *values, ""]
        times = [format_duration(account.wall_s), f"{account.goodput:.1%}"]
        step = (not _has_blind_restart(account) and account.step) or logged
        count = len(account.interruptions)
        cause = account.fatal.cause if account.fatal else run.note
        return [run.title, state(account), str(step), *times, str(count), *values, cause]

    header = ["RUN", "STATE", "STEP", "TIME", "GOODPUT", "INTERRUPTIONS", *names, "CAUSE"]
    return header, list(map(row, runs))


def metric_names(runs: Sequence[ReportedRun]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.metrics)
    return sorted(names, key=lambda name: "loss" not in name.lower())


def remarks(account: Account) -> list[str]:
    said = [f"Training went on although {problem}." for problem in account.bad_numbers[:1]]
    if lapses := account.lapses:
        more = f" ({len(lapses)} such lapses in all)" if len(lapses) > 1 else ""
        said.append(f"The run was not protected all the time{more}: {lapses[-1]}.")
    if rollbacks := account.rollbacks:
        times = "once" if len(rollbacks) == 1 else f"{len(rollbacks)} times"
        steps = ", ".join(dict.fromkeys(str(step) for step, _ in rollbacks))
        skips = ", ".join(dict.fromkeys(str(step) for step, skip in rollbacks if skip))
        skipped = f"Skipped the update of step {skips}." if skips else "No update was skipped."
        said.append(f"Rolled back {times}, as the numbers went bad at step {steps}. {skipped}")
    said += [
        f"In the last steps that were timed, {straggler.describe()}."
        for straggler in account.stragglers
    ]
    said += _recovery(account.phases)
    said += _advice(account)
    if not account.sees_steps:
        said.append("No optimizer step was seen, so all of each attempt counts as training.")
    elif _has_blind_restart(account):
        said.append(
            "? marks a restart that did not show its step. What it redid counts as training."
        )
    if account.skipped:
        said.append(f"{account.skipped:,} lines of the events could not be read.")
    return said


def _advice(account: Account) -> list[str]:
    """There is advice only where it would have saved a share of the time that is worth having.

    Steps that were redone from a snapshot get none, as the pace has already weighed their cost.
    """
    worthwhile_s = account.wall_s * _WORTHWHILE_SHARE
    redone = [setback.steps_redone or 0 for setback in account.setbacks]
    redone_s = sum(setback.redone_s for setback in account.setbacks)
    has_lost_work = max(redone, default=0) > _UNAVOIDABLE_STEPS
    said = []
    if has_lost_work and redone_s >= worthwhile_s * account.goodput:
        loss = f"{sum(redone):,} steps were redone, which took {format_duration(redone_s)}"
        if account.snapshots:
            said.append(f"{loss}, where there was no snapshot to go on from.")
        else:
            said.append(
                f"{loss}. With --auto-resume, or a Checkpointer's snapshot() after each step, a "
                "crash goes back only to a recent snapshot in memory."
            )
    saved_s = sum(blocked_s for blocked_s, _ in account.saves)
    are_saves_costly = saved_s >= max(worthwhile_s, _WORTH_A_HINT_S)
    if (has_lost_work or are_saves_costly) and account.gain_s >= worthwhile_s:
        failure = "a failure that left no snapshot" if account.snapshots else "a failure"
        said.append(
            f"Save about every {format_duration(account.best_interval_s or 0)}: {failure} came "
            f"every {format_duration(account.setback_gap_s or 0)} of training, and a save holds it "
            f"up for {format_duration(account.save_cost_s or 0)}."
        )
    elif are_saves_costly and account.failure_gap_s and not account.setback_gap_s:
        said.append(
            f"You could save less often: saves held training up for {format_duration(saved_s)}, "
            "and every failure left a snapshot to go on from."
        )
    if account.seconds[SNAPSHOTS] >= max(
        account.wall_s * _COSTLY_SNAPSHOTS_SHARE, _COSTLY_SNAPSHOTS_S
    ):
        said.append(
            "Snapshots took more time than their default pace allows. If you have raised "
            "--overhead or overhead=, lower it."
        )
    return said


def _recovery(phases: dict[str, float]) -> list[str]:
    if not phases:
        return []
    parts = ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in phases.items())
    largest = max(phases, key=phases.__getitem__)
    has_hint = phases[largest] >= _WORTH_A_HINT_S and largest in _HINTS
    hint = [f"The largest is {largest}. {_HINTS[largest]}"] if has_hint else []
    return [f"A typical recovery has these phases: {parts}.", *hint]


def run_as_json(run: ReportedRun) -> dict[str, object]:
    latest = {name: points[-1].value for name, points in run.metrics.items()}
    return {
        **(as_json(run.account) if run.account else {"version": JSON_VERSION}),
        "folders": list(map(str, run.folders)),
        "checkpoint": run.checkpoint and dict(zip(("step", "path"), run.checkpoint, strict=True)),
        "metrics": {name: v if math.isfinite(v) else str(v) for name, v in latest.items()},
        "provenance": run.provenance and msgspec.structs.asdict(run.provenance),
    }


def _interruption_as_json(interruption: Interruption) -> dict[str, object]:
    fields: dict[str, object] = {
        "time": interruption.at,
        "cause": interruption.cause,
        "cost_s": interruption.cost_s,
        "step": interruption.step,
        "steps_redone": interruption.steps_redone,
        "has_snapshot": interruption.has_snapshot,
        "command": interruption.command,
    }
    if interruption.failure:
        for name in ("host", "log", "details", "traceback", "remark"):
            fields[name] = getattr(interruption.failure, name)
    return fields


def as_json(account: Account) -> dict[str, object]:
    return {
        "version": JSON_VERSION,
        "exit_status": account.status,
        "began": account.began,
        "wall_s": account.wall_s,
        "goodput": account.goodput,
        "step": account.step,
        "seconds": {re.sub("[- ]", "_", part): s for part, s in account.seconds.items()},
        "cost": {
            "protection_s": account.protection_s,
            "faults_s": account.faults_s,
            "share": account.cost_share,
        },
        "interruptions": list(map(_interruption_as_json, account.interruptions)),
        "failure": account.fatal and _interruption_as_json(account.fatal),
        "rollbacks": [{"step": step, "skipped": skip} for step, skip in account.rollbacks],
        "unprotected": account.lapses,
        "recovery_phases_s": account.phases,
        "stragglers": [straggler._asdict() for straggler in account.stragglers],
        "mean_time_to_failure_s": account.failure_gap_s,
        "snapshots": account.snapshots,
        "mean_snapshot_s": account.snapshot_cost_s,
        "saves": len(account.saves),
        "mean_save_s": account.save_cost_s,
        "suggested_interval_s": account.best_interval_s,
        "skipped_lines": account.skipped,
    }
