"""Runs that a release stopped half-way carry on to the bits of their plain runs."""

import json
import shutil

import pytest

from harness import RELEASE
from resil.core import signature
from resume.running import CORPUS, results, resumable, start, take_steps

SAMPLES = sorted(RELEASE.parent.glob("stopped-runs-v*/*"))
# The samples were made with these, so that every x86 processor rounds alike.
PLAIN_KERNELS = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"}


@pytest.mark.thorough
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: f"{path.parent.name[-2:]}-{path.name}")
def test_a_stored_run_ends_with_the_same_bits(work, sample):
    name, plain = sample.name, json.loads((sample / "plain.json").read_text())
    script = work / name if name == "project" else CORPUS / f"{name}.py"
    shutil.copytree(sample / "state", work / ".resil/resume" / signature(script, []))
    words = ["-m", name] if name == "project" else [script]
    words.insert(0, f"--nproc-per-node={2 if name == 'ddp' else 1}")

    output = resumable(work, *words, env=PLAIN_KERNELS).expect(0)
    assert ("resuming after" if name.startswith("with_") else "; verified by replaying") in output
    assert len(take_steps(work)["steps-0"]) < plain["steps"]
    if results(output) != plain["results"]:
        assert results(start(work, *words, env=PLAIN_KERNELS).expect(0)) != plain["results"]
        pytest.skip("this processor or this torch rounds otherwise, even in the plain run")
