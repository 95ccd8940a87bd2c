"""Each stack is stopped at each kind of moment, and compared with its run without resil."""

import json
import shutil
from pathlib import Path

import pytest

STACKS = Path(__file__).with_name("stacks.py")
ENV = {"OMP_NUM_THREADS": "1"}


def outcome(folder):
    """A batch that was made twice must have been the same both times."""
    files = sorted([*folder.glob("batches-*"), *folder.glob("bits-*")])
    return {file.name: sorted(set(file.read_text().splitlines())) for file in files}


@pytest.mark.parametrize(
    "names",
    [
        "loader-persistent accelerate",
        "fine-tuning datasets",
        "lightning-swap lightning-fine-tuning",
        "transformers-adapter",
        "loader loader-workers loader-stream datasets-torchdata",
        "accelerate-workers accelerate-stream accelerate-stateful fabric",
        "lightning lightning-workers lightning-average",
        "lightning-stream lightning-torchdata",
        "lightning-swa lightning-reload",
        "pytorch_lightning",
        "transformers transformers-workers transformers-weights-only transformers-trl",
    ],
)
@pytest.mark.thorough
def test_notices_and_kills_change_nothing(work, names):
    check_every_moment(work, names, ENV)


@pytest.mark.system
@pytest.mark.parametrize(
    "names",
    [
        "lightning-fine-tuning",
        "transformers",
        "lightning-swap lightning-workers",
        "lightning-stream lightning-torchdata",
        "transformers-workers transformers-adapter",
    ],
)
def test_nor_does_losing_the_disk_if_the_state_is_in_a_store(work, bucket, names):
    check_every_moment(work, names, ENV | {"STORE": bucket.url})


def check_every_moment(work, names, env):
    output = work.python(STACKS, "forks", *names.split(), env=env).expect(0)
    for name, cases in json.loads((work / "statuses.json").read_text()).items():
        assert cases.pop("unbroken") == [0], output
        expected = outcome(work / name / "unbroken")
        assert len(expected["batches-0"]) == 18 + 6 * (name == "lightning-swa")
        for case, statuses in cases.items():
            stop = 75 if case.startswith("notice") else -9
            assert statuses in ([stop, stop, 0], [stop, stop, 0, 0]), (name, case, output[-3000:])
            assert outcome(work / name / case) == expected, (name, case)
            if stop == 75:
                made = (work / name / case / "batches-0").read_text().count("\n")
                assert made == len(expected["batches-0"]), case


@pytest.mark.thorough
def test_the_stored_place_in_a_transformers_checkpoint_resumes(work):
    """The sample is what the stack "transformers-workers" leaves after a notice at batch 7."""
    run = work / "transformers-workers"
    shutil.copytree(STACKS.parents[1] / "samples" / "transformers-place-v1", run / "stored" / "out")
    for mode in ("unbroken", "stored"):
        work.python(STACKS, mode, run.name, env=ENV).expect(0)
    assert outcome(run / "stored")["batches-0"] == outcome(run / "unbroken")["batches-0"][8:]


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("loader-workers", 3),
        ("fine-tuning", 1),
        ("accelerate", 2),
        ("lightning-fine-tuning", 1),
        ("lightning-torchdata", 2),
        ("lightning", 3),
        ("transformers-workers", 3),
    ],
)
@pytest.mark.thorough
def test_so_do_kills_under_the_launcher(work, name, ranks):
    """Here some resumes are from snapshots. On three ranks, DDP's buckets matter too."""
    options = f"--nproc-per-node={ranks}", "--max-restarts=9", "--preload=stacks", STACKS
    env = ENV | {"PYTHONPATH": str(STACKS.parent)}
    work.launch(*options, "unbroken", name, env=env).expect(0)
    faults = "kill:batch-7 kill:batch-8 kill:batch-11 kill:validation-1"
    output = work.launch(*options, "broken", name, env=env | {"FAULTS": faults}).expect(0)
    assert "restart 4 of 9" in output
    assert "from a snapshot in memory" in output
    assert outcome(work / name / "broken") == outcome(work / name / "unbroken")
