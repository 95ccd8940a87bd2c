"""What GPU users run ends with the same bits after three faults and a notice.

Where there is no GPU, the scripts run on the CPU, so that their own mistakes show there.
"""

from importlib.metadata import version

import pytest
from packaging.version import Version

from gpu.running import GPUS, SCRIPTS, launch, without_resil
from resume.running import results, steps_made

FAULTS = "kill:9 raise:9 notice:7 kill:6"
CASES = {
    "compiled model": 1,
    "compiled graphs": 1,
    "compiled step": 1,
    "ddp nccl": 1,
    "ddp nccl again": 2,
    "ddp gloo": 2,
    "sharded": 2,
    "mixed_precision float16": 1,
    "mixed_precision bfloat16": 1,
    "graph whole": 1,
    "graph passes": 1,
    "recurrent": 1,
    "recurrent_graph": 1,
    "by_hand": 1,
    "with_lightning": 1,
    "with_transformers": 1,
}
ONLY_OTHER_ON_A_GPU = {"compiled graphs", "ddp nccl", "ddp nccl again", "mixed_precision bfloat16"}
ONLY_OTHER_ON_A_GPU |= {"recurrent_graph"}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "case", [case for case in CASES if GPUS or case not in ONLY_OTHER_ON_A_GPU]
)
def test_a_script_ends_with_the_same_bits(work, case):
    name, *arguments = case.split()
    if name.startswith("with_"):
        pytest.importorskip(name.removeprefix("with_"))
    if name == "with_transformers" and Version(version("transformers")) < Version("5.25"):
        pytest.skip("resil warns that it cannot resume this version exactly")
    words = [SCRIPTS / f"{name}.py", *arguments]
    plain = without_resil(work, CASES[case], *words)
    assert steps_made(work) == 40

    words = ["--auto-resume", f"--nproc-per-node={CASES[case]}", *words]
    output = launch(work, *words, faults=FAULTS).expect(75)
    output += launch(work, *words, faults=FAULTS).expect(0)

    assert results(output) == results(plain) != [], output
    assert (work / "fired-3").exists()
    assert steps_made(work) <= 40 + 9 + 9 + 6, output
    assert "cannot save" not in output
    assert "verified by replaying step" in output
    assert "within rounding" not in output
    assert name == "by_hand" or "training will wait" not in output


@pytest.mark.thorough
def test_a_script_with_a_checkpointer_ends_with_the_same_bits(work):
    script = SCRIPTS / "with_checkpointer.py"
    plain = without_resil(work, 1, script, "plain")
    output = launch(work, "--max-restarts=3", script, "state", faults=FAULTS).expect(75)
    output += launch(work, "--max-restarts=3", script, "state", faults=FAULTS).expect(0)
    assert results(output) == results(plain) != [], output
    assert "training will wait" not in output
