"""However a job ends, its newest snapshot reaches the disk, or it says what is lost."""

import re
import signal

import pytest

from harness import BIN
from resil.checkpoint import list_checkpoints
from trainees import TWO, install, restores, results, saved_steps, steps_redone, unbroken

VALUES = """
    from resil.checkpoint import Checkpointer
    values = {"step": 0}
"""


@pytest.fixture(autouse=True)
def _trainee(work):
    install(work)


def finish(work, *arguments):
    work.launch(TWO, "train.py", *arguments).expect(0)
    assert results(work) == unbroken()


@pytest.mark.parametrize(
    "fault",
    ["kill:save:12:1", pytest.param("kill:after:12:1", marks=pytest.mark.thorough)],
)
def test_the_last_save_is_made_although_it_was_cut_off(work, fault):
    work.launch(TWO, "--max-restarts=1", "train.py", fault).expect(0)
    assert saved_steps(work) == [5, 10, 12]
    assert results(work) == unbroken()


@pytest.mark.thorough
def test_a_notice_during_a_restart_loses_nothing(work):
    job = work.launch(TWO, "--max-restarts=1", "train.py", "kill:forward:9:1", "notice:start:0:0")
    output = job.expect(75)
    assert output.count("saved the snapshot of step 8 as a checkpoint in ckpt\n") == 1
    assert "could not be saved" not in output
    finish(work)
    assert steps_redone(work) == 0


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("fault", "status", "arguments"),
    [
        ("notice:forward:8:0", 75, ["--no-handler", "--paced"]),
        pytest.param(
            "slurm:forward:8:1", 75, ["--no-handler", "--paced"], marks=pytest.mark.thorough
        ),
        pytest.param(
            "notice:forward:7:1", 75, ["--paced", "--sharded"], marks=pytest.mark.thorough
        ),
        pytest.param("ctrl-c:forward:8:0", 130, ["--no-handler"], marks=pytest.mark.thorough),
        ("kill:update:8:1", 137, []),
    ],
)
def test_a_script_that_never_saves_loses_nothing(work, fault, status, arguments):
    output = work.launch(TWO, "train.py", fault, "--save-every=0", *arguments).expect(status)
    (saved,) = saved_steps(work)
    assert saved in (7, 8)
    assert f"saved the snapshot of step {saved}" in output
    work.launch(TWO, "train.py", *arguments).expect(0)
    assert results(work) == unbroken(*{"--sharded"} & set(arguments))
    assert steps_redone(work) <= 1


def test_a_worker_that_does_not_react_leaves_time_for_the_save_or_the_loss_is_told(work):
    work.script(
        VALUES
        + """
    signal.signal(signal.SIGTERM, lambda *_: None)
    with Checkpointer("ckpt", {"values": values}, overhead=1) as checkpoints:
        checkpoints.snapshot(checkpoints.restore() + 7)
        ready()
        idle()
    """
    )
    job = work.launch("--grace=9s", "train.py")
    job.await_ready(1)
    job.signal(signal.SIGTERM)
    assert "the rest of --grace is for saving a snapshot" in job.expect(75)
    assert saved_steps(work) == [7]

    job = work.launch("--grace=0", "train.py")
    job.await_output("resuming after step 7")
    job.until(lambda: int((work / "ready-0-0").read_text()) in pids(work), "the snapshot")
    job.signal(signal.SIGTERM)
    output = job.expect(75)
    assert "--grace is up" in output
    assert "7 steps since the checkpoint of step 7 could not be saved" in output


def test_an_exception_waits_for_a_save_whose_copy_took_long(work):
    work.script(
        VALUES
        + """
    from resil.checkpoint._disk import saver
    saver.JOIN_WAIT_S = 2

    class SlowToCopy:
        delay_s = 0

        def state_dict(self):
            time.sleep(self.delay_s)
            return {}

        def load_state_dict(self, state):
            pass

    with Checkpointer("ckpt", {"slow": (slow := SlowToCopy())}) as checkpoints:
        checkpoints.restore()
        slow.delay_s = saver.JOIN_WAIT_S
        checkpoints.save(1)
        raise ValueError("a bug just after the save")
    """
    )
    assert "have not joined" not in work.launch("train.py").expect(1)
    assert saved_steps(work) == [1]


def pids(work):
    return [process.pid for process in work.processes()]


def test_a_script_that_the_notice_kills_is_told_what_it_lost(work):
    work.script("""
        import torch
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        for _ in range(3):
            optimizer.step()
        ready()
        idle()
    """)
    job = work.launch("train.py")
    job.await_ready(1)
    job.signal(signal.SIGTERM)
    assert "up to 3 steps may be lost" in job.expect(75)


@pytest.mark.thorough
def test_a_snapshot_before_an_exception_pushes_nothing_out_and_is_distrusted_if_it_recurs(work):
    work.script(
        VALUES
        + """
    with Checkpointer("ckpt", {"values": values}, keep=1, overhead=1) as checkpoints:
        for step in range(checkpoints.restore() + 1, 9):
            assert not values.get("poisoned")
            values["poisoned"] = step == 5 and len(sys.argv) > 1
            checkpoints.snapshot(step)
            if step == 2:
                checkpoints.save(step)
    """
    )
    assert "it may hold the exception's cause" in work.launch("train.py", "poison").expect(1)
    found = [(each.step, each.is_suspect) for each in list_checkpoints(work / "ckpt")]
    assert found == [(2, False), (5, True)]
    output = work.launch("--max-restarts=2", "train.py").expect(0)
    assert "passing over step 5, which may hold the cause" in output
    assert restores(work)[-3:] == [("disk", 5), ("disk", 5), ("disk", 2)]


@pytest.mark.thorough
def test_an_outage_that_outlasts_the_restarts_loses_nothing(work):
    work.script(
        VALUES
        + """
    with Checkpointer("ckpt", {"values": values}, overhead=1) as checkpoints:
        for step in range(checkpoints.restore() + 1, 9):
            if step == 6 or attempt():
                raise OSError("the data server is down")
            checkpoints.snapshot(step)
    """
    )
    work.launch("--max-restarts=2", "--restart-repeated-errors", "train.py").expect(1)
    assert restores(work) == [("nothing", 0), ("memory", 5), ("nothing", 0)]
    assert saved_steps(work) == [5]


@pytest.mark.thorough
def test_going_back_outlasts_a_crash_and_an_evaluation_spares_the_snapshot(work):
    work.script(
        VALUES
        + """
    with Checkpointer("ckpt", {"values": values}, overhead=1) as checkpoints:
        if sys.argv[1] == "evaluate":
            for step in (1, 2):
                checkpoints.save(step)
            checkpoints.snapshot(3)
            checkpoints.restore(step=1)
            sys.exit(3)
        checkpoints.restore(step=None if attempt() else 1)
        assert attempt()
    """
    )
    work.launch("train.py", "evaluate").expect(3)
    assert saved_steps(work) == [1, 2, 3]
    work.launch("--max-restarts=1", "train.py", "go back").expect(0)
    assert restores(work)[1:] == [("disk", 1), ("disk", 1)]


def test_three_checkpointers_resume_from_memory_and_a_deleted_folder_is_noticed(work):
    work.script("""
        import shutil
        from contextlib import ExitStack
        from resil.checkpoint import Checkpointer
        with ExitStack() as stack:
            three = [stack.enter_context(Checkpointer(name, {"v": {}})) for name in "abc"]
            print("restored", [each.restore() for each in three])
            if attempt() == 0:
                for step, each in enumerate(three, 1):
                    each.snapshot(step)
                shutil.rmtree("b")
                os.kill(os.getpid(), signal.SIGKILL)
            elif attempt() == 1:
                raise ValueError
        with Checkpointer("d", {"v": {}}) as fourth:
            fourth.restore()
            fourth.save(4)
        shutil.rmtree("d")
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    output = work.launch("--max-restarts=3", "train.py").expect(1)
    assert output.count("restored [1, 2, 3]") >= 2
    assert "d had step 4 earlier in this job, and has none now" in output


@pytest.mark.thorough
def test_the_save_comes_before_the_snapshots_when_memory_is_short(work):
    """The limit is a stand-in for a cgroup's, and counts what the worker has really allocated."""
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        from resil.checkpoint._memory import snapshot_memory
        from resil.core.system.memory import Memory
        def held():
            fds = [fd for fd in Path("/proc/self/fd").iterdir() if fd.exists()]
            files = {fd.stat().st_ino: fd.stat() for fd in fds if "memfd:resil" in os.readlink(fd)}
            return sum(each.st_size for each in files.values())
        state = {"big": torch.zeros(5_000_000)}
        for name, limit_at_first in (("short", 55e6), ("shrinking", 99e6)):
            limit = limit_at_first
            snapshot_memory.tightest_memory = lambda: Memory(limit, limit - held())
            with Checkpointer(name, state) as checkpoints:
                assert checkpoints.snapshot(1) == (name == "shrinking")
                limit = 55e6
                checkpoints.save(1)
                assert 20e6 < held() < 21e6
                checkpoints.wait()
                assert not any(checkpoints.snapshot(step) for step in range(2, 6))
    """)
    output = work.launch("train.py").expect(0)
    assert len(re.findall("is free; carrying on with the checkpoints on disk alone", output)) == 2
    assert saved_steps(work, "short") == saved_steps(work, "shrinking") == [1]


@pytest.mark.thorough
def test_a_notice_after_the_store_has_died_still_ends_in_a_save(work):
    output = work.launch(TWO, "train.py", "store:after:2:0", "notice:forward:7:1").expect(75)
    assert "the process that serves the workers' store has died" in output
    assert "Traceback" not in output
    assert work.events("save")[-1]["step"] in (7, 8)


@pytest.mark.thorough
def test_a_chosen_step_is_restored_and_later_ones_go_aside_only_when_training_goes_on(work):
    work.script(
        VALUES
        + """
    import pytest
    from resil.checkpoint import CheckpointError, list_checkpoints
    with Checkpointer("ckpt", {"values": values}, overhead=1) as checkpoints:
        for values["step"] in (1, 2, 3):
            checkpoints.save(values["step"])
        with pytest.raises(CheckpointError, match="has no step 7; choose from 1, 2, 3"):
            checkpoints.restore(step=7)
        assert checkpoints.restore(step=1) == values["step"] == 1
        assert len(list_checkpoints("ckpt")) == 3
        checkpoints.save(2)
        assert (checkpoints.restore(), values["step"]) == (2, 1)
    """
    )
    assert "so step-000003 is now set-aside-step-000003" in work.python("train.py").expect(0)


def test_a_script_that_trains_on_after_a_notice_leaves_time_for_the_save(work):
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        signal.signal(signal.SIGTERM, lambda *_: None)
        optimizer = torch.optim.SGD([torch.zeros(1)])
        with Checkpointer("ckpt", {"optimizer": optimizer}) as checkpoints:
            for step in range(1, 10**9):
                optimizer.step()
                checkpoints.snapshot(step)
                ready()
                time.sleep(0.05)
    """)
    job = work.launch("--grace=9s", "train.py")
    job.await_ready(1)
    job.signal(signal.SIGTERM)
    assert "the rest of --grace is for saving a snapshot" in job.expect(75)
    assert saved_steps(work)[0] > 10


def test_ranks_must_give_a_snapshot_the_same_step(work):
    work.script(
        VALUES
        + """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    Checkpointer("ckpt", {"values": values}).snapshot(5 + rank())
    """
    )
    assert "rank 0 is at step 5 and rank 1 at step 6" in work.launch(TWO, "train.py").expect(1)


@pytest.mark.parametrize("closing", ["with checkpoints", "if True"])
def test_an_exception_with_no_launcher_does_not_wait_for_a_save_that_others_never_join(
    work, closing
):
    work.script(
        VALUES
        + f"""
    import torch.distributed as dist
    from resil.checkpoint._disk import saver
    saver.JOIN_WAIT_S = 0.1
    dist.init_process_group("gloo")
    checkpoints = Checkpointer("ckpt", dict(values=values), timeout="1h")
    {closing}:
        checkpoints.restore()
        if rank() == 1:
            idle()
        try:
            raise ValueError("a bug on one rank")
        finally:
            checkpoints.save(1)
    """
    )
    job = work.start(BIN / "torchrun", "--standalone", TWO, "train.py")
    output = job.expect(1)
    assert "a bug on one rank" in output
    assert output.count("have not joined the last save") == 1
