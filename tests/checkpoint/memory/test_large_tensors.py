"""Large tensors are copied, checked and compared in pieces, which must leave nothing out."""

import pytest

SCRIPT = """
    import torch, torch.distributed as dist
    from resil.checkpoint import Checkpointer
    dist.init_process_group("gloo")
    SIZE = 1_200_001  # The last piece is a short one.

    def build(step):
        torch.manual_seed(step)
        model = torch.nn.ParameterDict({
            "plain": torch.rand(SIZE),
            "halves": torch.rand(SIZE, dtype=torch.float16),  # Their sum overflows.
            "strided": torch.rand(1100, 1100).t(),
            "mask": torch.full((SIZE,), -torch.inf),
            "drifting": torch.rand(SIZE),
        })
        model["tied"] = model["plain"]
        model["drifting"].data[-1] += rank() * (step > 1)
        return {"model": model, "counts": torch.randint(9, (SIZE,))}

    def tensors(state):
        return [*state["model"].parameters(), state["counts"]]

    state = build(0)
    checkpoints = Checkpointer("ckpt", state, overhead=1)
    if checkpoints.restore():
        assert all(map(torch.equal, tensors(state), tensors(build(2))))
        sys.exit()
    for step in (1, 2, 3):
        for ours, new in zip(tensors(state), tensors(build(step))):
            ours.data.copy_(new)
        if step == 3:
            state["model"]["plain"].data[-1] = torch.nan
        assert checkpoints.snapshot(step) == (step < 3)
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_difference_or_a_nan_in_the_last_value_is_found_and_all_else_comes_back(work, ranks):
    work.script(SCRIPT)
    output = work.launch(f"--nproc-per-node={ranks}", "--max-restarts=1", "train.py").expect(0)
    assert "resuming after step 2, from a snapshot" in output
    assert "model.plain is not finite after step 3" in output
    assert ("the ranks differ in model.drifting," in output) == (ranks == 2)
