"""`resil launch`. Every option that has a PET_ variable is torchrun's, with torchrun's default."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from resil.cli import _torchrun_options as torchrun
from resil.cli import _values as values
from resil.cli._logging import show_messages
from resil.cli._nodes import NodeFlags, workers_under_slurm
from resil.core import UsageError

if TYPE_CHECKING:
    from resil.launch import Entrypoint

CHECK_ONLY = "--check-options-only"  # for resil submit

EVERYDAY = "Everyday"
RESTART = "Restarting"
HANGS = "Hangs"
STOP = "Stopping"
NODES = "Several nodes"
PROGRAM = "What to run, and where"
OUTPUT = "Output"


def ours(group: str, flag: str, metavar: str | None, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel=group)


def theirs(group: str | None, flags: str, metavar: str | None = None, text: str = "") -> Any:
    """One of torchrun's options. With no group it is left out of the help."""
    variable = "PET_" + flags.split()[-1].lstrip("-").replace("-", "_").upper()
    return typer.Option(
        *flags.split(),
        metavar=metavar,
        help=text,
        envvar=variable,
        rich_help_panel=group,
        hidden=group is None,
    )


Text = str | None
Texts = list[str] | None


# fmt: off
def launch(
    script: Annotated[str, typer.Argument(metavar="SCRIPT")],
    script_args: Annotated[Texts, typer.Argument(metavar="ARGS")] = None,
    nproc_per_node: Annotated[Text, theirs(
        EVERYDAY, "--nproc-per-node", "N", "Workers: a number, auto, cpu or gpu.")] = None,
    devices: Annotated[Text, ours(
        EVERYDAY, "--devices", "0,2", "GPUs to use, one worker on each.")] = None,
    max_restarts: Annotated[int, theirs(
        EVERYDAY, "--max-restarts", "N", "Restarts after failures. Default 0.")] = 0,
    run_dir: Annotated[Path | None, ours(
        EVERYDAY, "--run-dir", "DIR", "For logs and events. Default: new, in .resil/runs.")] = None,
    dry_run: Annotated[bool, ours(
        EVERYDAY, "--dry-run", None, "Print what would be started.")] = False,

    resume_args: Annotated[Text, ours(
        RESTART, "--resume-args", "ARGS", "Append these, as in '--resume {checkpoint}',")] = None,
    resume_if: Annotated[Text, ours(
        RESTART, "--resume-if", "GLOB", "once this matches, as in 'out/*.pt'.")] = None,
    restart_mode: Annotated[str, ours(
        RESTART, "--restart-mode", "warm|cold", "Warm, the default, skips the imports.")] = "warm",
    preload: Annotated[Texts, ours(
        RESTART, "--preload", "MODULE", "Also keep this late import warm. Repeatable.")] = None,
    fatal_exit_codes: Annotated[Text, ours(
        RESTART, "--fatal-exit-codes", "3,42", "Never restart after these statuses.")] = None,
    restart_repeated_errors: Annotated[bool, ours(
        RESTART, "--restart-repeated-errors", None,
        "Go on after the same exception three times.")] = False,
    renew_restarts: Annotated[bool, ours(
        RESTART, "--renew-restarts/--no-renew-restarts", None,
        "Count anew once training gets further.")] = False,

    nnodes: Annotated[Text, theirs(
        NODES, "--nnodes", "N|MIN:MAX", "Default: 1, or those of srun.")] = None,
    rdzv_endpoint: Annotated[Text, theirs(
        NODES, "--rdzv-endpoint", "HOST:PORT", "Where they meet: one of them, or etcd.")] = None,
    rdzv_backend: Annotated[str, theirs(
        NODES, "--rdzv-backend", "c10d|etcd", "With etcd the job outlives any node.")] = "static",
    rdzv_id: Annotated[Text, theirs(NODES, "--rdzv-id", "ID", "The job's name there.")] = None,
    rdzv_conf: Annotated[Text, theirs(
        NODES, "--rdzv-conf", "K=V,...", "join_timeout, is_host and more.")] = None,
    master: Annotated[Text, ours(
        NODES, "--master", "[etcd://]HOST:PORT", "Short for the endpoint and backend.")] = None,
    job_id: Annotated[Text, ours(NODES, "--job-id", "ID", "Short for --rdzv-id.")] = None,
    elastic_level: Annotated[int | None, ours(
        NODES, "--elastic-level", "-1|0|1", "On a failure: end, restart, or also resize.")] = None,
    health_check: Annotated[Text, ours(
        NODES, "--health-check", "CMD", "Before each round; a node that fails leaves.")] = None,

    hang_timeout: Annotated[Text, ours(
        HANGS, "--hang-timeout", "5m|auto", "Restart after this long with no step.")] = None,
    startup_timeout: Annotated[Text, ours(
        HANGS, "--startup-timeout", "20m", "The limit before the first step.")] = None,
    teardown_timeout: Annotated[Text, ours(
        HANGS, "--teardown-timeout", "5m", "The limit once a rank has finished.")] = None,

    time_limit: Annotated[Text, ours(
        STOP, "--time-limit", "90m", "Send the workers a notice at this time.")] = None,
    grace: Annotated[Text, ours(
        STOP, "--grace", "30s", "From a stop's signal to SIGKILL.")] = None,
    shutdown_timeout: Annotated[Text, theirs(None, "--shutdown-timeout")] = None,
    signals_to_handle: Annotated[Text, theirs(
        STOP, "--signals-to-handle", "NAMES", "More signals that stop the job in order.")] = None,

    module: Annotated[bool, theirs(
        PROGRAM, "-m --module", None, "SCRIPT is a module, as for python -m.")] = False,
    no_python: Annotated[bool, theirs(
        PROGRAM, "--no-python", None, "SCRIPT is a command.")] = False,
    run_path: Annotated[bool, theirs(None, "--run-path")] = False,
    init: Annotated[Texts, ours(
        PROGRAM, "--init", "CMD", "Run this shell line first. Repeatable.")] = None,
    run_mode: Annotated[Text, ours(
        PROGRAM, "--run-mode", "MODE", "collective, ps, rpc or a plug-in's.")] = None,
    server_num: Annotated[int | None, ours(
        PROGRAM, "--server-num", "N", "ps: servers on each node.")] = None,
    trainer_num: Annotated[int | None, ours(
        PROGRAM, "--trainer-num", "N", "ps: trainers on each node.")] = None,
    virtual_local_rank: Annotated[bool, theirs(
        PROGRAM, "--virtual-local-rank", None, "Each worker sees one GPU, as cuda:0.")] = False,
    numa_binding: Annotated[Text, theirs(
        PROGRAM, "--numa-binding", "MODE", "node, socket, exclusive or core-complex.")] = None,
    master_port: Annotated[int | None, theirs(
        PROGRAM, "--master-port", "PORT", "Default: a free one.")] = None,

    log_overwrite: Annotated[bool, ours(
        OUTPUT, "--log-overwrite", None, "Start the run folder's logs anew.")] = False,
    local_ranks_filter: Annotated[Text, theirs(
        OUTPUT, "--local-ranks-filter", "0,1", "Show only these ranks.")] = None,
    tee: Annotated[str, theirs(
        OUTPUT, "-t --tee", "STREAMS", "Prefix with the rank: 1 stdout, 2 stderr, 3 both.")] = "0",
    redirects: Annotated[str, theirs(
        OUTPUT, "-r --redirects", "STREAMS", "Send these streams to files only.")] = "0",
    log_dir: Annotated[Path | None, theirs(
        OUTPUT, "--log-dir", "DIR", "For the files of --tee and --redirects.")] = None,
    duplicate_stdout_filters: Annotated[Text, theirs(None, "--duplicate-stdout-filters")] = None,
    duplicate_stderr_filters: Annotated[Text, theirs(None, "--duplicate-stderr-filters")] = None,

    role: Annotated[str, theirs(None, "--role")] = "default",
    node_rank: Annotated[int | None, theirs(None, "--node-rank")] = None,
    standalone: Annotated[bool, theirs(None, "--standalone")] = False,
    master_addr: Annotated[Text, theirs(None, "--master-addr")] = None,
    local_addr: Annotated[Text, theirs(None, "--local-addr")] = None,
    monitor_interval: Annotated[float | None, theirs(None, "--monitor-interval")] = None,
    start_method: Annotated[Text, theirs(None, "--start-method")] = None,
    event_log_handler: Annotated[str, theirs(None, "--event-log-handler")] = "null",
    logs_specs: Annotated[Text, theirs(None, "--logs-specs")] = None,
    no_settings: Annotated[bool, typer.Option("--no-settings", hidden=True)] = False,
    check_only: Annotated[bool, typer.Option(CHECK_ONLY, hidden=True)] = False,
) -> int:
    """Run a training script, and restart it when it fails.

    All that follows SCRIPT is the script's. Every option of torchrun is accepted, also those
    not listed here.
    """
    from resil.launch import ConsoleHandler, LaunchOptions, OutputOptions
    from resil.launch._controllers.modes import controller_for
    from resil.launch._spec.entrypoint import check_runnable

    show_messages(ConsoleHandler())
    place = NodeFlags(
        nnodes=nnodes,
        node_rank=node_rank,
        standalone=standalone,
        master=master,
        master_addr=master_addr,
        master_port=master_port,
        local_addr=local_addr,
        rdzv_backend=rdzv_backend,
        rdzv_endpoint=rdzv_endpoint,
        rdzv_id=rdzv_id,
        job_id=job_id,
        rdzv_conf=rdzv_conf,
    ).place(in_allocation=check_only)
    run_mode = run_mode or ("ps" if server_num or trainer_num else "collective")
    if run_mode in ("collective", "rpc"):
        torchrun.ignore("it is for --run-mode ps", server_num=server_num, trainer_num=trainer_num)
    workers = values.worker_count(nproc_per_node)
    torchrun.ignore("resil sees an exit at once", monitor_interval=monitor_interval is not None)
    torchrun.ignore("see --restart-mode", start_method=start_method)
    torchrun.ignore("events go to the run folder", event_log_handler=event_log_handler != "null")
    torchrun.ignore("resil loads no torchrun plug-in", logs_specs=logs_specs)
    torchrun.ignore("--grace is given", shutdown_timeout=grace and shutdown_timeout)
    if run_path:
        torchrun.ignore("--run-path is given", module=module, no_python=no_python)
    torchrun.ignore(
        "it copies from the streams of --tee",
        duplicate_stdout_filters=tee in ("0", "2") and duplicate_stdout_filters,
        duplicate_stderr_filters=tee in ("0", "1") and duplicate_stderr_filters,
    )
    entrypoint = _entrypoint(script, script_args or [], module, no_python, run_path)
    torchrun.ignore("the workers are not Python", preload=entrypoint.kind == "command" and preload)
    grace = grace or shutdown_timeout or os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") or "30"
    hang_timeout_s, learn_hang_timeout = values.hang_timeout(hang_timeout)
    options = LaunchOptions(
        entrypoint=entrypoint,
        nproc_per_node=workers_under_slurm() if workers is None and not devices else workers,
        devices=values.integers("--devices", devices, "0,2"),
        virtual_local_rank=virtual_local_rank,
        numa_binding=numa_binding,
        role=role,
        init=init or (),
        rendezvous=place.rendezvous,
        elastic_level=elastic_level,
        health_check=health_check,
        run_mode=run_mode,
        server_num=server_num,
        trainer_num=trainer_num,
        max_restarts=max_restarts,
        renew_restarts=renew_restarts,
        restart_mode=restart_mode,  # type: ignore[arg-type]  # LaunchOptions checks it
        preload=preload or (),
        fatal_exit_codes=values.integers("--fatal-exit-codes", fatal_exit_codes, "3,42"),
        restart_repeated_errors=restart_repeated_errors,
        resume_args=values.words("--resume-args", resume_args),
        resume_if=resume_if,
        hang_timeout_s=hang_timeout_s,
        learn_hang_timeout=learn_hang_timeout,
        startup_timeout_s=values.optional_duration("--startup-timeout", startup_timeout),
        teardown_timeout_s=values.optional_duration("--teardown-timeout", teardown_timeout),
        grace_s=values.duration("--grace", grace),
        time_limit_s=values.optional_duration("--time-limit", time_limit),
        signals_to_handle=torchrun.stop_signals(signals_to_handle),
        run_dir=run_dir,
        run_id=place.run_id,
        master_addr=place.store_address,
        master_port=place.store_port,
        output=OutputOptions(
            log_dir=log_dir,
            log_overwrite=log_overwrite,
            redirects=values.streams("--redirects", redirects),
            tee=values.streams("--tee", tee),
            local_ranks_filter=values.integers("--local-ranks-filter", local_ranks_filter, "0,1"),
            duplicate_stdout_filters=values.filters(duplicate_stdout_filters),
            duplicate_stderr_filters=values.filters(duplicate_stderr_filters),
        ),
    )
    controller = controller_for(run_mode)(options)
    if check_only:
        if not init:  # which may be what fetches the script
            check_runnable(entrypoint)
        return 0
    if dry_run:
        print(controller.describe())
        return 0
    return controller.run()
# fmt: on


def _entrypoint(
    script: str, args: list[str], module: bool, no_python: bool, run_path: bool
) -> "Entrypoint":
    from resil.launch import Entrypoint

    if run_path or not (module or no_python):
        return Entrypoint.script(script, *args)
    if module and no_python:
        raise UsageError("-m runs a Python module and --no-python a command; give only one")
    return Entrypoint.module(script, *args) if module else Entrypoint.command(script, *args)
