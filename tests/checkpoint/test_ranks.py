"""Checkpoints and snapshots on several ranks."""

import shutil
import signal
from pathlib import Path

import pytest

from harness import EXAMPLES

TWO = ("--nproc-per-node", "2")
IMPORTS = """
        import pytest, torch, torch.distributed as dist
        from ranks import PER_EPOCH, Run
        from resil.checkpoint import Checkpointer, CheckpointError
"""


@pytest.fixture(autouse=True)
def _ranks_module(work):
    shutil.copy(Path(__file__).with_name("ranks.py"), work.path)


def restores(work):
    return [(event["source"], event["step"]) for event in work.events("restore")]


@pytest.mark.thorough
def test_exact_resume_and_resharding(work):
    """Mid-epoch and at an epoch's end, with DDP and FSDP2; then on three ranks."""
    work.script(
        IMPORTS
        + """
        for sharded in (False, True):
            def train(folder, until):
                run = Run(sharded)
                with Checkpointer(f"{folder}-{sharded}", run.state, overhead=0) as checkpoints:
                    trace = [run.step() for _ in range(checkpoints.restore(), until)]
                    checkpoints.save(until)
                return trace, run

            if os.environ["WORLD_SIZE"] == "2":
                expected, unbroken = train("unbroken", 12)
                parts = [train("ckpt", until) for until in (0, 3, PER_EPOCH, 6, 12)]
                assert [each for trace, _ in parts for each in trace] == expected
                assert parts[-1][1].digest() == unbroken.digest()
                mark(f"digest-{sharded}", unbroken.digest(buffers=False))
            else:
                _, run = train("ckpt", 12)
                assert str(run.digest(buffers=False)) == Path(f"digest-{sharded}").read_text()
                run.step()
        dist.destroy_process_group()
    """
    )
    assert "the ranks differ" not in work.launch(*TWO, "train.py").expect(0)
    output = work.launch("--nproc-per-node", "3", "train.py").expect(0)
    assert output.count("saved by 2 ranks, and there are 3 now") == 2


def test_faults_on_one_rank_reach_all_ranks(work):
    work.script(
        IMPORTS
        + """
        import resource, shutil
        from resil.checkpoint._disk import saver
        saver.JOIN_WAIT_S = 0.1
        run = Run()
        with Checkpointer("ckpt", run.state) as checkpoints:
            checkpoints.restore()
            for step in (1, 2):
                run.step()
                checkpoints.save(step)
            checkpoints.wait()

            # Disk full, part-way through one rank's file.
            unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
            if rank() == 1:  # The limit holds for files in memory too, so the copy comes first.
                checkpoints.save(3)
                resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, unlimited[1]))
            dist.barrier()
            if rank() == 0:
                checkpoints.save(3)
            with pytest.raises(CheckpointError, match="step 3: rank 1: File too large"):
                checkpoints.wait()
            resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)

            checkpoints.save(3 + rank())
            with pytest.raises(CheckpointError, match="rank 1 is saving step 4"):
                checkpoints.wait()
        assert sorted(os.listdir("ckpt")) == [".lock", "step-000001", "step-000002"]

        # Rank 1's file has its generators.
        dist.barrier()
        if rank() == 0:
            os.remove("ckpt/step-000002/__1_0.distcp")
        with Checkpointer("ckpt", Run().state) as checkpoints:
            assert checkpoints.restore() == 1

        values = {"hook": print if rank() else None}
        with pytest.raises(CheckpointError, match="rank 1: cannot save values.hook"):
            with Checkpointer("bad", {"values": values}) as checkpoints:
                checkpoints.save(1)

        # As if each node had its own disk.
        with pytest.raises(CheckpointError, match="all nodes must share"):
            with Checkpointer(f"local-{rank()}", run.state) as checkpoints:
                checkpoints.save(1)

        for start in (rank(), 9):
            own = torch.full((1 + rank(),), start)
            with Checkpointer("own", {"own": own}, per_rank=["own"]) as checkpoints:
                checkpoints.restore()
                checkpoints.save(1)
            assert own.tolist() == [rank()] * (1 + rank())

        with Checkpointer("alone", run.state, timeout=2) as checkpoints:
            dist.barrier()
            dist.destroy_process_group()
            checkpoints.save(1)  # needs no group of the script's
            checkpoints.wait()
            if rank() == 0:
                checkpoints.save(2)
                with pytest.raises(CheckpointError, match=r"waited 2 s .* for rank 1"):
                    checkpoints.wait()
                mark("timed out")
            await_mark("timed out")
    """
    )
    output = work.launch(*TWO, "train.py").expect(0)
    assert "passing over step 2" in output
    assert "step-000002/__1_0.distcp" in output


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_with_a_snapshot_at_each_step_kills_redo_two_at_most_and_change_no_bit(work, sharded):
    """In a step, half-way through a snapshot, and half-way through a save."""
    work.script(
        IMPORTS
        + f"""
        from resil.checkpoint._disk import writing as _writing
        from resil.checkpoint._memory.buffer import SnapshotBuffer

        def die_in(owner, name):
            original = getattr(owner, name)
            setattr(owner, name, lambda *args: (original(*args), os.kill(os.getpid(), 9)))

        run = Run({sharded})
        with Checkpointer("ckpt", run.state, overhead=1) as checkpoints:
            for step in range(checkpoints.restore() + 1, 13):
                run.step()
                if (attempt(), rank(), step) == (0, 1, 4):
                    os.kill(os.getpid(), 9)
                if (attempt(), rank(), step) == (1, 0, 6):
                    die_in(SnapshotBuffer, "copies_for")
                if (attempt(), rank(), step) == (2, 1, 10):
                    die_in(_writing, "write_pieces")
                assert checkpoints.snapshot(step)
                if step == 2 or (step, attempt()) in ((10, 2), (11, 3)):
                    checkpoints.save(step)
                    checkpoints.wait()
        unbroken = Run({sharded})
        for _ in range(12):
            unbroken.step()
        assert run.digest() == unbroken.digest()
        dist.destroy_process_group()
    """
    )
    work.launch(*TWO, "--max-restarts", "3", "train.py").expect(0)
    assert restores(work) == [("nothing", 0), ("memory", 3), ("memory", 5), ("disk", 10)]
    left = sorted(path.name for path in (work / "ckpt").iterdir())
    assert left == [".lock", "step-000002", "step-000010", "step-000011"]


def test_a_snapshot_that_holds_the_cause_is_dropped(work):
    work.script(
        IMPORTS
        + """
        run, health = Run(), {"poisoned": False}
        with Checkpointer("ckpt", {**run.state, "health": health}, overhead=1) as checkpoints:
            for step in range(checkpoints.restore() + 1, 9):
                dist.barrier()
                if health["poisoned"] and rank() == 1:
                    raise FloatingPointError("the loss is nan")
                run.step()
                health["poisoned"] = (attempt(), step) == (0, 5)
                checkpoints.snapshot(step)
                if step == 2:
                    checkpoints.save(step)
                    checkpoints.wait()
        dist.destroy_process_group()
    """
    )
    output = work.launch(*TWO, "--max-restarts", "3", "train.py").expect(0)
    assert restores(work) == [("nothing", 0), ("memory", 5), ("disk", 2)]
    assert "the snapshot may hold its cause" in output


@pytest.mark.thorough
def test_snapshots_are_skipped_alike_and_held_twice_at_most(work):
    work.script(
        IMPORTS
        + """
        import psutil
        from resil.checkpoint._memory import snapshot_memory as _shelf
        from resil.core.system.memory import Memory

        def snapshot_size(fd):
            try:
                return fd.stat().st_size if "resil-snapshot" in os.readlink(fd) else 0
            except FileNotFoundError:  # The launcher opens and closes other files meanwhile.
                return 0

        def held():
            launcher = next(p for p in psutil.Process().parents() if "launch" in p.cmdline())
            return sum(map(snapshot_size, Path(f"/proc/{launcher.pid}/fd").iterdir()))

        dist.init_process_group("gloo")
        state = {"big": torch.zeros(5_000_000)}
        with Checkpointer("ckpt", state, overhead=0.01) as checkpoints:
            taken = []
            while sum(taken) < 4:
                torch.ones(10**5 * (1 + rank())).sum()
                taken.append(checkpoints.snapshot(len(taken)))
            mark(f"taken-{rank()}", taken)
            dist.barrier()
            assert 2 * 20e6 <= held() < 2.02 * 20e6
            dist.barrier()
            checkpoints.save(len(taken))
        dist.barrier()
        assert held() < 10_000

        if rank() == 0:
            _shelf.tightest_memory = lambda: Memory(10**9, 10**7)
        with Checkpointer("ckpt", state) as checkpoints:
            checkpoints.restore()
            assert not any(checkpoints.snapshot(step) for step in range(9))
        dist.destroy_process_group()
    """
    )
    output = work.launch(*TWO, "train.py").expect(0)
    assert (work / "taken-0").read_text() == (work / "taken-1").read_text()
    assert "False" in (work / "taken-0").read_text()
    assert output.count("carrying on with the checkpoints on disk alone") == 1


@pytest.mark.thorough
def test_snapshots_end_with_their_job_and_with_their_directory(work):
    work.script("""
        import shutil
        from resil.checkpoint import Checkpointer
        for delete in (False, True, False):
            with Checkpointer("ckpt", {"values": {}}) as checkpoints:
                print("restored", checkpoints.restore())
                checkpoints.snapshot(5)
            if delete:
                shutil.rmtree("ckpt")
    """)
    for _ in range(2):
        work.launch("train.py").expect(0)
    assert [step for _, step in restores(work)] == [0, 5, 0] * 2


@pytest.mark.thorough
def test_the_epochs_example_resumes_exactly_with_no_launcher(work):
    work.script(f"""
        import runpy, shutil
        from resil.signals import DistributedSignalHandler as Handler
        main = runpy.run_path({str(EXAMPLES / "epochs.py")!r})["main"]
        main()
        print("--")
        shutil.rmtree("ckpt")
        should_stop, calls = Handler.should_stop, iter(range(1, 999))

        def stop_now_and_then(handler):
            if next(calls) in (5, 13, 14, 40):
                signal.raise_signal({signal.SIGTERM})
            return should_stop(handler)

        Handler.should_stop = stop_now_and_then
        for _ in range(5):
            main()
    """)
    output = work.python("-u", "train.py").expect(0)
    assert output.count("resuming after step") == 4
    unbroken, resumed = (
        [x for x in part.splitlines() if "accuracy" in x] for part in output.split("--\n")
    )
    assert resumed == unbroken
    assert len(unbroken) == 9


@pytest.mark.thorough
def test_a_save_outdoes_an_earlier_snapshot_of_its_step_and_dicts_are_per_rank(work):
    work.script(
        IMPORTS
        + """
        dist.init_process_group("gloo")
        values = {"evaluations": 0, "seen": torch.zeros(20)}
        with Checkpointer("ckpt", {"values": values}) as checkpoints:
            if checkpoints.restore() == 0:
                checkpoints.snapshot(5)
                values["evaluations"], values["seen"][-1] = 1, rank()
                checkpoints.save(5)
                checkpoints.wait()
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            assert (values["evaluations"], values["seen"][-1]) == (1, rank())
    """
    )
    work.launch(*TWO, "--max-restarts=1", "train.py").expect(0)


@pytest.mark.thorough
def test_an_exception_is_not_held_up_by_a_save_that_the_others_never_join(work):
    work.script(
        IMPORTS
        + """
        dist.init_process_group("gloo")
        with Checkpointer("ckpt", {"x": torch.ones(1)}) as checkpoints:
            if rank() == 0:
                checkpoints.save(1)
                raise ValueError("the true cause")
            idle()
    """
    )
    assert "Root cause: rank 0 raised ValueError" in work.launch(*TWO, "train.py").expect(1)
