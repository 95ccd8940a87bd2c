"""A save keeps each rank's own values of tensors that turn out to be no replicas."""

from trainees import TWO, saved_steps

SET_UP = """
    import pytest, torch, torch.distributed as dist
    from resil.checkpoint import Checkpointer, CheckpointError
    from resil.checkpoint._disk import saver
    dist.init_process_group("gloo")

    def new_state():
        return {"model": torch.nn.Linear(3, 3), "counts": torch.zeros(4), "total": torch.zeros(4)}

    torch.manual_seed(0)
    state = new_state()
    checkpoints = Checkpointer("ckpt", state)
    checkpoints.restore()

    def save_one_after_the_other(step):
        saver.JOIN_WAIT_S = 0.1
        for turn in range(2):
            if rank() == turn:
                checkpoints.save(step)
            dist.barrier()
"""


def test_tensors_that_drift_apart_between_two_saves_come_back_for_each_rank(work):
    work.script(
        SET_UP
        + """
    checkpoints.save(1)
    state["counts"] += rank()
    state["model"].weight.data += rank()
    checkpoints.save(2)
    checkpoints.close()
    with Checkpointer("ckpt", restored := new_state()) as checkpoints:
        assert checkpoints.restore() == 2
    assert restored["counts"].tolist() == [rank()] * 4
    assert torch.equal(restored["model"].weight, state["model"].weight)
    assert torch.equal(restored["model"].bias, state["model"].bias)
    """
    )
    assert work.launch(TWO, "train.py").expect(0).count("ranks differ in model.weight") == 1


def test_ranks_that_do_not_meet_can_save_replicas_and_nothing_else(work):
    work.script(
        SET_UP
        + """
    save_one_after_the_other(1)
    checkpoints.wait()
    state["counts"] += rank()
    save_one_after_the_other(2)
    with pytest.raises(CheckpointError, match="'counts' differs.*name it in per_rank"):
        checkpoints.wait()
    """
    )
    work.launch(TWO, "train.py").expect(0)
    assert saved_steps(work, "ckpt") == [1]


def test_the_launcher_does_not_finish_such_a_save(work):
    work.script(
        SET_UP
        + """
    saver.write_buffers = lambda *_: time.sleep(60)
    state["counts"] += rank()
    save_one_after_the_other(1)
    os.kill(os.getpid(), signal.SIGKILL)
    """
    )
    work.launch(TWO, "--max-restarts=0", "train.py").expect(137)
    assert saved_steps(work, "ckpt") == []
