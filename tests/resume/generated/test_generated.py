"""A generated script ends as its plain run does, or has been told beforehand that it will not."""

import os
import re

import pytest

from harness import BIN
from resume.generated.scripts import script_for

# `nox -s soak` has 5,000 of them.
SEEDS = range(*map(int, os.environ.get("SCRIPT_SEEDS", "0:200").split(":")))


def results(output):
    return re.findall(r"^RESULT.*", output, re.MULTILINE)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", SEEDS)
def test_the_same_or_named_beforehand(work, seed):
    script = script_for(seed)
    work.script(script.text)
    env = {"FAULTS": "", "OMP_NUM_THREADS": "1"}
    expected = results(work.python("train.py", env=env).expect(0))
    command = BIN / "resil", "launch", "--auto-resume", *script.options, "train.py"
    output, status = "", 75
    while status == 75:
        job = work.start(*command, env=env | {"FAULTS": script.faults})
        status, output = job.wait(), output + job.output
        assert output.count("logs are in") <= 2, output

    assert "is off" not in output, output
    if "cannot save" in output:
        assert script.may_be_named, output
    if status:
        # What first appears just before a notice is named as the job stops.
        assert status == 2, output
        assert "cannot save" in output.partition("the state lacks")[0], output
        assert "the state lacks" in output
    else:
        assert results(output) == expected, output
        assert "resuming after step" in output, output


def test_a_list_that_a_snapshot_makes_is_not_taken_for_one_that_the_loop_has_freed(work):
    work.script("""
        import torch
        model, edges = torch.nn.Linear(1, 1), torch.eye(2).to_sparse()
        optimizer, spare = torch.optim.SGD(model.parameters()), [[model] for _ in range(2000)]
        for step in range(6):
            model(torch.ones(1)).backward()
            optimizer.step()
            edges = edges * 2
            del spare[::2]  # The next lists get these addresses.
            if step == 4 and not attempt():
                os.kill(os.getpid(), signal.SIGKILL)
        print("RESULT", edges.to_dense().sum().item())
    """)
    output = work.launch("--auto-resume", "--overhead=1", "train.py").expect(0)
    assert results(output) == ["RESULT 128.0"]
