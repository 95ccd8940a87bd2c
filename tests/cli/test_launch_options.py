"""Our options beside torchrun's, and wrong usage."""

import socket
from dataclasses import fields

import pytest
import typer.main

from harness import BIN
from resil.cli._app import app
from resil.core.options import Option
from resil.launch import LaunchOptions, OutputOptions
from resil.launch._spec.flags import CommandFlags
from resil.launch._spec.node_flags import NodeFlags


def test_every_option_of_the_installed_torchrun_is_ours_too():
    from torch.distributed.run import get_args_parser

    command = typer.main.get_command(app).commands["launch"]
    ours = {name: option for option in command.params for name in option.opts}
    owners = (LaunchOptions, OutputOptions, NodeFlags, CommandFlags)
    declared = (field for owner in owners for field in fields(owner) if Option in field.metadata)
    defaults = {field.metadata[Option].name: field.default for field in declared}
    # None stands for "not given", which these must tell from torchrun's default.
    unset = {
        "nproc_per_node": "1",
        "nnodes": "1:1",
        "tee": "0",
        "redirects": "0",
        "rdzv_id": "none",
        "monitor_interval": 0.1,
        "start_method": "spawn",
        "master_addr": "127.0.0.1",
        "signals_to_handle": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
    }
    if get_args_parser().get_default("master_port"):  # Later versions choose a free one, as we do.
        unset["master_port"] = 29500
    no_runs = ("help", "print_completion")
    actions = [a for a in get_args_parser()._actions if a.option_strings and a.dest not in no_runs]
    assert len(actions) >= 24  # torch 2.8 has that many.
    for action in actions:
        for spelling in action.option_strings:
            option = ours[spelling.replace("_", "-")]
            assert option.is_flag == (action.nargs == 0), spelling
            assert option.envvar == f"PET_{action.dest.upper()}"
        default = unset.get(action.dest, defaults[action.dest])
        assert not defaults[action.dest] or action.dest not in unset
        assert (default or None) == (action.default or None), action.dest


def dry_run(work, *args, **kwargs):
    work.script("pass")
    return work.launch("--dry-run", *args, **kwargs).expect(0)


def test_underscores_abbreviations_and_the_scripts_own_arguments(work):
    options = ["--nproc_per", "2", "--nnode=1", "--role", "--a_b", "-r=0", "--rdzv_id=my_id"]
    output = dry_run(work, *options, "train.py", "--max_restarts", "--", "-h")
    assert "train.py --max_restarts -- -h\n" in output
    for line in (" WORLD_SIZE=2", "ROLE_NAME=--a_b", "RUN_ID=my_id", "MAX_RESTARTS=0"):
        assert f"{line}\n" in output


def test_a_script_may_have_an_option_that_is_named_like_ours(work):
    work.write("own.py", 'OPTIONS = ["--auto_resume"]')
    assert "goes to" not in dry_run(work, "own.py", "--auto_resume")
    assert "goes to" not in dry_run(work, "--no-auto-resume", "train.py", "--auto-resume")
    assert "--max-restarts goes to the script" in dry_run(work, "train.py", "--max-restarts=3")


def test_it_says_how_a_bare_number_was_read(work):
    output = dry_run(work, "--auto-resume", "--save-every=1000", "--time-limit=90", "train.py")
    assert "--save-every 1000 is read as seconds (16.7 min), not steps" in output
    assert "--time-limit 90 is read as seconds (90 s), not minutes" in output
    assert "is read as" not in dry_run(work, "--time-limit=90s", "train.py")


def test_pet_variables(work):
    env = {"PET_NPROC_PER_NODE": "3", "PET_MODULE": "1", "PET_NO_PYTHON": "0", "PET_ROLE": "x"}
    output = dry_run(work, "--role=typed", "train", env=env)
    assert "rank-2: " in output
    assert " -m train\n" in output
    assert "ROLE_NAME=typed" in output


@pytest.mark.parametrize(
    "options",
    [
        "--monitor-interval=5",
        "--start-method=fork",
        "--event-log-handler=console",
        "--logs-specs=mine",
        "--use-env",
        "--rdzv-conf=timeout=9",
        "--rdzv-backend=etcd",
        "--rdzv-endpoint=host:1 --rdzv-backend=c10d",
        "--master-port=1234 --standalone",
        "--duplicate-stdout-filters=x",
        "--shutdown-timeout=1 --grace=2",
    ],
)
def test_an_option_with_no_meaning_says_so_once(work, options):
    output = dry_run(work, "--nproc-per-node=2", *options.split(), "train.py")
    assert output.count(f"{options.partition('=')[0]} has no effect") == 1


def test_a_given_port_is_used_or_found_busy(work):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "already in use" in work.launch(f"--master-port={port}", "kit.py").expect(2)
    output = dry_run(work, f"--rdzv-endpoint=node7:{port}", "train.py")
    assert f"MASTER_PORT={port}" in output
    assert "using 127.0.0.1, not node7" in output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("trian.py", "no such script: trian.py; did you mean train.py?"),
        ("", "Missing argument"),
        ("--nproc-per-node 0 train.py", "--nproc-per-node must be from 1"),
        ("--nproc-per-node 99999999 train.py", "--nproc-per-node must be from 1"),
        ("--nproc-per-node 1.5 train.py", "takes a number"),
        ("--nproc-per-node gpu train.py", "no such device"),
        ("--devices 7 train.py", "there is no GPU 7"),
        ("--devices cuda:0 train.py", "as in 0,2"),
        ("--time-limit soon train.py", "--time-limit: 'soon' is not a duration"),
        ("--grace -1 train.py", "--grace: '-1' is not a duration"),
        ("--hang-timeout often train.py", "--hang-timeout: 'often' is not a duration"),
        ("--hang-timeout 0 train.py", "must be above 0"),
        ("--nnodes 2 train.py", "a place to meet"),
        ("--nnodes 4:1 train.py", "N or MIN:MAX"),
        ("--nnodes 99999 --master a:1 train.py", "from 1 to 4096"),
        ("--nnodes 2 --node-rank 2 train.py", "from 0 to 1"),
        ("--nnodes 2 --standalone train.py", "for one node"),
        ("--nnodes 2 --master a:0 train.py", "port 0"),
        ("--nnodes 2 --master etcd://me:pw@a --job-id j train.py", "one with a login"),
        ("--nnodes 2 --master etcd://a train.py", "--rdzv-id"),
        ("--nnodes 2 --rdzv-backend zookeeper train.py", "static, c10d or etcd"),
        ("--nnodes 2 --master a --rdzv-conf is_host=maybe train.py", "true or false"),
        ("--nnodes 2 --master a --rdzv-conf password=x train.py", "RESIL_ETCD_PASSWORD"),
        ("--elastic-level 2 train.py", "-1, 0 or 1"),
        ("--run-mode tpu train.py", "resil.run_modes"),
        ("--server-num 0 train.py", "--server-num must be"),
        ("--max-restarts many train.py", "--max-restarts"),
        ("--max-restarts -1 train.py", "0 or more"),
        ("--restart-mode hot train.py", "warm, cold or standby"),
        ("--tee 4 train.py", "--tee takes"),
        ("--signals-to-handle SIGKILL train.py", "cannot be caught"),
        ("--resume-args x train.py", "go together"),
        ("--resume-args ' --resume-if x train.py", "no closing quotation"),
        ("-m train.py", "drop -m"),
        ("-m nowhere.train", "no such module: nowhere"),
        ("-m --no-python train", "give only one"),
        ("--no-python train.py", "chmod +x"),
        ("--no-python no-such-command", "no such command"),
        ("--log-dir train.py train.py", "is a file"),
        ("train.py --auto-resume", "put it before the script"),
        ("--gres gpu:8 train.py", "that is sbatch's, so use resil submit"),
        ("--keep 3 train.py", "see resil launch --help"),
        ("--max-restrats 1 train.py", "--max-restarts"),
    ],
)
def test_wrong_usage_is_one_line_and_starts_nothing(work, args, message):
    work.script("mark('started')")
    output = work.launch(*args.split(), env={"CUDA_VISIBLE_DEVICES": ""}).expect(2)
    assert message in output
    assert len(output.splitlines()) == 1
    assert not (work / "run").exists()
    assert not (work / "started").exists()


def test_help_is_short_with_the_everyday_options_first(work):
    output = work.start(BIN / "resil", "launch", "--help", env={"COLUMNS": "102"}).expect(0)
    assert len(output.splitlines()) < 70
    assert output.index("--nproc-per-node") < output.index("--resume-args") < output.index("--tee")


def test_the_launcher_never_imports_torch(work):
    work.script("pass")
    job = work.python("-X", "importtime", "-m", "resil.cli", "launch", "train.py")
    imported = {line.rpartition("|")[2].strip() for line in job.expect(0).splitlines()}
    assert "resil.launch._agent.agent" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(("tasks", "world_size"), [(2, 8), (4, 1)])
def test_under_srun_launchers_are_one_job_if_each_has_a_node(work, tasks, world_size):
    slurm = {"JOB_ID": 7, "STEP_ID": 0, "STEP_NUM_NODES": 2, "STEP_NUM_TASKS": tasks, "NODEID": 1}
    slurm |= {"STEP_NODELIST": "a[07,09]-b,c", "GPUS_ON_NODE": 4}
    output = dry_run(work, "train.py", env={f"SLURM_{k}": str(v) for k, v in slurm.items()})
    assert f" WORLD_SIZE={world_size}\n" in output
    assert ("MASTER_ADDR=a07-b\n" in output) == (tasks == 2)
