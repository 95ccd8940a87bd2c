"""`resil submit`."""

import dataclasses
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from resil.cli import _experiments
from resil.cli._launch import Text, Texts, ours
from resil.cli._launch_words import check_launch_words, launch_words_of
from resil.cli._submit_settings import settings_of
from resil.core import UsageError
from resil.core.text import short_path

if TYPE_CHECKING:
    from resil.slurm import Sheep, Shepherd

RESOURCES = "Resources"
WHERE = "Where"
MANY = "Many experiments"
AGAIN = "An experiment that has a job"
IDENTITY = "What counts as the same experiment"
LIMITS = "Time limits"
AFTER = "Afterwards"

Number = int | None
_MOST_LISTED = 20


# fmt: off
def submit(
    context: typer.Context,
    script: Annotated[str, typer.Argument(metavar="SCRIPT")],
    script_args: Annotated[Texts, typer.Argument(metavar="ARGS")] = None,
    gpus: Annotated[Number, ours(RESOURCES, "--gpus", "N", "In all. Default 0.")] = None,
    time: Annotated[Text, ours(RESOURCES, "--time", "12h", "For each run of the job.")] = None,
    nodes: Annotated[Number, ours(RESOURCES, "--nodes", "N", "Default: as few as fit.")] = None,
    gpus_per_node: Annotated[Number, ours(
        RESOURCES, "--gpus-per-node", "N", "Default: the partition's.")] = None,
    cpus_per_gpu: Annotated[Number, ours(RESOURCES, "--cpus-per-gpu", "N", "Or:")] = None,
    cpus_per_task: Annotated[Number, ours(
        RESOURCES, "--cpus-per-task", "N", "A task is a whole node's workers.")] = None,
    mem_per_gpu: Annotated[Text, ours(RESOURCES, "--mem-per-gpu", "40G", "Or:")] = None,
    mem: Annotated[Text, ours(RESOURCES, "--mem", "200G", "For each node.")] = None,
    profile: Annotated[Text, ours(
        RESOURCES, "--profile", "NAME", "From resil.toml or pyproject.toml.")] = None,

    partition: Annotated[Text, ours(WHERE, "--partition", "NAME", "These six: sbatch's.")] = None,
    qos: Annotated[Text, ours(WHERE, "--qos", "NAME", "")] = None,
    account: Annotated[Text, ours(WHERE, "--account", "NAME", "")] = None,
    constraint: Annotated[Text, ours(WHERE, "--constraint", "FEATURES", "")] = None,
    exclude: Annotated[Text, ours(WHERE, "--exclude", "NODES", "")] = None,
    comment: Annotated[Text, ours(WHERE, "--comment", "TEXT", "")] = None,
    sbatch: Annotated[Texts, ours(
        WHERE, "--sbatch", "KEY[=VALUE]", "Any other, as in mail-type=END. Repeatable.")] = None,
    setup: Annotated[Texts, ours(
        WHERE, "--setup", "CMD", "A shell line for the batch script. Repeatable.")] = None,
    cluster: Annotated[Text, ours(
        WHERE, "--cluster", "slurm|local|auto", "Local runs detached on this machine.")] = None,
    git_save: Annotated[bool | None, ours(
        WHERE, "--git-save/--no-git-save", None, "Run from a clone of the commit.")] = None,
    one_task_per_node: Annotated[bool | None, ours(
        WHERE, "--one-task-per-node/--no-one-task-per-node", None,
        "Off: a task for each GPU, and no launcher.")] = None,
    root: Annotated[Text, ours(
        WHERE, "--root", "DIR", "For all experiments. Default: the project's .resil.")] = None,

    sweep: Annotated[Texts, ours(
        MANY, "--sweep", "KEY=A,B", "Append KEY=A, KEY=B. Repeat it for a product.")] = None,
    grid: Annotated[Path | None, ours(
        MANY, "--grid", "FILE", "A line of arguments for each, or a JSON list.")] = None,
    array_parallelism: Annotated[Number, ours(
        MANY, "--array-parallelism", "N", "At once. Default 256; 1 when local.")] = None,

    retry: Annotated[bool, ours(
        AGAIN, "--retry", None, "Resubmit if it failed, timed out or was cancelled.")] = False,
    replace: Annotated[bool, ours(
        AGAIN, "--replace", None, "Also cancel a live one, and submit anew.")] = False,
    replace_done: Annotated[bool, ours(
        AGAIN, "--replace-done", None, "Run a completed one again.")] = False,
    fresh: Annotated[bool, ours(
        AGAIN, "--fresh", None, "Set its folder aside, and start from nothing.")] = False,
    accept_changes: Annotated[bool, ours(
        AGAIN, "--accept-changes", None, "Go on though its files have changed.")] = False,

    name: Annotated[Text, ours(IDENTITY, "--name", "NAME", "Tells equal commands apart.")] = None,
    ignore: Annotated[Texts, ours(
        IDENTITY, "--ignore", "PATTERN", "An option or key to leave out. Repeatable.")] = None,
    config_files: Annotated[Texts, ours(
        IDENTITY, "--config-files", "FILE", "No repeat if it has changed. Repeatable.")] = None,

    max_num_timeout: Annotated[Number, ours(
        LIMITS, "--max-num-timeout", "N", "Requeues after time limits. Default 20.")] = None,
    lead_time: Annotated[Text, ours(
        LIMITS, "--lead-time", "2m", "The warning comes this long before.")] = None,
    signal: Annotated[Text, ours(LIMITS, "--signal", "USR2", "The warning's signal.")] = None,

    dry_run: Annotated[bool, ours(AFTER, "--dry-run", None, "Only show the batch script.")] = False,
    wait: Annotated[bool, ours(AFTER, "--wait", None, "Exit with the job's status.")] = False,
    follow: Annotated[bool, ours(AFTER, "--follow", None, "Show its log meanwhile.")] = False,
) -> int:
    """Run an experiment as one Slurm job, through preemptions, time limits and lost nodes.

    SCRIPT is a file or module:function, and all that follows is its own. Every option of
    `resil launch` is accepted too. Repeating a command finds its job.
    """
    from resil.slurm import Shepherd, SlurmConfig, SubmitRules
    from resil.slurm._submit.sweeps import expand

    given, launch_words = settings_of(context, profile)
    typed, lead = launch_words_of(context)
    launch_words += typed
    fields = {field.name for field in dataclasses.fields(SlurmConfig)}
    resources = {key: value for key, value in given.items() if key in fields}
    config = SlurmConfig(launch_options=launch_words, **resources)
    rules = SubmitRules(
        retry=retry, replace=replace, replace_done=replace_done, fresh=fresh,
        accept_changes=accept_changes,
    )
    rows = expand(sweep or (), grid)
    if follow and len(rows) > 1:
        raise UsageError("--follow shows one log; for a sweep, use --wait or resil status --watch")
    shepherd = Shepherd(given["root"], _experiments.warn)
    identity = {key: given.get(key, ()) for key in ("ignore", "config_files")}
    module, colon, _ = script.partition(":")
    is_function = colon and not lead and not Path(script).exists()
    check_launch_words([*launch_words, *lead], ["-m", module] if is_function else [script])
    with shepherd.job_array(config):
        argvs = ([*lead, script, *(script_args or ()), *row] for row in rows)
        flock = [shepherd.get_sheep_from_argv(argv, name=name, **identity) for argv in argvs]
        for sheep in flock:
            shepherd.maybe_submit_lazy(sheep, config, rules)
    flock = list({sheep.sig: sheep for sheep in flock}.values())
    if len(flock) < len(rows):
        count = f"{len(flock)} experiment{'s' * (len(flock) > 1)}"
        _experiments.warn(f"{len(rows)} commands are {count}: they repeat, or --ignore merges them")
    if dry_run:
        _show_drafts(shepherd)
        return 0
    log_from = _experiments.size_of(flock[0].log) if not fresh else 0
    submitted = {sheep.sig for sheep in shepherd.commit()}
    _say_what_was_done(flock, submitted)
    if wait or follow:
        log = (flock[0].log, log_from if submitted else 0) if follow else None
        return _experiments.wait_for(shepherd, flock, log)
    return 0
# fmt: on


def _show_drafts(shepherd: "Shepherd") -> None:
    from resil.launch._output.secrets import mask_command, mask_text

    drafts = shepherd._drafts()
    for draft in drafts:
        print("\n".join(map(mask_text, draft.script().splitlines())))
        launch = draft.resources.launch
        lead: list[Any] = ["python"] if launch is None else ["resil", "launch", *launch]
        print("\n# Each task then runs:")
        for experiment in draft.experiments[:_MOST_LISTED]:
            command = mask_command([*lead, *draft.command(experiment)])
            print(f"# {experiment.sig}: " + command.replace("\n", "\n#"))
        if (more := len(draft.experiments) - _MOST_LISTED) > 0:
            print(f"# and {more} more")
    if not drafts:
        print("nothing would be submitted: every experiment has its job")


def _say_what_was_done(flock: "list[Sheep]", submitted: set[str]) -> None:
    if len(flock) == 1:
        (sheep,) = flock
        state = "submitted" if submitted else f"already there: {sheep.state()}"
        if not submitted and sheep.is_done():
            again = "--replace-done" if sheep.state() == "COMPLETED" else "--retry"
            state += f"; {again} runs it again"
        print(f"experiment {sheep.sig}\njob {sheep.job_id} ({state})")
        print(f"log {shlex.quote(short_path(sheep.log))}", flush=True)
        return
    for sheep, label in zip(flock[:_MOST_LISTED], _experiments.differences(flock), strict=False):
        state = "submitted" if sheep.sig in submitted else f"already there: {sheep.state()}"
        print(f"{sheep.sig}  job {sheep.job_id}  {label}  ({state})")
    print(f"submitted {len(submitted)} of {len(flock)} experiments; see resil status")
    print(
        f"logs {shlex.quote(short_path(flock[0].folder.parent))}/SIGNATURE/{flock[0].log.name}",
        flush=True,
    )
