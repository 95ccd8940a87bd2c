"""From the options of `resil launch`, as they were typed or stored, to `LaunchOptions`."""

import difflib
import logging
import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from resil.core import UsageError
from resil.core.options import Given, fields_from, option, options_of, over_stored
from resil.core.settings import Settings
from resil.core.system.environment import EXPERIMENT_VARIABLE, NOTIFY_VARIABLE
from resil.core.text import format_duration, short_path
from resil.launch._spec.entrypoint import Entrypoint
from resil.launch._spec.node_flags import NodeFlags, ignore, workers_under_slurm
from resil.launch._spec.options import EVERYDAY, PROGRAM, LaunchOptions, OutputOptions

_log = logging.getLogger("resil.launch")

_DEFAULTS_TO_RESUME = {"max_restarts": "3", "hang_timeout": "auto"}
_USUAL_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


@dataclass(frozen=True, kw_only=True)
class CommandFlags:
    """The options that only the command has. The last six are torch's, and have no effect."""

    # fmt: off
    dry_run: bool = option(EVERYDAY, "--dry-run",
        "Print what would be started, and start nothing.", storable=False)
    no_settings: bool = option(EVERYDAY, "--no-settings",
        "Do not take defaults from the [launch] table of resil.toml.", storable=False)
    module: bool = option(PROGRAM, "-m --module",
        "Run SCRIPT as a module, as python -m does.", torchrun=True, storable=False)
    no_python: bool = option(PROGRAM, "--no-python",
        "Run SCRIPT as a command, not with Python.", torchrun=True, storable=False)
    # fmt: on
    run_path: bool = option(None, "--run-path", torchrun=True)
    shutdown_timeout: str | None = option(
        None, "--shutdown-timeout S", torchrun=True, rivals="grace"
    )
    monitor_interval: str | None = option(None, "--monitor-interval S", torchrun=True)
    start_method: str | None = option(None, "--start-method NAME", torchrun=True)
    event_log_handler: str = option(None, "--event-log-handler NAME", default="null", torchrun=True)
    exit_barrier_timeout: str | None = option(None, "--exit-barrier-timeout S", torchrun=True)
    logs_specs: str | None = option(None, "--logs-specs NAME", torchrun=True)
    use_env: bool = option(None, "--use-env", storable=False)  # It is torch.distributed.launch's.

    def entrypoint(self, script: str, args: Sequence[str]) -> Entrypoint:
        if self.run_path:
            ignore("--run-path is given", module=self.module, no_python=self.no_python)
        if self.run_path or not (self.module or self.no_python):
            return Entrypoint.script(script, *args)
        if self.module and self.no_python:
            raise UsageError("-m runs a Python module and --no-python a command; give only one")
        return (Entrypoint.module if self.module else Entrypoint.command)(script, *args)


LAUNCH_OPTIONS = options_of(NodeFlags, LaunchOptions, CommandFlags, OutputOptions)


def with_settings(given: Given) -> Given:
    """Add the defaults of the project's [launch] table, and say which file that is in."""
    settings = Settings(not given.get("no_settings"))
    if not settings.file:
        return given
    table = settings.table.get("launch", {})
    if stored := settings.given(table, LAUNCH_OPTIONS, "[launch]"):
        _log.info("using the launch settings in %s", short_path(settings.file))
    elif typos := difflib.get_close_matches("launch", set(settings.table) - {"launch"}, 1, 0.8):
        _log.warning("%s has no [launch] table, but it has [%s]", settings.file, typos[0])
    return over_stored(stored, given, LAUNCH_OPTIONS)


def launch_words(given: Given) -> list[str]:
    return [word for name, value in given.items() for word in LAUNCH_OPTIONS[name].words(value)]


def launch_options(
    given: Given, script: str, args: Sequence[str], *, in_allocation: bool = False
) -> LaunchOptions:
    """`in_allocation` checks the options of a Slurm job that has yet to start."""
    # An unset shell variable makes these two empty, which stands for their defaults.
    given = {name: v for name, v in given.items() if v or name not in ("grace", "run_mode")}
    if given.get("auto_resume"):
        given = _DEFAULTS_TO_RESUME | given
    flags = CommandFlags(**fields_from(CommandFlags, given))
    place = NodeFlags(**fields_from(NodeFlags, given)).place(in_allocation)
    grace = flags.shutdown_timeout or os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    ignore("--grace is given", shutdown_timeout="grace" in given and flags.shutdown_timeout)
    fields = fields_from(LaunchOptions, {"grace": grace, **given} if grace else given)
    if not fields.get("devices"):
        fields.setdefault("nproc_per_node", workers_under_slurm())
    if not given.get("auto_resume"):
        idle = ("save_every", "overhead", "checkpoint_dir", "fresh")
        ignore("it is for --auto-resume", **{name: given.get(name) for name in idle})
    if not given.get("cloud_notices"):
        url = given.get("cloud_notices_url")
        ignore("it is for --cloud-notices", cloud=given.get("cloud"), cloud_notices_url=url)
    fields.setdefault("notify", os.environ.get(NOTIFY_VARIABLE, "").split())
    if in_allocation or EXPERIMENT_VARIABLE in os.environ:
        ignore("resil submit requeues", stopped_exit_code=fields.pop("stopped_exit_code", None))
    if "server_num" in given or "trainer_num" in given:
        fields.setdefault("run_mode", "ps")
    if script == "ipu" and not (flags.module or flags.no_python or os.path.exists(script)):
        fields.setdefault("run_mode", "ipu")
    options = LaunchOptions(
        entrypoint=flags.entrypoint(script, args),
        rendezvous=place.rendezvous,
        output=OutputOptions(**fields_from(OutputOptions, given)),
        learn_hang_timeout=given.get("hang_timeout", "").lower().startswith("auto"),
        run_id=place.run_id,
        master_addr=place.store_address,
        master_port=place.store_port,
        **fields,
    )
    _warn_of_idle_options(options, flags)
    _log_how_bare_numbers_were_read(given)
    return options


def _log_how_bare_numbers_were_read(given: Given) -> None:
    """Elsewhere, such a number is a Trainer's steps or Slurm's minutes."""
    for name, other_unit in {"save_every": "steps", "time_limit": "minutes"}.items():
        if (typed := given.get(name, "").strip()).replace(".", "", 1).isdecimal():
            flag, seconds = LAUNCH_OPTIONS[name].flag, format_duration(float(typed))
            read = f"{flag} {typed} is read as seconds ({seconds}), not {other_unit}"
            _log.warning("%s; write %ss to say so", read, typed)


def _warn_of_idle_options(options: LaunchOptions, flags: CommandFlags) -> None:
    output = options.output
    if options.run_mode in ("collective", "rpc"):
        counts = {"server_num": options.server_num, "trainer_num": options.trainer_num}
        ignore("it is for --run-mode ps", **counts)
    ignore("resil sees an exit at once", monitor_interval=flags.monitor_interval)
    ignore("see --restart-mode", start_method=flags.start_method)
    ignore("events go to the run folder", event_log_handler=flags.event_log_handler != "null")
    ignore(
        "a node waits for as long as others train", exit_barrier_timeout=flags.exit_barrier_timeout
    )
    ignore("workers always get LOCAL_RANK", use_env=flags.use_env)
    ignore("resil loads no torchrun plug-in", logs_specs=flags.logs_specs)
    ignore(
        "it copies from the streams of --tee",
        duplicate_stdout_filters=output.tee in (0, 2) and output.duplicate_stdout_filters,
        duplicate_stderr_filters=output.tee in (0, 1) and output.duplicate_stderr_filters,
    )
    if options.entrypoint and options.entrypoint.kind == "command":
        ignore("the workers are not Python", preload=options.preload)
    left_out = [signum.name for signum in _USUAL_SIGNALS if signum not in options.signals_to_handle]
    if options.signals_to_handle and left_out:
        _log.warning("--signals-to-handle only adds: resil still handles %s", ", ".join(left_out))
