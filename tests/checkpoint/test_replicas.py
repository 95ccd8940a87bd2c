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


def test_whatever_differs_comes_back_from_a_snapshot_and_a_save_without_per_rank(work):
    work.script("""
        import torch, torch.distributed as dist
        from resil.checkpoint import Checkpointer
        dist.init_process_group("gloo")

        class Memory:
            def __init__(self, n):
                self.kept = {"count": n, "same size": torch.full([2], n), "rows": torch.ones(n)}
                self.kept |= {f"only {n}": torch.ones(1)}
            def state_dict(self):
                return self.kept
            def load_state_dict(self, kept):
                self.kept = kept

        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        memory = Memory(0 if attempt or os.path.exists("saved") else rank() + 1)
        with Checkpointer("ckpt", {"memory": memory}, overhead=1) as checkpoints:
            if step := checkpoints.restore():
                print("restored", step)
            assert repr(memory.kept) == repr(Memory(rank() + 1).kept)
            if not step:
                checkpoints.snapshot(1)
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            checkpoints.save(2)
        mark("saved")
    """)
    assert "from a snapshot in memory" in work.launch(TWO, "--max-restarts=1", "train.py").expect(0)
    assert "restored 2" in work.launch(TWO, "--max-restarts=0", "train.py").expect(0)
