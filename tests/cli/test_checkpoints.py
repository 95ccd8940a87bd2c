"""`resil checkpoints` finds runs of every kind, wherever they keep their state."""

import re
from pathlib import Path

import pytest

from contract.adapters import ADAPTERS, Job
from harness import BIN


def listing(work, *args, status=0):
    return work.start(BIN / "resil", "checkpoints", *args).expect(status)


@pytest.mark.parametrize("adapter", ["lightning", "transformers"])
def test_a_trainers_own_checkpoint_is_listed_and_checked(work, adapter):
    job = Job(work, adapter)
    job.stop_after(5, "--auto-resume", with_flag=False)
    assert re.search(r"^5 .* verified +\S*(step|checkpoint)-5", listing(work, "--verify"), re.M)
    assert "needs no export; load it from " in listing(work, "--export=model.pt", status=2)
    no_torch = "import sys; sys.modules['torch'] = None; import resil.cli.__main__"
    # A fork of the tests' server would have torch already.
    assert "complete" in work.start("env", BIN / "python", "-c", no_torch, "checkpoints").expect(0)

    (file,) = map(Path, job.weight_files())
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    assert "fails its checksum" in listing(work, "--verify", status=1)
    file.write_bytes(data[:-100])
    assert "damaged: " in listing(work, status=1)
    file.unlink()
    assert "has gone" in listing(work, status=1)


def test_another_runs_checkpoints_in_the_output_folder_are_left_out(work):
    job = Job(work, "transformers")
    job.stop_after(5)
    job.stop_after(7, arguments=["another"])
    assert re.findall(r"^(\d+) ", listing(work, job.place), re.M) == ["5", "7"]


@pytest.mark.parametrize("adapter", ["loop", "lightning"])
def test_a_submitted_run_is_listed(work, local, adapter):
    Job(work, adapter)
    local.submit("--wait", "--auto-resume", "--save-every=0.001s", *ADAPTERS[adapter])
    (experiment,) = (work / ".resil/experiments").iterdir()
    for folder in ([], [experiment], [experiment / "resume"], [".resil"], ["."]):
        output = listing(work, *folder)
        assert output.count(f"{ADAPTERS[adapter][0]} (finished)") == 1
        assert re.search(r"^24 .* complete", output, re.M), output
