"""`resil submit`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from resil.cli import _experiments
from resil.cli._launch import check_launch, take_script_kind
from resil.cli._output import show_messages, warn
from resil.core import UsageError
from resil.core.options import Given, fields_from, over_stored
from resil.core.text import short_path
from resil.launch._output.secrets import mask_command, mask_text
from resil.launch._spec.flags import LAUNCH_OPTIONS, launch_words
from resil.slurm._config import SlurmConfig, SubmitFlags, SubmitRules

if TYPE_CHECKING:
    from resil.slurm import Sheep, Shepherd

_MOST_LISTED = 20


def submit(script: str, args: list[str], given: Given, launch: Given) -> int:
    """Run an experiment as one Slurm job, through preemptions, time limits and lost nodes.

    SCRIPT is a file or module:function, and everything after it goes to the script. Every option
    of `resil launch` is accepted too. An option whose value ends in ... can be repeated. Typing a
    command again finds its job, and makes no second one.
    """
    from resil.slurm import Shepherd
    from resil.slurm._submit.sweeps import expand

    show_messages()
    flags = SubmitFlags(**fields_from(SubmitFlags, given))
    rules = SubmitRules(**fields_from(SubmitRules, given))
    rows = expand(flags.sweep, flags.grid)
    if flags.follow and len(rows) > 1:
        raise UsageError("--follow shows one log; for a sweep, use --wait or resil status --watch")
    shepherd = Shepherd(flags.root, warn, profile=flags.profile, settings=not flags.no_settings)
    checked = over_stored(shepherd._defaults.launch, launch, LAUNCH_OPTIONS)
    kind = take_script_kind(launch)
    config = SlurmConfig(**fields_from(SlurmConfig, given), launch_options=launch_words(launch))
    module, colon, _ = script.partition(":")
    is_function = colon and not kind and not Path(script).exists()
    check_launch(
        checked | {"module": True} if is_function else checked, module if is_function else script
    )
    with shepherd.job_array(config):
        identity: Given = {"name": flags.name, "config_files": flags.config_files}
        identity["ignore"] = [*shepherd._defaults.ignore, *flags.ignore]
        argvs = ([*kind, script, *args, *row] for row in rows)
        flock = [shepherd.get_sheep_from_argv(argv, **identity) for argv in argvs]
        for sheep in flock:
            shepherd.maybe_submit_lazy(sheep, config, rules)
    flock = list({sheep.sig: sheep for sheep in flock}.values())
    if len(flock) < len(rows):
        count = f"{len(flock)} experiment{'s' * (len(flock) > 1)}"
        warn(f"{len(rows)} commands are {count}: they repeat, or --ignore merges them")
    if flags.dry_run:
        _show_drafts(shepherd)
        return 0
    log_from = flock[0].log.stat().st_size if flock[0].log.exists() and not rules.fresh else 0
    submitted = {sheep.sig for sheep in shepherd.commit()}
    _say_what_was_done(flock, submitted)
    if flags.wait or flags.follow:
        log = (flock[0].log, log_from if submitted else 0) if flags.follow else None
        return _experiments.wait_for(shepherd, flock, log)
    return 0


def _show_drafts(shepherd: "Shepherd") -> None:

    drafts = shepherd._drafts()
    for draft in drafts:
        print("\n".join(map(mask_text, draft.script().splitlines())))
        launch = draft.resources.launch
        lead = ["python"] if launch is None else ["resil", "launch", *launch]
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
