"""The examples in a release's manual, and the jobs that it queued, run on this code, unchanged."""

import json
import re
import shutil
import sys

import pytest

from harness import RELEASE, wait_until

EXAMPLES = RELEASE / "examples"
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize(
    ("options", "example", "arguments", "last_words"),
    [
        ("--nproc-per-node=2", "gpt.py", "--steps=25", r"step +25 +loss"),
        ("", "epochs.py", "", r"best accuracy 0\.\d"),
        ("--run-mode=ps --server-num=2", "parameter_server.py", "", r"loss 0\.00"),
        ("--run-mode=rpc --nproc-per-node=2", "rpc.py", "", r"loss 0\.0"),
        pytest.param(
            "", "gpt_lightning.py", "--steps=25", r"step +25 +loss", marks=pytest.mark.thorough
        ),
    ],
)
def test_the_examples(work, options, example, arguments, last_words):
    job = work.launch(*options.split(), EXAMPLES / example, *arguments.split(), env=ON_CPU)
    assert re.search(last_words, job.expect(0))


@pytest.mark.thorough
def test_the_demo(work):
    """It is the release's, with a quarter of the steps."""
    demo = shutil.copytree(EXAMPLES, work / "examples") / "demo.py"
    demo.write_text(demo.read_text().replace("= 400, 200", "= 100, 50"))
    assert "bit for bit" in work.python(demo).expect(0)


def queued_batch(work, name):
    """The batch folder of a job that the release queued, as if it had done so in `work`."""
    (batch,) = (RELEASE / "queued" / name).iterdir()
    folder = work / f".resil/batches/{batch.name}"
    for file in batch.iterdir():
        text = file.read_text().replace("/project", str(work.path))
        work.write(folder / file.name, text.replace("/venv/bin/python", sys.executable))
    (task,) = json.loads((folder / "plan.json").read_text())["tasks"]
    (work / task["folder"]).mkdir(parents=True)
    (folder / "0.out").symlink_to(work / task["folder"] / "job.log")
    work.write("train.py", "from kit import *\ndef main():\n    mark('ran', sys.argv[1:])\n")
    return folder


def test_a_local_batch_script(work):
    batch = queued_batch(work, "local")
    work.start("bash", batch / "job.sbatch").expect(0)
    assert (work / "ran").read_text() == "['--lr', '1']"


@pytest.mark.system
def test_a_slurm_batch_script(work, user):
    batch = queued_batch(work, "slurm")
    work.start("sbatch", batch / "job.sbatch", env=user.env).expect(0)
    assert user.await_mark("ran") == "['--lr', '1']"
    wait_until(lambda: "ends with status 0" in user.log(), "the job's end", user.log)
