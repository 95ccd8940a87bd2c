"""Run a whole drill: two unbroken trials as the baseline, and then one trial for each fault."""

import errno
import json
import os
import random
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from resil.core import UsageError
from resil.core.system.files import hide_from_git, make_private_folder
from resil.core.text import short_path
from resil.drill import _trace
from resil.drill._judge import Baseline, Finding, Trial, judge, last_step, shares_state
from resil.drill._trace import FAULTS, USUAL_FAULTS, FaultPlan, Track
from resil.drill._trial import SAVES, TrialRun, run_trial

_PARENT = Path(".resil", "drills")
_FEWEST_STEPS = 6
_RESTARTS = 3
_SHORTEST_HANG_S, _HANG_MARGIN = 3.0, 5
_WHERE_TO_WRITE = (
    "a drill lets the script write only in a copy of this folder and in {run_dir}, so give it a "
    "relative path or {run_dir} to save in"
)


@dataclass(frozen=True, kw_only=True)
class Result:
    plan: FaultPlan
    recovered: bool | None  # This is None if there was no moment at which to inject the fault.
    finding: Finding
    folder: Path

    @property
    def passed(self) -> bool:
        resumed_wrongly = self.finding.result in ("diverged", "started again")
        return self.recovered is not False and not resumed_wrongly


@dataclass(kw_only=True)
class Drill:
    command: Sequence[str]  # This is a script or `-m MODULE`, and then its arguments.
    launch_words: Sequence[str] = ()
    faults: Sequence[str] = USUAL_FAULTS
    seed: int = 0
    steps: int | None = None
    timeout_s: float = 1800.0
    on_progress: Callable[[str, int | None], None] = lambda trial, step: None
    notes: list[str] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        for fault in self.faults or [""]:
            if fault not in FAULTS:
                raise UsageError(f"--faults takes some of {', '.join(FAULTS)}, not {fault!r}")
        if self.steps is not None and self.steps < _FEWEST_STEPS:
            raise UsageError(f"--steps must be {_FEWEST_STEPS} or more")
        given = {word.partition("=")[0] for word in self.launch_words}
        if misplaced := given & {"--run-dir", "--nnodes", "--no-python", "--time-limit"}:
            raise UsageError(f"{min(misplaced)} has no place in a drill; leave it out")
        self._has_hang_timeout = "--hang-timeout" in given
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        self.folder = (_PARENT / name).resolve()
        self._trials: list[Trial] = []

    def run(self) -> list[Result]:
        self.measure_baseline()
        results = [self.run_fault(fault) for fault in dict.fromkeys(self.faults)]
        if all(result.recovered is None for result in results):
            raise UsageError(f"there is no verdict: {results[0].finding.cause}; try other --faults")
        return results

    def measure_baseline(self) -> None:
        try:
            make_private_folder(self.folder)
            hide_from_git(self.folder.parents[1])
        except OSError as error:
            problem = f"cannot write {self.folder} ({error.strerror})"
            raise UsageError(f"{problem}; run the drill from a folder that you can write") from None
        first, second = (self._run_unbroken(f"unbroken-{number}") for number in (1, 2))
        self._unbroken = str(first.folder)
        self.baseline = baseline = Baseline(first.trial, second.trial)
        if baseline.differs_at is not None:
            self.notes.append(
                f"The script is not deterministic: two unbroken runs differ from step "
                f"{baseline.differs_at}. So only this was judged: that the weights and the "
                "optimizer's state come back, and whatever else both runs agreed on."
            )
        last_call_at = max(attempts[-1].calls[-1].at for attempts in second.trial.values())
        self._tail_s = second.ended_at - last_call_at
        self._limit_s = 4 * max(first.seconds, second.seconds) + 120

    def _run(self, name: str, plan: FaultPlan, words: Sequence[str], limit_s: float) -> TrialRun:
        folder, plan = self.folder / name, plan._replace(last_step=self.steps)

        def show_progress() -> None:
            self.on_progress(name, _latest_step(folder))

        self.on_progress(name, None)
        words = [*self.launch_words, *words]
        ran = run_trial(folder, plan, words, self.command, limit_s, show_progress)
        failed_at_once = ran.trouble and not ran.trial
        if self._trials and not failed_at_once and shares_state(ran.trial, self._trials):
            raise UsageError(
                f"the trials share state: {name} went on from where an earlier one had got to, so "
                "there is no verdict. Have the script save under {run_dir} or RESIL_RUN_DIR. What "
                "it has just saved elsewhere comes from this drill, so do not resume a real run "
                "from it"
            )
        self._trials.append(ran.trial)
        return ran

    def _run_unbroken(self, name: str) -> TrialRun:
        ran = self._run(name, FaultPlan(), ["--max-restarts=0"], self.timeout_s)
        log = short_path(ran.folder / "output.log")
        if ran.trouble:
            is_slow = ran.seconds >= self.timeout_s
            fix = "cut it short with --steps, or raise --timeout" if is_slow else f"see {log}"
            if os.strerror(errno.EACCES) in ran.trouble:
                fix = _WHERE_TO_WRITE
            raise UsageError(f"with no fault, {ran.trouble}; {fix}")
        steps = last_step(ran.trial)
        if steps < _FEWEST_STEPS:
            raise UsageError(
                f"the script made {steps} optimizer steps, and a drill needs {_FEWEST_STEPS}. Has "
                f"it finished before, or is optimizer.step compiled? See {log}"
            )
        shutil.rmtree(ran.folder / SAVES, ignore_errors=True)
        return ran

    def run_fault(self, fault: str) -> Result:
        limit_s = self._limit_s
        baseline, rng = self.baseline, random.Random(f"{self.seed} {fault}")
        middle = range(baseline.steps // 3 + 1, 2 * baseline.steps // 3 + 1)
        # The fault must come after the first save, as no script could resume without one.
        steps = [step for step in middle if step > (baseline.first_save or 0)] or middle
        ranks = sorted({track.rank for track in baseline.tracks})
        plan = FaultPlan(fault, rng.choice(ranks), rng.choice(steps), unbroken=self._unbroken)
        words = [f"--max-restarts={_RESTARTS}", "--elastic-level=0"]
        if fault == "node-lost":
            plan = plan._replace(rank=ranks[-1])
        elif fault == "nan":
            words.append("--nonfinite=rollback")
        elif fault == "hang" and self._has_hang_timeout:
            limit_s += self.timeout_s
        elif fault == "hang":
            # The limit must outlast the silence at the end of a run, such as a last evaluation.
            hang_s = max(_SHORTEST_HANG_S, _HANG_MARGIN * max(baseline.gaps_s), 2 * self._tail_s)
            words.append(f"--hang-timeout={hang_s:.1f}")
            limit_s += hang_s
        ran = self._run(fault, plan, words, limit_s)
        recovered = not ran.trouble if ran.fired or ran.trouble else None
        if fault == "nan" and "a rollback needs" in (ran.trouble or ""):
            cause = "a rollback needs a Checkpointer or one of resil's callbacks"
            recovered, finding = None, Finding(result="not judged", cause=cause)
        elif recovered:
            finding = self._explained(judge(ran.trial, baseline), ran.trial)
        else:
            cause = ran.trouble or f"nothing was saved after step {plan.step}, so it did not land"
            finding = Finding(result="not judged", cause=cause)
        result = Result(plan=plan, recovered=recovered, finding=finding, folder=ran.folder)
        if result.passed:
            shutil.rmtree(ran.folder / SAVES, ignore_errors=True)
        return result

    def _explained(self, finding: Finding, trial: Trial) -> Finding:
        has_saved = any(attempts[0].saves for attempts in trial.values())
        if finding.result != "started again" or has_saved:
            return finding
        step = trial[self.baseline.lead][0].last_step
        fix = "; raise --steps, or save more often" if self.steps else ""
        return replace(finding, cause=f"{finding.cause}: nothing was saved by step {step}{fix}")


def _latest_step(folder: Path) -> int | None:
    trace = _trace.trace_file(folder, Track(0, 0))
    with suppress(OSError, ValueError, IndexError), trace.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 16384, 0))
        kind, fields = json.loads(file.read().split(b"\n")[-2])
        return int(fields if kind == "save" else fields[0])
    return None
