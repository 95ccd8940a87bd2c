"""`resil drill`."""

import dataclasses
import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from resil.cli import _values as values
from resil.cli._launch import Text, Texts, ours
from resil.cli._launch_words import check_launch_words, launch_words_of
from resil.cli._table import print_table
from resil.core import UsageError
from resil.core.text import format_duration, short_path

if TYPE_CHECKING:
    from resil.drill._drill import Drill, Result

GROUP = "Options"


# fmt: off
def drill(
    context: typer.Context,
    script: Annotated[str, typer.Argument(metavar="SCRIPT")],
    script_args: Annotated[Texts, typer.Argument(metavar="ARGS")] = None,
    faults: Annotated[Text, ours(
        GROUP, "--faults", "A,B", "Default: kill,exception,preempt,hang,kill-during-save.")] = None,
    steps: Annotated[int | None, ours(GROUP, "--steps", "N", "Cut each run short here.")] = None,
    seed: Annotated[int, ours(GROUP, "--seed", "N", "Chooses the ranks and the steps.")] = 0,
    timeout: Annotated[str, ours(GROUP, "--timeout", "30m", "For an unbroken run.")] = "30m",
    yes: Annotated[bool, ours(
        GROUP, "--yes", None, "Run it even if it may save over real checkpoints.")] = False,
    as_json: Annotated[bool, ours(GROUP, "--json", None, "For CI.")] = False,
) -> int:
    """Prove that a script survives each kind of fault, and resumes with the same weights.

    All that follows SCRIPT is the script's. The options of `resil launch` are accepted too. Exits
    1 if a fault was not survived, or the run diverged.
    """
    from resil.drill._drill import Drill
    from resil.drill._trace import FAULTS

    words, lead = launch_words_of(context)
    job = Drill(
        command=[*lead, script, *(script_args or ())],
        launch_words=[*words, *(word for word in lead if word != "-m")],
        faults=FAULTS if faults is None else faults.replace(",", " ").split(),
        seed=seed,
        steps=steps,
        timeout_s=values.duration("--timeout", timeout),
        on_progress=_Progress(),
    )
    if script.endswith((".sh", ".bash")):
        raise UsageError("a drill cannot see into a shell script; name the Python script")
    check_launch_words([*words, *lead], [script])
    if not (yes or job.seems_to_save_in_run_folder()):
        _ask(script)
    results = job.run()
    job.on_progress("", None)
    if as_json:
        print(json.dumps(_as_json(job, results)))
    else:
        _print(job, results)
    return int(not all(result.passed for result in results))
# fmt: on


class _Progress:
    """A line for each trial. On a terminal it counts the steps, too."""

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
        f"nothing shows that {script} saves in the run folder, so a drill may load, overwrite or "
        "tear its real checkpoints"
    )
    if not sys.stdin.isatty():
        raise UsageError(f"{risk}; pass it {{run_dir}} as its output folder, or add --yes")
    print(f"resil: {risk}. Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UsageError("nothing was started; pass the script {run_dir} as its output folder")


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
    causes = [f"{each.plan.fault}: {each.finding.cause}" for each in results if each.finding.cause]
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
