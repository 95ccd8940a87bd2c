"""Whole jobs that get a notice, with our launcher and without."""

import os
import re
import signal
import socket

import psutil
import pytest
import torch

from harness import BIN, EXAMPLES, is_alive

TWO = "--nproc-per-node=2"
LOOP = """
    import torch, torch.distributed as dist
    from resil.signals import DistributedSignalHandler
    def train(sig="TERM", steps=10**9, each=lambda step: None, save=lambda: None, **options):
        with DistributedSignalHandler(sig, **options) as signals:
            dist.init_process_group("gloo")  # after the handler was entered
            for step in range(1, steps + 1):
                dist.barrier()
                each(step)
                if step == 2:
                    ready()
                if signals.should_stop():
                    save()
                    mark(f"saved-{rank()}", step)
                    break
            dist.destroy_process_group()
"""


def saved(work, ranks=2):
    (step,) = {int((work / f"saved-{rank}").read_text()) for rank in range(ranks)}
    return step


def bare_ranks(work, count):
    """As srun would start them: no launcher, and the store inside rank 0."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": str(count)}
    return [work.python("train.py", env={**env, "RANK": str(rank)}) for rank in range(count)]


@pytest.mark.parametrize(
    ("sent", "handled"),
    [
        pytest.param("USR1", "USR1", marks=pytest.mark.thorough),
        ("USR2", "TERM"),
        pytest.param("TERM", "USR1", marks=pytest.mark.thorough),
    ],
)
def test_warning_passed_on(work, sent, handled):
    work.script(LOOP + f"    train({handled!r})")
    job = work.launch(TWO, "--max-restarts=3", "train.py")
    job.await_ready()
    job.signal(signal.Signals[f"SIG{sent}"])
    job.expect(75)
    assert saved(work) >= 2
    assert len(work.events("worker_agreed_stop")) == 2


@pytest.mark.slow
@pytest.mark.thorough
def test_slow_save(work):
    work.script(
        """
        from resil.signals import DistributedSignalHandler
        with DistributedSignalHandler() as signals:
            ready()
            while not signals.should_stop():
                time.sleep(0.05)
            time.sleep(35)  # longer than the default grace
            mark(f"saved-{rank()}", 1)
        """
    )
    job = work.launch(TWO, "--grace=60", "train.py")
    job.await_ready()
    job.signal(signal.SIGTERM)
    assert "SIGKILL" not in job.expect(75)
    assert saved(work)


@pytest.mark.parametrize(
    "method", ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.thorough)]
)
def test_loader_workers(work, method):
    work.script(
        """
        import psutil, torch
        from resil.signals import DistributedSignalHandler
        if __name__ == "__main__":
            with DistributedSignalHandler() as signals:
                loader = torch.utils.data.DataLoader(
                    range(10**6), num_workers=2, multiprocessing_context=sys.argv[1]
                )
                batches = iter(loader)
                next(batches), next(batches)
                helpers = psutil.Process().children(recursive=True)
                ready()
                await_mark("signalled")
                for _ in range(50):  # far more than was fetched ahead
                    next(batches)
                assert signals.should_stop()
                other = torch.multiprocessing.get_context(sys.argv[1]).Process(target=idle)
                other.start(), other.terminate(), other.join()
                assert all(each.status() != "zombie" for each in helpers)
                mark(f"saved-{rank()}", 1)
        """
    )
    ranks = 2 if method == "fork" else 1
    job = work.launch(f"--nproc-per-node={ranks}", "train.py", method)
    workers = [c for pid in job.await_ready(ranks) for c in psutil.Process(pid).children()]
    assert len(workers) >= 2 * ranks
    for process in work.processes():
        process.terminate()
    work.write("signalled", "")
    assert "SIGKILL" not in job.expect(75)
    assert saved(work, ranks)
    assert not any(is_alive(worker.pid) for worker in workers)


def test_a_loader_worker_still_obeys_its_parent_and_can_end_its_own_children(work):
    work.script(
        """
        import multiprocessing, subprocess, torch
        from resil.signals import DistributedSignalHandler
        def decode(batch):
            child = subprocess.Popen(["sleep", "5"])
            child.terminate()
            return child.wait()
        multiprocessing.set_start_method("fork")
        with DistributedSignalHandler():
            batches = iter(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=decode))
            assert next(batches) == -signal.SIGTERM
            (worker,) = multiprocessing.active_children()
            worker.terminate()
            worker.join()
        """
    )
    work.python("train.py").expect(0)


@pytest.mark.parametrize(
    "signalled", [{1: 5}, pytest.param({0: 5, 1: 6}, marks=pytest.mark.thorough)]
)
def test_uneven_arrival(work, signalled):
    work.script(
        LOOP
        + f"""
    def each(step):
        if {signalled}.get(rank()) == step:
            signal.raise_signal(signal.SIGTERM)
    train(each=each)
    """
    )
    work.launch(TWO, "train.py").expect(75)  # though the script exits 0, and we had no signal
    assert saved(work) in (5, 6)


@pytest.mark.thorough
def test_bad_moment(work):
    work.script(
        """
        import torch
        from resil.signals import DistributedSignalHandler
        class Interrupting:
            def __reduce__(self):
                signal.raise_signal(signal.SIGTERM)
                return int, ()
        for moment in ("backward", "save"):
            weight = torch.zeros(1, requires_grad=True)
            optimizer = torch.optim.SGD([weight], lr=1)
            with DistributedSignalHandler() as signals:
                for step in range(1, 99):
                    if (moment, step) == ("backward", 3):
                        weight.register_hook(lambda _: signal.raise_signal(signal.SIGTERM))
                    optimizer.zero_grad(), weight.sum().backward(), optimizer.step()
                    if (moment, step) == ("save", 3):
                        torch.save([Interrupting(), weight], "periodic.pt")
                    if signals.should_stop():
                        torch.save((step, weight), f"{moment}.pt")
                        break
        """
    )
    work.launch("train.py").expect(75)
    assert torch.load(work / "backward.pt") == torch.load(work / "save.pt") == (3, -3)
    assert torch.load(work / "periodic.pt", weights_only=False) == [0, -3]


def test_a_notice_during_warm_up_when_one_rank_has_no_handler_yet(work):
    work.script(
        """
        from resil.signals import DistributedSignalHandler
        if rank() == 0:
            DistributedSignalHandler().__enter__()
        ready()
        idle()  # as if waiting for the other rank
        """
    )
    job = work.launch(TWO, "--grace=1h", "train.py")
    job.await_ready()
    job.signal(signal.SIGTERM)
    job.expect(75)


def test_a_loop_that_reaches_its_end_first_exits_0(work):
    work.script(
        """
        from resil.signals import DistributedSignalHandler
        with DistributedSignalHandler() as signals:
            assert not signals.should_stop()
            ready()
            while not signals._noticed:
                time.sleep(0.01)
        """
    )
    job = work.launch(TWO, "train.py")
    job.await_ready()
    job.signal(signal.SIGTERM)
    job.expect(0)


@pytest.mark.thorough
def test_after_a_crash_the_others_are_killed_and_the_job_restarts(work):
    work.script(LOOP + "    train(steps=5 if attempt() else 10**9)")
    job = work.launch(TWO, "--max-restarts=1", "--grace=1h", "train.py")
    os.kill(job.await_ready()[1], signal.SIGKILL)
    job.expect(0)
    assert not (work / "saved-0").exists()


@pytest.mark.thorough
def test_while_nothing_happens_the_store_is_left_alone(work):
    work.script(
        """
        import socket, struct, psutil, torch.distributed as dist
        from resil.signals import DistributedSignalHandler
        def bytes_acknowledged():
            ends = [socket.socket(fileno=os.dup(c.fd)) for c in psutil.Process().net_connections()]
            infos = [end.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 232) for end in ends]
            return sum(struct.unpack_from("Q", info, 120)[0] for info in infos)
        dist.init_process_group("gloo")
        with DistributedSignalHandler() as signals:
            quiet = False
            while not quiet:  # until the handler's own connections have been made
                before = bytes_acknowledged()
                for _ in range(300):
                    assert not signals.should_stop()
                    time.sleep(0.001)
                quiet = 0 < before == bytes_acknowledged()
            ready()
            if rank() == 1:
                await_mark("ready-0-0")  # or rank 0 would be counting the notice's traffic
                signal.raise_signal(signal.SIGTERM)
            assert signals.signals_received() == [False, True]
        """
    )
    work.launch(TWO, "train.py").expect(75)


@pytest.mark.thorough
def test_under_torchrun(work):
    work.script(LOOP + "    train()")
    job = work.start(BIN / "torchrun", TWO, "train.py")
    os.kill(job.await_ready()[1], signal.SIGTERM)
    job.expect(0)
    assert saved(work) >= 2


@pytest.mark.thorough
def test_with_no_launcher_rank_0_keeps_the_store_for_a_slower_rank(work):
    work.script(
        """
        import torch.distributed as dist
        from resil.signals import DistributedSignalHandler
        dist.init_process_group("gloo")
        with DistributedSignalHandler() as signals:
            dist.barrier()
            dist.destroy_process_group()
            for step in range(1, 4 if rank() == 0 else 99):
                if rank() == 1 and step == 2:
                    await_mark("left")
                    signal.raise_signal(signal.SIGTERM)
                if signals.should_stop():
                    print("stopped at", step)
                    break
        mark("left")
        """
    )
    first, second = (rank.expect(0) for rank in bare_ranks(work, 2))
    assert "stopped" not in first
    assert second.endswith("stopped at 4\n")


@pytest.mark.parametrize(
    ("dying", "error"),
    [
        pytest.param(2, "rank 2 did not answer", marks=pytest.mark.thorough),
        (0, "the store is gone"),
    ],
)
def test_a_rank_that_dies_meanwhile_is_an_error_on_the_others(work, dying, error):
    work.script(
        """
        import torch.distributed as dist
        from resil.signals import DistributedSignalHandler, _negotiator
        # As on a busy machine, the handler's thread is slow to connect to the store.
        run = _negotiator.Negotiator._run
        _negotiator.Negotiator._run = lambda *args: (time.sleep(1), run(*args))
        dist.init_process_group("gloo")
        with DistributedSignalHandler(timeout=2) as signals:
            ready()
            await_mark("dead")
            signals.request_stop()
            signals.should_stop()
        """
    )
    ranks = bare_ranks(work, 3)
    ranks[0].await_ready(3)
    victim = ranks.pop(dying)
    victim.signal(signal.SIGKILL)
    victim.wait()
    work.write("dead", "")
    outputs = [rank.expect(1) for rank in ranks]
    assert all("AgreementError" in output for output in outputs)
    assert error in outputs[0]


@pytest.mark.parametrize(
    "example",
    [
        pytest.param("gpt.py", marks=pytest.mark.thorough),
        pytest.param("gpt_lightning.py", marks=pytest.mark.thorough),
    ],
)
def test_the_examples_stop_and_continue(work, example):
    command = [TWO, EXAMPLES / example, "--steps", 100]
    env = {"CUDA_VISIBLE_DEVICES": ""}
    job = work.launch(*command, env=env)
    job.await_output("step   25")
    job.signal(signal.SIGTERM)
    step = int(re.search(r"stopped .*step (\d+)", job.expect(75))[1])
    output = work.launch(*command, env=env).expect(0)
    assert re.search(rf"resum.*step {step}\b", output)
    assert [event["steps"] for event in work.events("exit")] == [step] * 2 + [100 - step] * 2
