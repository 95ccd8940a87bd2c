"""The pure parts: signatures, sweeps, the batch script, and when to requeue."""

import sys

import pytest

from resil.core import UsageError
from resil.slurm import Shepherd, SlurmConfig
from resil.slurm._execution.requeue import Ending, decide
from resil.slurm._site import GpuNode, Partition
from resil.slurm._state.batch import BatchPlan, JobRecord
from resil.slurm._state.ledger import Root
from resil.slurm._submit.draft import make_drafts
from resil.slurm._submit.sweeps import expand


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("a.py --lr 1", "./x/../a.py --lr=1", True),
        ("a.py --log-dir x --lr 1 wandb.tag=a", "a.py --lr 1 --log-dir=y +wandb.id=b", True),
        ("a.py --log-dir -1", "a.py", True),
        ("a.py --log-all lr=1", "a.py --log-all lr=2", False),
        ("a.py --log-all --lr 1", "a.py --log-all --lr 2", False),
        ("a.py -- --log-dir x", "a.py -- --log-dir y", False),
        ("a.py --lr 1 --lr 2", "a.py --lr 2 --lr 1", False),
        ("a", "-m a", False),
    ],
)
def test_signatures(tmp_path, one, other, same):
    def sig(line):
        return (
            Shepherd(tmp_path).get_sheep_from_argv(line.split(), ignore=["--log-*", "wandb.*"]).sig
        )

    assert (sig(one) == sig(other)) == same


def test_a_signature_never_changes(tmp_path):
    assert (
        Shepherd(tmp_path).get_sheep_from_argv(["/a.py", "--lr=1"], name="b").sig == "13064af26b60"
    )


def test_an_array_shares_one_config(tmp_path):
    shepherd = Shepherd(tmp_path)
    sheep = shepherd.get_sheep_from_argv(["a.py"])
    with pytest.raises(UsageError, match="one config"), shepherd.job_array(SlurmConfig()):
        shepherd.maybe_submit_lazy(sheep, SlurmConfig(gpus=1))
    assert shepherd.commit() == []


def test_sweeps_split_only_at_their_own_commas(tmp_path):
    assert expand(["""m=[1,(2,3)],'a,]',"b,c",it's"""], None) == [
        ["m=[1,(2,3)]"],
        ["m='a,]'"],
        ['m="b,c"'],
        ["m=it's"],
    ]
    (tmp_path / "grid.json").write_text(
        '[{"lr": 1e-3, "dims": [1, 2], "on": true}, ["-v"], "-a b"]'
    )
    assert expand(["--s=1"], tmp_path / "grid.json") == [
        ["lr=1e-3", "dims=[1,2]", "on=true", "--s=1"],
        ["-v", "--s=1"],
        ["-a", "b", "--s=1"],
    ]


def test_the_whole_batch_script(tmp_path, monkeypatch):
    class Site:
        largest_array = 1001

        def require_our_own_cluster(self):
            pass

        def partition(self, wanted, qos):
            return Partition(wanted, grace_s=300)

        def gpu_nodes(self, partition, constraint, gpu_type):
            return [GpuNode(gpus=4, cpus=64, megabytes=500_000)]

    monkeypatch.setattr("resil.slurm._commands.is_installed", lambda: True)
    config = SlurmConfig(
        gpus=8,
        cpus_per_gpu=6,
        mem_per_gpu="40G",
        time="12h",
        partition="a100",
        setup=["module load cuda"],
        sbatch={"mail_type": "END"},
    )
    flock = [Shepherd(tmp_path).get_sheep_from_argv(["train.py", lr]) for lr in "12"]
    (draft,) = make_drafts(Root("/50% done"), [s.experiment for s in flock], config, Site())
    draft.tag = "0123456789"
    assert "--grace=290" in draft.resources.launch
    assert (
        draft.script()
        == f"""#!/bin/bash

# Parameters
#SBATCH --array=0-1%2
#SBATCH --cpus-per-task=24
#SBATCH --gres=gpu:4
#SBATCH --job-name=train.0123456789
#SBATCH --mail-type=END
#SBATCH --mem=163840M
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output='/50%% done/batches/0123456789/%a.out'
#SBATCH --partition=a100
#SBATCH --requeue
#SBATCH --signal=USR2@120
#SBATCH --time=720

# setup
{{ module load cuda
}} || exit

# command
export SUBMITIT_EXECUTOR=slurm
exec {sys.executable} -m resil.slurm._job '/50% done/batches/0123456789'
"""
    )


@pytest.mark.parametrize(
    ("status", "job", "lost_node", "reason"),
    [
        (0, "JobState=RUNNING PreemptTime=900", False, None),
        (75, "JobState=RUNNING PreemptTime=900", False, "preemption"),
        (143, "JobState=RUNNING PreemptTime=900", False, "preemption"),
        (1, "JobState=RUNNING PreemptTime=900", False, None),
        (75, "JobState=RUNNING PreemptTime=None EndTime=1100", False, "time limit"),
        (143, "JobState=RUNNING PreemptTime=None EndTime=9000", False, None),
        (None, "JobState=COMPLETING Reason=TimeLimit Restarts=0", False, "time limit"),
        (75, "JobState=COMPLETING Reason=None Restarts=0", False, None),
        (75, "JobState=COMPLETING Reason=None Restarts=1", False, None),
        (1, "JobState=COMPLETING Reason=None Restarts=0", True, None),
        (1, "JobState=RUNNING", True, "lost node"),
    ],
)
def test_requeues(status, job, lost_node, reason):
    unused = dict.fromkeys(BatchPlan.__struct_fields__)
    plan = BatchPlan(**unused | {"lead_s": 120, "max_num_timeout": 1, "dependents": 0})
    plan.max_stalled_requeues = 3
    ending = Ending(status, dict(pair.split("=") for pair in job.split()), 1000, lost_node)
    assert decide(ending, JobRecord(job_id="1"), plan).requeue == reason
    spent = JobRecord(job_id="1", timeouts=1, fruitless_losses=3)
    assert decide(ending, spent, plan).requeue == (reason if reason == "preemption" else None)
