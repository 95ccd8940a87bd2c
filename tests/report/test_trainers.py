"""What the report says of a real run under each kind of loop."""

import json

import pytest

from contract.adapters import STEPS, Job
from harness import BIN


@pytest.mark.parametrize("adapter", ["lightning", "transformers"])
def test_the_steps_that_a_trainer_redoes_from_disk_are_counted(work, adapter):
    job = Job(work, adapter)
    job.stop_after(5, "--overhead=0")
    job.run("--overhead=0", faults="kill:7").expect(0)
    figures = json.loads(work.start(BIN / "resil", "report", "--json").expect(0))
    notice, crash = figures["interruptions"]
    assert (notice["steps_redone"], figures["step"]) == (0, STEPS)
    assert crash["steps_redone"] == len(job.steps_made()) - STEPS == 7
    assert not crash["has_snapshot"]
