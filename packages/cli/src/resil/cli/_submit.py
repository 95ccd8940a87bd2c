"""`resil submit` and `resil retry`."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from resil.cli import _experiments
from resil.cli._launch import LIKELY_OURS, check_late_options, check_launch, take_script_kind
from resil.cli._output import show_messages, warn
from resil.core import UsageError
from resil.core.masking import mask_command, mask_text
from resil.core.options import Given, fields_from, option, options_of, over_stored
from resil.core.text import counted, short_path
from resil.launch.internal import LAUNCH_OPTIONS, launch_words
from resil.slurm import SlurmConfig, SubmitRules
from resil.slurm.internal import SubmitFlags

if TYPE_CHECKING:
    from resil.slurm import Sheep, Shepherd

_MOST_LISTED = 20
_LIKELY_OURS = {declared.flag for declared in options_of(SlurmConfig).values()}
_LIKELY_OURS |= {*LIKELY_OURS, "--retry", "--follow", "--gres"}
RETRY_GROUPS = WHICH, HOW = ("Which experiments", "How")


@dataclass(frozen=True, kw_only=True)
class RetryFlags:
    state: Sequence[str] = option(WHICH, "--state STATE...", _experiments.STATE_HELP)
    name: str | None = option(WHICH, "--name PATTERN", _experiments.NAME_HELP)
    root: str | None = option(WHICH, "--root DIR", "Look here, not in the project's .resil.")
    profile: str | None = option(HOW, "--profile NAME", "Use this profile of resil.toml instead.")
    accept_changes: bool = option(HOW, "--accept-changes", "Go on though its files have changed.")
    dry_run: bool = option(HOW, "--dry-run", "Show the batch script, and submit nothing.")
    wait: bool = option(HOW, "--wait", "Wait for the jobs, and exit with their status.")
    json: bool = option(HOW, "--json", "Print what was submitted as JSON.")


def submit(script: str, args: list[str], given: Given, launch: Given) -> int:
    """Run an experiment as one Slurm job, through preemptions, time limits and lost nodes.

    SCRIPT is a file or module:function, and everything after it goes to the script. Every option
    of `resil launch` is accepted too, and so are the usual ones of sbatch. An option whose value
    ends in ... can be repeated. Typing a command again finds its job, and makes no second one.
    """
    from resil.slurm import Sheep, Shepherd
    from resil.slurm.internal import KeyedRow, expand, request_retries

    show_messages()
    flags = SubmitFlags(**fields_from(SubmitFlags, given))
    rules = SubmitRules(**fields_from(SubmitRules, given))
    rows = expand(flags.sweep, flags.grid, script)
    if flags.follow and len(rows) > 1:
        raise UsageError("--follow shows one log; for a sweep, use --wait or resil status --watch")
    if flags.json and (flags.follow or flags.dry_run):
        raise UsageError("--json prints only JSON; leave out --follow and --dry-run")
    shepherd = Shepherd(flags.root, warn, profile=flags.profile, settings=not flags.no_settings)
    checked = over_stored(shepherd.submitter.defaults.launch, launch, LAUNCH_OPTIONS)
    check_late_options(script, args, given | checked, _LIKELY_OURS)
    kind = take_script_kind(launch)
    config = SlurmConfig(**fields_from(SlurmConfig, given), launch_options=launch_words(launch))
    module, colon, _ = script.partition(":")
    is_function = colon and not kind and not Path(script).exists()
    whole = shepherd.submitter.defaults.complete(config)
    check_launch(
        checked | {"module": True} if is_function else checked,
        module if is_function else script,
        is_here=not (whole.wrap or whole.python),
    )
    with shepherd.job_array(config):
        ignore = [*shepherd.submitter.defaults.ignore, *flags.ignore]
        flock = []
        for row in rows:
            argv = [*kind, script, *args, *row]
            experiment = shepherd.submitter.describe(
                argv, flags.name, ignore, flags.config_files, in_any_order=isinstance(row, KeyedRow)
            )
            flock.append(Sheep(shepherd, experiment))
        again = [sheep for sheep in flock if rules.retry and not rules.replace and sheep.jobs]
        for sheep in flock:
            if not (again and sheep.jobs):
                shepherd.maybe_submit_lazy(sheep, config, rules)
    request_retries(shepherd, again, config, rules)
    flock = list({sheep.sig: sheep for sheep in flock}.values())
    if len(flock) < len(rows):
        count = counted(len(flock), "experiment")
        warn(f"{len(rows)} commands are {count}: they repeat, or --ignore merges them")
    if flags.dry_run:
        _show_drafts(shepherd)
        return 0
    log_from = flock[0].log.stat().st_size if flock[0].log.exists() and not rules.fresh else 0
    submitted = {sheep.sig for sheep in shepherd.commit()}
    _point_out_unused_options(shepherd, flock, submitted, config)
    if len(flock) == 1 and submitted and len(flock[0].jobs) == 1:
        _point_out_unfinished_sibling(shepherd, flock[0])
    (_print_json if flags.json else _print_what_was_done)(shepherd, flock, submitted)
    if flags.wait or flags.follow:
        log = (flock[0].log, log_from if submitted else 0) if flags.follow else None
        return _experiments.wait_for(shepherd, flock, log)
    return 0


def retry(_: str, ids: list[str], given: Given, changes: Given) -> int:
    """Submit experiments again that have ended without completing. They resume.

    Each asks for what it did last time. To change that, add options of `resil submit`, such as
    --time 24h or --max-restarts 5. An ID is a signature or the start of one, a job id, or a name.
    """
    from resil.slurm import Shepherd
    from resil.slurm.internal import request_retries, with_files_as_they_are

    show_messages()
    flags = RetryFlags(**fields_from(RetryFlags, given))
    if not (ids or flags.state or flags.name):
        raise UsageError("say what to retry: give an id, or a filter such as --state failed")
    launch = {name: value for name, value in changes.items() if name in LAUNCH_OPTIONS}
    check_launch(launch, "script", is_here=False)
    config = SlurmConfig(**fields_from(SlurmConfig, changes), launch_options=launch_words(launch))
    shepherd = Shepherd(flags.root, warn, profile=flags.profile)
    flock = _experiments.select(shepherd, ids, flags.state, flags.name)
    due = [sheep for sheep in flock if sheep.is_done() and sheep.state() != "COMPLETED"]
    has_new_options = changes or flags.profile
    for sheep in due:
        if sheep.submission and not sheep.submission.choices and not has_new_options:
            raise UsageError(
                f"an older resil submitted {sheep.sig}, and did not record what it asked for; give "
                "its options again, as in --gpus 8 --time 12h"
            )
    rules = SubmitRules(retry=True, accept_changes=flags.accept_changes)
    due = with_files_as_they_are(shepherd, due) if flags.accept_changes else due
    request_retries(shepherd, due, config, rules)
    if flags.dry_run:
        _show_drafts(shepherd)
        return 0
    submitted = {sheep.sig for sheep in shepherd.commit()}
    flock = flock if ids else due
    _point_out_unused_options(shepherd, flock, submitted, config)
    if flock or flags.json:
        (_print_json if flags.json else _print_what_was_done)(shepherd, flock, submitted)
    else:
        print("no job that has failed or was cancelled matches, so nothing was submitted")
    return _experiments.wait_for(shepherd, flock, None) if flags.wait and flock else 0


def _point_out_unused_options(
    shepherd: "Shepherd", flock: "list[Sheep]", submitted: set[str], config: SlurmConfig
) -> None:
    for sheep in (other for other in flock if other.sig not in submitted and not other.is_done()):
        if earlier := sheep.submission and sheep.submission.choices:
            now = shepherd.submitter.group_for(config, shepherd.submitter.defaults).choices.config
            if any(value and value != earlier.config.get(name) for name, value in now.items()):
                fix = "resil submit --replace applies them"
                warn(f"job {sheep.job_id} keeps the options that it has, and not these; {fix}")
            return


def _point_out_unfinished_sibling(shepherd: "Shepherd", new: "Sheep") -> None:
    """One changed argument makes another experiment, where the user may have meant to resume."""
    from resil.slurm.internal import read_progress

    for other in reversed(shepherd.flock()):
        if other.sig == new.sig or other.experiment.target != new.experiment.target:
            continue
        is_unfinished = other.is_done() and other.state() != "COMPLETED"
        if is_unfinished and (step := read_progress(str(other.folder)).step):
            command = mask_command([Path(other.experiment.target).name, *other.experiment.args])
            warn(
                f"this starts at step 0, beside an unfinished experiment at step {step}: "
                f"{command}. resil retry {other.sig} resumes that one"
            )
            return


def _print_json(shepherd: "Shepherd", flock: "list[Sheep]", submitted: set[str]) -> None:
    rows = [
        {
            "signature": sheep.sig,
            "name": sheep.name,
            "arguments": arguments,
            "job": sheep.job_id,
            "submitted": sheep.sig in submitted,
            "asks_for": shepherd.submitter.summaries.get(sheep.sig),
            "state": sheep.state(),
            "folder": str(sheep.folder),
            "log": str(sheep.log),
        }
        for sheep, arguments in zip(flock, _experiments.differences(flock), strict=True)
    ]
    print(json.dumps({"version": 1, "experiments": rows}), flush=True)


def _show_drafts(shepherd: "Shepherd") -> None:
    drafts = shepherd.submitter.drafts()
    for draft in drafts:
        print("\n".join(map(mask_text, draft.script().splitlines())))
        launch = draft.resources.launch
        lead = ["python"] if launch is None else ["resil", "launch", *launch]
        wrap = draft.config.words("wrap")
        print(f"\n# Each job asks for {draft.resources.summary}.")
        inside = f", inside {mask_command(wrap)}" if wrap else ""
        print(f"# Each task then runs{inside}:")
        for experiment in draft.experiments[:_MOST_LISTED]:
            command = mask_command([*lead, *draft.command(experiment)])
            print(f"# {experiment.sig}: " + command.replace("\n", "\n#"))
        if (more := len(draft.experiments) - _MOST_LISTED) > 0:
            print(f"# and {more} more")
    if not drafts:
        print("nothing would be submitted: every experiment has its job")


def _print_what_was_done(shepherd: "Shepherd", flock: "list[Sheep]", submitted: set[str]) -> None:
    summaries = shepherd.submitter.summaries
    if len(flock) == 1:
        (sheep,) = flock
        state = "submitted" if submitted else f"already there: {sheep.state()}"
        if not submitted and sheep.is_done():
            again = "--replace-done" if sheep.state() == "COMPLETED" else "--retry"
            state += f"; {again} runs it again"
        asked = f": {summaries[sheep.sig]}" if submitted else ""
        print(f"experiment {sheep.sig}\njob {sheep.job_id} ({state}){asked}")
        print(f"log {shlex.quote(short_path(sheep.log))}", flush=True)
        return
    for sheep, label in zip(flock[:_MOST_LISTED], _experiments.differences(flock), strict=False):
        state = "submitted" if sheep.sig in submitted else f"already there: {sheep.state()}"
        print(f"{sheep.sig}  job {sheep.job_id}  {label}  ({state})")
    for summary in dict.fromkeys(summaries.values()):
        print(f"each new job asks for {summary}")
    print(f"submitted {len(submitted)} of {len(flock)} experiments; see resil status")
    print(
        f"logs {shlex.quote(short_path(flock[0].folder.parent))}/SIGNATURE/{flock[0].log.name}",
        flush=True,
    )
