"""Each script is killed and preempted at seeded steps, and compared with its plain run."""

import random
import shutil
from importlib.metadata import version

import pytest
from packaging.version import Version

from resume.running import CORPUS, results, resumable, start, take_steps

RANKS = {"ddp": 3, "sharded": 2, "accelerated": 2}
FRAMEWORKS = {"with_lightning", "with_transformers"}
NAMES = sorted({each.stem for each in CORPUS.iterdir()} - {"toy", "__pycache__"})


@pytest.mark.thorough
@pytest.mark.parametrize("name", NAMES)
def test_a_script_ends_with_the_same_bits(work, name):
    if name == "with_transformers" and Version(version("transformers")) < Version("5.25"):
        pytest.skip("resil warns that it cannot resume this version exactly")
    script = ["-m", name] if name == "project" else [CORPUS / f"{name}.py"]
    words = [f"--nproc-per-node={RANKS.get(name, 1)}", *script]
    plain = start(work, *words).expect(0)
    unbroken = take_steps(work)
    (work / "last.pt").unlink(missing_ok=True)
    shutil.rmtree(work / "checkpoints", ignore_errors=True)

    dice, share = random.Random(name), len(unbroken["steps-0"]) // 5
    kinds = dice.choice(["kill", "raise"]), "kill", "notice", "kill"
    faults = " ".join(f"{kind}:{dice.randint(share - 1, share + 2)}" for kind in kinds)
    # With a snapshot at every step, a resume can begin at any place in the script's loops.
    first, second = dice.sample(["--overhead=1", "--overhead=0.05"], 2)
    output = resumable(work, first, *words, faults=faults).expect(75)
    output += resumable(work, second, *words, faults=faults).expect(0)

    assert results(output) == results(plain) != [], output
    for rank, steps in take_steps(work).items():
        assert set(steps) == set(unbroken[rank]), output
        # A fault costs at most half of its attempt's steps, and a pass may have two of them.
        assert len(steps) <= len(unbroken[rank]) + 4 * (share // 2 + 3), output
    assert (work / "fired-3").exists()
    assert "cannot save" not in output
    if name not in FRAMEWORKS:
        assert output.count("; verified by replaying step") >= 3, output
