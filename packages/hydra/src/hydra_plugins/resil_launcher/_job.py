"""Give a Hydra script that resil runs one output folder, and keep what it returns."""

import copy
import functools
import itertools
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig, OmegaConf, read_write

from resil.core import signature
from resil.core.storage.stores import location
from resil.core.system.environment import EXPERIMENT_VARIABLE, RUN_DIR_VARIABLE, STATE_DIR_VARIABLE
from resil.core.system.files import take_lock
from resil.slurm.internal import set_result_aside, store_result

JOB_VARIABLE = "RESIL_HYDRA_JOB"  # A job of a sweep finds its name, number and folder here.
_LOCK_WAIT_S = 30.0


def take_part() -> None:
    """This is resil's one use of a private part of Hydra, which tests/hydra/test_hydra.py pins.

    A callback could do the same, but only a user's own config can name one.
    """
    from hydra._internal import hydra

    run_job: Any = vars(hydra)["run_job"]
    if hasattr(run_job, "__wrapped__"):  # Hydra's search for plug-ins runs each module again.
        return

    @functools.wraps(run_job)
    def run_in_one_folder(*args: Any, config: DictConfig, **kwargs: Any) -> JobReturn:
        _settle_folder(config)
        if is_experiment := EXPERIMENT_VARIABLE in os.environ:
            set_result_aside()
        ended: JobReturn = run_job(*args, config=config, **kwargs)
        if is_experiment and ended.status == JobStatus.COMPLETED:
            store_result(ended.return_value)
        return ended

    vars(hydra)["run_job"] = run_in_one_folder


def link_to_outputs(run_dir: Path, name: str) -> Path:
    return run_dir / "hydra" / name


def _settle_folder(config: DictConfig) -> None:
    env, name = os.environ, config.hydra.job.name
    job = json.loads(env.get(JOB_VARIABLE, "{}"))
    with read_write(config):
        if job.get("name") == name:
            config.hydra.job.num, config.hydra.job.id = job["num"], env[EXPERIMENT_VARIABLE]
            config.hydra.sweep.dir = job["sweep_dir"].replace("${", r"\${")
            wanted = job["dir"]
        elif not (wanted := _folder_named_by_the_clock(config)):
            return
        if EXPERIMENT_VARIABLE in env:
            link = link_to_outputs(Path(env[RUN_DIR_VARIABLE]), name)
        else:  # One --run-dir can serve several commands.
            state = location(env.get(STATE_DIR_VARIABLE, env[RUN_DIR_VARIABLE]))
            home = state if isinstance(state, Path) else Path(env[RUN_DIR_VARIABLE])
            link = link_to_outputs(home, f"{name}-{signature('/', config.hydra.overrides.task)}")
        try:
            config.hydra.run.dir = _first_choice(link, os.path.abspath(wanted)).replace(
                "${", r"\${"
            )
        except OSError as error:
            problem = f"cannot write {error.filename} ({error.strerror})"
            print(f"[resil] {problem}, so a restart may get another output folder", file=sys.stderr)


def _folder_named_by_the_clock(config: DictConfig) -> str | None:
    """`${now:...}` leaves a trace in the cache, however deep in other values it is."""
    trial = copy.deepcopy(config)
    OmegaConf.clear_cache(trial)
    folder = str(trial.hydra.run.dir)
    return folder if OmegaConf.get_cache(trial).get("now") else None


def _first_choice(link: Path, wanted: str) -> str:
    """The first rank to come makes a folder that no other job has, and leaves a link to it."""
    if not link.is_symlink():
        link.parent.mkdir(parents=True, exist_ok=True)
        with open(link.with_name(".lock"), "a") as lock:
            with suppress(OSError):  # With no lock, ranks that race leave an empty folder.
                take_lock(lock.fileno(), _LOCK_WAIT_S)
            with suppress(FileExistsError):
                if not link.is_symlink():
                    link.symlink_to(_new_folder(wanted))
    return os.readlink(link)


def _new_folder(wanted: str) -> str:
    for number in itertools.count(1):
        with suppress(FileExistsError):
            os.makedirs(folder := wanted if number == 1 else f"{wanted}-{number}")
            break
    return folder
