"""Print resil's public interface as JSON. Run it in an empty folder.

`samples/release-1/interface.json` is what this printed at the first release, less what the user
docs do not show.
"""

import contextlib
import dataclasses
import enum
import importlib
import inspect
import io
import json
import os
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import typer.main

from resil.cli import main
from resil.cli._app import app
from resil.launch import Controller

MODULES = ["checkpoint", "cli", "core", "launch", "signals", "slurm", "timers"]
CALLBACK_MODULES = ["signals.lightning", "signals.transformers"]

# Between them, these use every option of `resil launch` and of `resil submit` that takes a value.
LAUNCHES = [
    "train.py",
    "--nproc-per-node 3 --max-restarts 2 --run-dir run --role r --log-overwrite train.py -x 1",
    "--resume-args '--resume {checkpoint}' --resume-if '*.pt' --restart-mode cold train.py",
    "--preload a --preload b.c --fatal-exit-codes 3,42 --restart-repeated-errors train.py",
    "--renew-restarts --elastic-level 0 --health-check true --init a --init 'b c' train.py",
    "--renew-restarts --no-renew-restarts --devices 0,2 --virtual-local-rank train.py",
    "--hang-timeout 5m --startup-timeout 1h --teardown-timeout 90 --time-limit 1-00:00:00 train.py",
    "--hang-timeout auto --grace 5s --signals-to-handle SIGALRM,term train.py",
    "--hang-timeout auto:10s --shutdown-timeout 7 --numa-binding node train.py",
    "--nproc_per gpu --master-port 1234 --master-addr localhost --rdzv-id name train.py",
    "--standalone --local-addr ::1 --monitor-interval 5 --start-method fork train.py",
    "--event-log-handler console --logs-specs mine --run-path train.py",
    "-m train --help",
    "--no-python true",
    "--server-num 2 --trainer-num 3 train.py",
    "--run-mode rpc train.py",
    "-t 3 -r 0:1,1:2 --log-dir logs --local-ranks-filter 0,1 train.py",
    "--tee 3 --duplicate-stdout-filters a,b,,c --duplicate-stderr-filters d train.py",
    "--nnodes 2 --node-rank 1 --master-addr first --master-port 7 train.py",
    "--nnodes 2:4 --master first:9 --job-id j --local-addr me train.py",
    "--nnodes 2 --master etcd://a:1,b:2 --job-id j --rdzv-conf cacert=ca,etcd_prefix=/p train.py",
    "--nnodes 3 --rdzv-backend c10d --rdzv-endpoint h --rdzv-conf timeout=9,is_host=1 train.py",
]
SUBMISSIONS = [
    "train.py --lr 1",
    "--gpus 2 --gpus-per-node 4 --nodes 1 --cpus-per-gpu 3 --mem-per-gpu 4G --time 90 train.py",
    "--cpus-per-task 2 --mem 1 --partition p --qos q --account a --constraint c train.py",
    "--exclude n --comment 'a b' --sbatch mail-type=END --sbatch exclusive --setup true train.py",
    "--sweep a=1,2 --grid grid.txt --array-parallelism 3 --name n --ignore 'w*' train.py w=1",
    "--config-files grid.txt --max-num-timeout 2 --lead-time 1m --signal USR1 --root r train.py",
    "--no-git-save --one-task-per-node --retry --replace --replace-done --accept-changes train.py",
    "--fresh --hang-timeout=auto train:main",
    "--profile big -m train",
]
SETTINGS = 'time = "2h"\n[profiles.big]\ngpus = 4\nmax-restarts = 9\n'


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception that has no __init__ of its own
        return None
    return [[each.name, each.kind.name, _default(each)] for each in found]


def _default(parameter):
    if parameter.default is parameter.empty:
        return None
    return re.sub(r" at 0x\w+", "", repr(parameter.default))


def members(kind):
    """Those that resil defines. A method has its parameters, and any other member has None."""
    if issubclass(kind, enum.Enum):
        return {member.name: member.value for member in kind}
    found = {}
    for owner in (each for each in kind.__mro__ if each.__module__.startswith("resil.")):
        for name in (*vars(owner), *inspect.get_annotations(owner)):
            if not name.startswith("_") or name in ("__enter__", "__exit__", "__iter__"):
                member = getattr(kind, name, None)
                found[name] = parameters(member) if inspect.isroutine(member) else None
    return found


def names(modules):
    found = {}
    for module in (importlib.import_module(f"resil.{name}") for name in modules):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_enum = isinstance(value, enum.EnumMeta)
            found[path] = None if is_enum else parameters(value)
            if inspect.isclass(value):
                found |= {f"{path}.{key}": each for key, each in members(value).items()}
    return found


def flags():
    """Whether each takes a value, and its variable. An argument goes by its position."""
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        found[name] = [[each.required, each.nargs] for each in arguments]
        for option in (each for each in command.params if each not in arguments):
            for flag in (*option.opts, *option.secondary_opts):
                found[f"{name} {flag}"] = [option.is_flag, option.multiple, option.envvar]
    found.pop("launch --check-options-only", None)  # it was hidden, and for resil submit alone
    return found


def run(line):
    output = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["resil", *shlex.split(line)]),
        contextlib.redirect_stdout(output),
        contextlib.suppress(SystemExit),
    ):
        main()
    return output.getvalue()


def launched(line):
    """The controller that the command would run, with its options."""
    with mock.patch.object(Controller, "run", autospec=True, return_value=0) as start:
        run(f"launch {line}")
    (controller,) = start.call_args.args
    options = dataclasses.asdict(controller.options) | {"controller": type(controller).__name__}
    return json.loads(json.dumps(options, default=str))


def submitted(line):
    """What it asks of sbatch, without what differs from run to run."""
    text = run(f"submit --cluster local --dry-run {line}")
    text = text.replace(os.getcwd(), "/project").replace(sys.executable, "python")
    text = re.sub(r"\b[0-9a-f]{10}(\b|[0-9a-f]{2}\b)", "ID", text)
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", text, re.MULTILINE))


def describe():
    Path("train.py").touch()
    Path("grid.txt").write_text("x=1\nx=2\n")
    Path("resil.toml").write_text(SETTINGS)
    return {
        "names": names(MODULES + CALLBACK_MODULES),
        "flags": flags(),
        "launches": {line: launched(line) for line in LAUNCHES},
        "submissions": {line: submitted(line) for line in SUBMISSIONS},
    }


if __name__ == "__main__":
    parts = (
        f'"{part}": {{\n'
        + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n}"
        for part, entries in describe().items()
    )
    print("{" + ",\n".join(parts) + "}")
