"""Inside torch's Join, ranks make different numbers of steps, and must not wait for each other."""

import pytest

from resume.running import results, start

SCRIPT = """
    import contextlib, torch, torch.distributed as dist, toy
    from torch.distributed.algorithms import Join
    from resil.checkpoint import Checkpointer
    dist.init_process_group("gloo")
    toy.seed()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    batches = list(torch.randn(5 + 3 * rank(), 2, 4) + rank())
    state = {"model": model, "optimizer": optimizer}
    checkpoints = Checkpointer("ckpt", state) if "checkpointer" in sys.argv else None
    for epoch in range(checkpoints.restore() if checkpoints else 0, 5):
        with Join([model]):
            for batch in [] if ("empty" in sys.argv, epoch, rank()) == (True, 1, 0) else batches:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
                assert not (checkpoints and checkpoints.snapshot(0))
        if checkpoints:
            checkpoints.snapshot(epoch + 1)
    toy.report(model)
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("words", [["--auto-resume", "train.py"], ["train.py", "checkpointer"]])
def test_uneven_inputs_run_and_resume(work, words):
    work.script(SCRIPT)
    plain = start(work, "--nproc-per-node=2", "train.py").expect(0)
    command = "--nproc-per-node=2", "--max-restarts=1", *words
    output = start(work, *command, faults="kill:20 notice:3").expect(75)
    assert "the state is kept only outside it" in output
    assert "resuming after step 2, from a snapshot in memory" in output
    output = start(work, *command).expect(0)
    assert "resuming after step 3" in output
    assert results(output) == results(plain) != []


def test_a_rank_may_have_no_batch_in_an_epoch(work):
    work.script(SCRIPT)
    words = "--nproc-per-node=2", "train.py", "empty"
    output = start(work, "--auto-resume", *words, faults="kill:28").expect(0)
    assert "from a snapshot in memory" in output
    assert results(output) == results(start(work, *words).expect(0)) != []


def test_a_save_between_snapshots_keeps_each_ranks_own_optimizer(work):
    """A rank that has joined makes no update, so the ranks' momenta part in the later epochs."""
    uneven_later = SCRIPT.replace("else batches:", "else batches[: 5 if epoch < 2 else None]:")
    work.script(uneven_later.replace("0.01)", "0.01, momentum=0.9)"))
    words = "--nproc-per-node=2", "train.py"
    options = "--auto-resume", "--overhead=0"
    start(work, *options, *words, faults="notice:12").expect(75)
    output = start(work, *options, *words).expect(0)
    assert results(output) == results(start(work, *words).expect(0)) != []
