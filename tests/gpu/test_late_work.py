"""A GPU works behind the script, so a step that has returned may yet hang, fail or be wrong."""

import re

import pytest

from gpu.running import GPUS, launch, without_resil
from resume.running import results

with_the_stand_in = pytest.mark.skipif(GPUS, reason="test_devices.py has this for a real GPU")

TRAINING = """
import rig, torch, late_device
from late_device import device as late
device = rig.begin()
{set_up}
model = rig.network().to(device)
optimizer = torch.optim.Adam(model.parameters())
for step in range(1, 25):
    {at_the_top}
    optimizer.zero_grad(set_to_none=False)
    loss = {loss}
    loss.backward()
    {update}
    late_device.end_step()
    {at_the_end}
    rig.end_step()
rig.report(model)
"""
LOSSY_LOAD = """
def load_state_dict(model, state):
    torch.nn.Module.load_state_dict(model, state)
    model[3].weight.data[0, 0] += 1e-6
torch.nn.Sequential.load_state_dict = load_state_dict
"""
LOSS = "rig.error(model, torch.randn(16, 4, device=device))"


def write(work, **parts):
    usual = dict.fromkeys(["set_up", "at_the_top", "at_the_end"], "pass")
    work.script(TRAINING.format(**usual | {"loss": LOSS, "update": "optimizer.step()"} | parts))


@pytest.mark.parametrize(
    "update",
    [
        "optimizer.step()",
        pytest.param(
            "[weight.detach().sub_(1e-4 * weight.grad) for weight in model.parameters()]",
            marks=pytest.mark.thorough,
            id="by hand",
        ),
    ],
)
def test_nothing_waits_for_the_gpu_between_snapshots(work, update):
    say = "print('{}', step, late_device.blocking_reads); late_device.blocking_reads.clear()"
    write(
        work,
        set_up="late_device.count_reads()",
        at_the_top=say.format("before"),
        update=update,
        at_the_end=say.format("in"),
    )
    words = "--auto-resume", "--overhead=1e-9", "train.py"
    output = launch(work, *words, env={"RESIL_SNAPSHOT_AT": "12"}).expect(0)
    with_reads = set(re.findall(r"^(\w+ \d+) \[[^\]]", output, re.MULTILINE))
    first_snapshot = {"before 1", "in 1", "before 2", "before 3"}
    assert with_reads - first_snapshot == {"before 13"}, output


@with_the_stand_in
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("late.nccl_error = 'TIMEOUT'", "NCCL communicator was aborted (TIMEOUT)"),
        ("late.kernel_error = 'illegal access'", "AcceleratorError: illegal access"),
    ],
)
def test_a_step_that_has_failed_on_the_gpu_is_not_kept(work, fault, words):
    spoil = f"if (step, attempt()) == (9, 0): model[3].weight.data.add_(1); {fault}"
    write(work)
    plain = without_resil(work, 1, "train.py")
    write(work, at_the_end=spoil)
    output = launch(work, "--auto-resume", "--overhead=1", "train.py").expect(0)
    assert results(output) == results(plain) != []
    assert words in output
    assert re.search(r"resuming after step [78], .*verified", output)
    assert not work.events("unprotected")


@with_the_stand_in
@pytest.mark.thorough
def test_a_rank_whose_gpu_waits_for_a_lost_one_does_not_hold_up_the_restart(work):
    lose = "late.is_stuck = True; rank() and os.kill(os.getpid(), signal.SIGKILL)"
    write(
        work,
        set_up="rig.join_ranks()",
        at_the_end=f"if (step, attempt()) == (9, 0): {lose}",
    )
    words = "--auto-resume", "--overhead=1", "--nproc-per-node=2", "--grace=10m", "train.py"
    assert re.search(r"resuming after step [78], .*verified", launch(work, *words).expect(0))


@pytest.mark.thorough
def test_a_step_that_rounds_otherwise_is_verified_even_at_a_loss_near_0(work):
    noisy = f"(error := {LOSS}) * (1 + 1e-6 * attempt()) - error.detach()"
    write(work, loss=noisy)
    output = launch(work, "--auto-resume", "train.py", faults="kill:12").expect(0)
    assert "weights and optimizer are exact, and the step is within rounding" in output


@pytest.mark.thorough
def test_a_restore_that_is_wrong_by_less_than_rounding_is_refused(work):
    write(work, set_up=LOSSY_LOAD)
    output = launch(work, "--auto-resume", "train.py", faults="kill:12").expect(2)
    assert "the weights or the optimizer's state before it have other bits" in output
