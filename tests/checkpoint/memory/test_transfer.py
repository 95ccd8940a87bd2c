"""A copy from a GPU runs beside training. The stand-in makes it as late as a real one could be."""

import pytest
import torch

from resil.checkpoint._state.checksums import bit_sums, checksum
from trainees import restores

TRAINING = """
import threading, torch
from resil.checkpoint import Checkpointer
from resil.checkpoint._memory import side_stream

class LateStream:
    device = torch.device("cpu")
    def pin(self, address, size):
        return {pins} and (lambda: mark("unpinned"))
    def copy(self, copies):
        self.copies, self.done = copies, threading.Event()
        print("queued after step", step)
    def held_back_s(self):
        return 0.0
    def hold_back_training(self):
        while self.copies:
            torch.Tensor.copy_(*map(torch.detach, self.copies[0]))
            self.copies = self.copies[1:]
        self.done.set()
    def wait(self):
        self.done.wait()

side_stream.open_side_stream = LateStream
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
weight, optimizer = model[1].weight, torch.optim.Adam(model.parameters())
with Checkpointer("ckpt", dict(model=model, optimizer=optimizer), overhead=1e-9) as checkpoints:
    for step in range(checkpoints.restore() + 1, 10):
        {change}
        model(torch.randn(8, 4)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if (step, attempt()) == (6, 0):
            [each.join() for each in threading.enumerate() if each.name == "resil-transfer"]
            mark("result-at-the-fault", weight.tolist())
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 6:
            mark("result-again", weight.tolist())
            break
        checkpoints.snapshot(step)
"""


@pytest.mark.parametrize(
    ("pins", "change", "restored", "warning"),
    [
        (True, "None", 4, None),
        (True, "step == 5 and weight.data.mul_(0.5)", 1, "changed outside the optimizer"),
        pytest.param(False, "None", 4, "could not pin", marks=pytest.mark.thorough),
    ],
)
def test_a_late_copy_counts_only_if_it_is_right(work, pins, change, restored, warning):
    work.script(TRAINING.format(pins=pins, change=change))
    output = work.launch("--max-restarts=1", "train.py", env={"RESIL_SNAPSHOT_AT": "4"}).expect(0)
    assert restores(work)[1] == ("memory", restored)
    assert (work / "result-again").read_text() == (work / "result-at-the-fault").read_text()
    assert ("queued after step 4" in output) == (work / "unpinned").exists() == pins
    assert warning in output if warning else "training will wait" not in output


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_checksums_see_any_usual_change_and_not_the_strides(dtype):
    values = torch.randn(508, 512, generator=torch.Generator().manual_seed(0)).to(dtype)
    before, nudged = bit_sums([values]), values.clone()
    nudged[7, 7] = values[7, 7].nextafter(values.max())
    assert bit_sums([values.t().contiguous().t()]).equal(before)
    for changed in (nudged, values * 0.5, -values, values.flip(0), values.roll(8)):
        assert not bit_sums([changed]).equal(before)
    for part in (values[0, 0], values[:0], values.view(-1)[1:], values[:1, 3], values > 0):
        assert bit_sums([part]).equal(bit_sums([part.clone()]))


def test_a_checksum_sees_every_value_and_its_place_whatever_the_strides():
    values = torch.arange(60_000.0).reshape(200, 300)
    swapped, nudged = values.clone(), values.clone()
    swapped[5, :2], nudged[199, 17] = values[5, :2].flip(0), 0
    assert checksum([values.t().contiguous().t()]) == checksum([values])
    assert (
        len({checksum([tensor]) for tensor in (values, swapped, nudged, values.to_sparse())}) == 4
    )
