"""`resil drill`."""

import dataclasses
import json
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from resil.cli._launch import check_launch, take_script_kind
from resil.cli._output import print_table, show_messages
from resil.core import UsageError, parse_duration
from resil.core.options import Given, fields_from, integer, option
from resil.core.text import format_duration, short_path
from resil.launch.internal import launch_words, with_settings

if TYPE_CHECKING:
    from resil.drill.internal import Drill, Result

GROUP = "Options"


@dataclass(frozen=True, kw_only=True)
class DrillFlags:
    # fmt: off
    faults: str | None = option(GROUP, "--faults A,B",
        "Inject these, or all: kill, exception, preempt, hang, kill-during-save (the default is "
        "those five), nan, notice-during-restart and node-lost.")
    steps: int | None = option(GROUP, "--steps N", "Cut each run short after N steps.", integer)
    seed: int = option(GROUP, "--seed N",
        "Choose other ranks and steps for the faults.", integer, default=0)
    timeout_s: float = option(GROUP, "--timeout 30m",
        "Allow an unbroken run this long.", parse_duration, default=1800.0)
    yes: bool = option(GROUP, "--yes", "Run even if the kernel cannot protect your files.")
    as_json: bool = option(GROUP, "--json", "Print the results as JSON.")
    # fmt: on


def drill(script: str, args: list[str], given: Given, typed: Given) -> int:
    """Prove that a script survives each kind of fault, and resumes with the same weights.

    Everything after SCRIPT goes to the script. The options of `resil launch` are accepted too. The
    exit status is 1 if a fault was not survived or the run diverged.
    """
    from resil.drill.internal import FAULTS, USUAL_FAULTS, Drill, can_confine

    show_messages()
    flags = DrillFlags(**fields_from(DrillFlags, given))
    # A drill runs on one node and to its end, whatever the file says of real runs.
    left_out = {"nnodes", "node_rank", "time_limit"} - set(typed)
    left_out |= {"notify", "stopped_exit_code"}  # Its faults are no news, and it needs the 75.
    launch = {name: value for name, value in with_settings(typed).items() if name not in left_out}
    checked, kind = dict(launch), take_script_kind(launch)
    faults = USUAL_FAULTS if flags.faults is None else flags.faults.replace(",", " ").split()
    script = short_path(script)  # A trial runs the copy of a script that is in this folder.
    job = Drill(
        command=[*kind, script, *args],
        launch_words=[*launch_words(launch), *(word for word in kind if word != "-m")],
        faults=FAULTS if faults == ["all"] else faults,
        seed=flags.seed,
        steps=flags.steps,
        timeout_s=flags.timeout_s,
        on_progress=_Progress(),
    )
    if script.endswith((".sh", ".bash")):
        raise UsageError("a drill cannot see into a shell script; name the Python script")
    check_launch(checked, script)
    if not (flags.yes or can_confine()):
        _ask(script)
    results = job.run()
    job.on_progress("", None)
    if flags.as_json:
        print(json.dumps(_as_json(job, results)))
    else:
        _print(job, results)
    return int(not all(result.passed for result in results))


class _Progress:
    """Prints a line for each trial. On a terminal, the line also counts the steps."""

    def __init__(self) -> None:
        self._trial = ""

    def __call__(self, trial: str, step: int | None) -> None:
        if sys.stderr.isatty():
            if step or trial != self._trial:
                line = f"running {trial}" + (f": step {step}" if step else "") if trial else ""
                print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)
        elif trial and trial != self._trial:
            print(f"running {trial}", file=sys.stderr)
        self._trial = trial


def _ask(script: str) -> None:
    risk = (
        f"this kernel has no Landlock (Linux 6.2), so a drill cannot keep {script} from "
        "overwriting your files by an absolute path or a link"
    )
    if not sys.stdin.isatty():
        raise UsageError(f"{risk}; if it saves only in {{run_dir}}, add --yes")
    print(f"resil: {risk}. Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UsageError("nothing was started")


def _print(job: "Drill", results: "list[Result]") -> None:
    def cells(result: "Result") -> list[str]:
        plan, finding = result.plan, result.finding
        words = {"rounding": "differs by rounding alone", "consistent": "consistent, where judged"}
        since = f" from step {finding.first_different_step}" if finding.first_different_step else ""
        rank = "" if plan.fault in ("preempt", "kill-during-save") else f"rank {plan.rank}, "
        return [
            str(plan.fault),
            f"{rank}step {plan.step}",
            {True: "yes", False: "NO", None: ""}[result.recovered],
            "" if finding.seconds_lost is None else format_duration(finding.seconds_lost),
            "" if finding.steps_redone is None else str(finding.steps_redone),
            words.get(finding.result, finding.result) + since,
        ]

    print_table(
        ["FAULT", "AT", "RECOVERED", "LOST", "STEPS REDONE", "RESULT"], [*map(cells, results)]
    )
    causes = [
        f"{result.plan.fault}: {result.finding.cause}" for result in results if result.finding.cause
    ]
    failed = sum(not result.passed for result in results)
    landed = sum(result.recovered is not None for result in results)
    verdict = f"FAILED {failed} of {landed}" if failed else f"Passed {landed} of {landed}"
    summary = f"{verdict}, over {job.baseline.steps} steps. Logs are in {short_path(job.folder)}"
    print("", *causes, *job.notes, summary, sep="\n")


def _as_json(job: "Drill", results: "list[Result]") -> dict[str, object]:
    return {
        "version": 1,
        "passed": all(result.passed for result in results),
        "deterministic": job.baseline.differs_at is None,
        "steps": job.baseline.steps,
        "seed": job.seed,
        "faults": [
            {
                "fault": result.plan.fault,
                "rank": result.plan.rank,
                "step": result.plan.step,
                "recovered": result.recovered,
                "passed": result.passed,
                **dataclasses.asdict(result.finding),
                "folder": str(result.folder),
            }
            for result in results
        ],
    }
