"""Submit a sweep as experiments. Each job runs the script again, so nothing is pickled."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, cast

import msgspec
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra.errors import CompactHydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from hydra_plugins.resil_launcher._job import JOB_VARIABLE, link_to_outputs
from hydra_plugins.resil_launcher._keys import config_from, in_the_launchers_words
from resil.core import ExitStatus, ResilError, UsageError
from resil.core.masking import mask_command
from resil.slurm import Sheep, Shepherd, SubmitRules
from resil.slurm.internal import NoResultError, await_ends, error_of, read_result

_log = logging.getLogger("resil.hydra")

# The job gets these, as its config may refer to them, but they make no other experiment of it.
_OF_THE_SWEEP = ("hydra?launcher*", "hydra?sweep*", "hydra.mode", "hydra.run.*", "hydra.verbose")
_ONE_RUN = "hydra.mode=RUN"  # The script's config may ask for a sweep.


def launch(
    context: HydraContext, config: DictConfig, sweep: Sequence[Sequence[str]], first: int
) -> list[JobReturn]:
    keys = cast(dict[str, Any], OmegaConf.to_container(config.hydra.launcher, resolve=True))
    try:
        if not keys["wait"] and "BasicSweeper" not in config.hydra.sweeper._target_:
            raise UsageError("this sweeper needs the results; leave out hydra.launcher.wait=false")
        shepherd = Shepherd(keys["root"], _log.warning, profile=keys["profile"])
        jobs = [
            _describe(context, config, overrides, first + n) for n, overrides in enumerate(sweep)
        ]
        flock = _submit(shepherd, keys, jobs, _command(config), str(config.hydra.sweep.dir))
        if keys["wait"]:
            await_ends(shepherd, list({sheep.sig: sheep for sheep in flock}.values()), _log.info)
    except ResilError as error:
        raise CompactHydraException(f"resil: {in_the_launchers_words(str(error))}") from None
    except KeyboardInterrupt:
        _log.warning("The jobs go on. Run this again to wait for them, or see resil cancel.")
        sys.exit(ExitStatus.INTERRUPTED)
    for sheep, job in zip(flock, jobs, strict=True):
        _conclude(sheep, job, has_waited=keys["wait"])
    return jobs


def _describe(
    context: HydraContext, config: DictConfig, overrides: Sequence[str], number: int
) -> JobReturn:
    own = context.config_loader.load_sweep_config(config, list(overrides))
    with open_dict(own):
        own.hydra.job.num = own.hydra.job.id = number
    earlier = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(own)  # `${hydra:...}` looks there.
    try:
        folder = os.path.abspath(
            os.path.join(str(own.hydra.sweep.dir), str(own.hydra.sweep.subdir))
        )
        job = JobReturn(list(overrides), working_dir=folder)
        job.hydra_cfg = cast(DictConfig, HydraConfig.instance().cfg)
    finally:
        HydraConfig.instance().cfg = earlier
    job.cfg = OmegaConf.masked_copy(own, [str(key) for key in own if key != "hydra"])
    job.task_name = own.hydra.job.name
    return job


def _command(config: DictConfig) -> list[str]:
    """Return the command that is running now, less its sweep."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        program = ["-m", spec.name.removesuffix(".__main__")]
    elif os.path.isfile(script := getattr(main, "__file__", "")):
        program = [script]
    else:
        raise UsageError("the jobs run this program again, so it must be a script or a module")
    parser = argparse.ArgumentParser(add_help=False)
    for kind in ("name", "path", "dir"):
        parser.add_argument(f"--config-{kind}", f"-c{kind[0]}")
    chosen = vars(parser.parse_known_args()[0])
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in chosen.items() if value]
    overrides = OmegaConf.to_container(config.hydra.overrides.hydra)
    return [*program, *flags, *(str(w) for w in overrides or () if "hydra.mode=" not in str(w))]


def _submit(
    shepherd: Shepherd,
    keys: dict[str, Any],
    jobs: Sequence[JobReturn],
    command: list[str],
    sweep_dir: str,
) -> list[Sheep]:
    config, flock = config_from(keys), []
    rules = SubmitRules(**{rule.name: keys[rule.name] for rule in fields(SubmitRules)})
    ignore = [*keys["ignore"], *_OF_THE_SWEEP]
    with shepherd.job_array(config):
        for job in jobs:
            assert job.hydra_cfg is not None
            argv = [*command, *(job.overrides or ()), _ONE_RUN]
            place = {
                "name": job.task_name,
                "num": job.hydra_cfg.hydra.job.num,
                "dir": job.working_dir,
                "sweep_dir": sweep_dir,
            }
            experiment = shepherd.submitter.describe(
                argv, keys["name"], ignore, keys["config_files"], in_any_order=True
            )
            env = {JOB_VARIABLE: json.dumps(place)}
            flock.append(Sheep(shepherd, msgspec.structs.replace(experiment, env=env)))
            shepherd.maybe_submit_lazy(flock[-1], config, rules)
    submitted = {sheep.sig for sheep in shepherd.commit()}
    for sheep, job in zip(flock, jobs, strict=True):
        state = "submitted" if sheep.sig in submitted else f"already there: {sheep.state()}"
        overrides = mask_command(filter_overrides(job.overrides or ()))
        _log.info("%s  job %s  %s  (%s)", sheep.sig, sheep.job_id, overrides, state)
    for summary in dict.fromkeys(shepherd.submitter.summaries.values()):
        _log.info("each new job asks for %s", summary)
    return flock


def _conclude(sheep: Sheep, job: JobReturn, *, has_waited: bool) -> None:
    link = link_to_outputs(sheep.folder, str(job.task_name))
    if link.is_symlink() and (planned := job.working_dir):
        job.working_dir = os.readlink(link)
        # If an earlier sweep submitted it, this one's folder shows it too.
        with suppress(OSError):
            Path(planned).symlink_to(job.working_dir)
    job.status = JobStatus.COMPLETED
    if has_waited and sheep.state() != "COMPLETED":
        job.status = JobStatus.FAILED
        job.return_value = CompactHydraException(str(error_of(sheep)))
        _log.error("%s: %s", sheep.sig, str(error_of(sheep)).partition("\n")[0])
    elif has_waited:
        try:
            job.return_value = read_result(sheep.folder)
        except NoResultError as error:
            _log.warning("%s has completed, but %s", sheep.sig, error)
