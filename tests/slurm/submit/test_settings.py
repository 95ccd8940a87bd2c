"""A Shepherd takes its defaults from resil.toml, as `resil submit` does."""

import dataclasses
import json

import pytest

from resil.core import UsageError
from resil.slurm import Shepherd, SlurmConfig

SETTINGS = """
    cluster = "local"
    root = "jobs"
    gpus = 2
    mem = "8G"
    setup = ["echo stored"]
    sbatch = { mail-type = "END" }
    hang-timeout = "auto"
    ignore = ["seed"]
    [profiles.big]
    gpus = 4
"""


@pytest.fixture
def project(work, local, monkeypatch):
    work.script("pass")
    work.write("resil.toml", SETTINGS)
    monkeypatch.chdir(work.path)
    return local


def submitted(project, config, **options):
    """The batch script and the launch options of a job that a Shepherd has submitted."""
    shepherd = Shepherd(**options)
    shepherd.maybe_submit_lazy(shepherd.get_sheep_from_argv(["train.py", "seed=1"]), config)
    shepherd.commit()
    (batch,) = project.work.path.glob("jobs/batches/*")
    plan = json.loads((batch / "plan.json").read_text())
    return (batch / "job.sbatch").read_text(), plan["launch_options"]


def test_a_shepherd_and_the_command_make_the_same_experiment(project):
    config = SlurmConfig(mem_per_gpu="1G", setup=["echo given"], sbatch={"nice": 1})
    script, launch_options = submitted(project, config, profile="big")
    for expected in ("gpu:4", "--mem=4096M", "--mail-type=END", "--nice=1"):
        assert expected in script
    assert script.index("echo stored") < script.index("echo given")
    assert "--hang-timeout=auto" in launch_options
    assert "already there" in project.submit("train.py", "seed=2")


def test_an_argument_wins_even_if_it_is_the_default(project):
    assert "gres" not in submitted(project, SlurmConfig(gpus=0))[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeamConfig(SlurmConfig):
    time: str = "5m"
    owner: str = ""


@pytest.mark.parametrize("config", [dataclasses.replace(SlurmConfig(), time="5m"), TeamConfig()])
def test_a_copy_or_a_subclass_still_takes_the_defaults(project, config):
    script, _ = submitted(project, config)
    assert "gpu:2" in script
    assert "--time=5" in script


def test_an_experiment_from_before_the_file_applied_is_not_submitted_twice(project):
    project.work.write("resil.toml", 'cluster = "local"\nroot = "jobs"')
    submitted(project, SlurmConfig())
    project.work.write("resil.toml", SETTINGS)
    first = Shepherd().get_sheep_from_argv(["train.py", "seed=1"]).job_id
    assert "(submitted)" in project.submit("train.py", "seed=2")
    assert Shepherd().get_sheep_from_argv(["train.py", "seed=1"]).job_id == first is not None


def test_a_mistake_in_the_file_stops_only_a_submission(project):
    project.work.write("resil.toml", "[launch]\ngrace = 1\npartition = 'meant for the top'")
    assert Shepherd().flock() == []
    with pytest.raises(UsageError, match=r"'partition' in \[launch\]"):
        Shepherd().get_sheep_from_argv(["train.py"])


def test_the_file_can_be_left_out(project):
    project.work.write("resil.toml", "broken =")
    assert Shepherd(settings=False).get_sheep_from_argv(["train.py"]).job_id is None
    assert "#SBATCH" in project.submit("--no-settings", "--cluster=local", "--dry-run", "train.py")


def test_only_the_keys_of_an_unused_profile_are_checked(project):
    project.work.write("resil.toml", 'cluster = "local"\n[profiles.old]\ngpus = "many"')
    project.submit("--dry-run", "train.py")
    assert "whole number" in project.submit("--profile=old", "--dry-run", "train.py", status=2)


def test_a_typed_launch_option_drops_its_rival_from_the_file(project):
    project.work.write("resil.toml", 'cluster = "local"\ndevices = "0,1"')
    assert "--devices" not in project.submit("--nproc-per-node=3", "--dry-run", "train.py")
