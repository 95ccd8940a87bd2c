"""The root cause, and when a job is not restarted."""

import json
import os
import signal
import sys

import pytest

from harness import is_alive

TWO = "--nproc-per-node=2"
DDP = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    def step():
        model(torch.ones(1, 2)).sum().backward()
        optimizer.step()
"""


def test_an_exception_is_explained_with_no_decorator(work):
    work.script(
        """
        import json
        def load():
            print("about to fail")
            json.loads("{")
        load() if rank() == 1 else idle()
        """
    )
    summary = work.launch(TWO, "train.py").expect(1).partition("Root cause: ")[2]
    assert summary.startswith("rank 1 raised JSONDecodeError at train.py:5 in load: Expecting")
    assert "| json.decoder.JSONDecodeError" in summary
    assert "Followed: rank 0 (stopped by resil)" in summary
    assert "Root cause: rank 1" in (work / "run/pod.log").read_text()


def test_exit_minus_9(work):
    work.script("os.kill(os.getpid(), signal.SIGKILL) if rank() == 1 else idle()")
    output = work.launch(TWO, "train.py").expect(137)
    assert "Root cause: rank 1 was killed by SIGKILL" in output
    assert "resil did not send it" in output
    assert "host memory" in output


def test_the_culprit_is_named_when_its_victim_exits_first(work):
    work.script(
        DDP
        + """
    try:
        step()
        if rank() == 1:
            raise ValueError("the real cause")
        step()
    finally:
        if rank() == 1:
            import psutil, socket
            for connection in psutil.Process().net_connections():  # as the group's teardown does
                if connection.raddr:
                    socket.socket(fileno=os.dup(connection.fd)).shutdown(socket.SHUT_RDWR)
            await_mark("victim-failed")
        else:
            import atexit
            atexit.register(lambda: (mark("victim-failed"), os._exit(1)))
    """
    )
    output = work.launch(TWO, "train.py").expect(1)
    assert "Root cause: rank 1 raised ValueError" in output
    assert "Followed: rank 0 (lost the connection to a peer)" in output


@pytest.mark.thorough
def test_a_rank_that_leaves_early_is_the_cause(work):
    work.script(DDP + "\n    step()\n    os._exit(0) if rank() == 1 else step()")
    assert "Root cause: rank 1 exited with status 0" in work.launch(TWO, "train.py").expect(1)


def test_an_exception_that_the_script_turns_into_an_exit_is_still_shown(work):
    work.script("try:\n    {}['lr']\nexcept KeyError:\n    sys.exit(3)")
    assert "raised KeyError at train.py:3" in work.launch("train.py").expect(3)


def test_kills_of_either_rank_recover_and_nothing_grows(work):
    work.script(DDP + "\n    step()\n    ready()\n    while True: step()")
    job = work.launch(TWO, "--max-restarts=99", "train.py")
    footprints = []
    for attempt in range(12):
        pids = job.await_ready(attempt=attempt)
        processes = work.processes()
        launcher = next(process for process in processes if process.pid == job.pid)
        job.until(lambda n=attempt: len(work.events("first_step")) > n, "the first step's event")
        footprints.append((len(processes), launcher.num_fds()))
        os.kill(pids[attempt % 2], signal.SIGKILL)
    job.await_ready(attempt=12)
    job.signal(signal.SIGTERM)
    output = job.expect(75)
    assert len(set(footprints[2:])) == 1
    assert [e["container"] for e in work.events("failure")] == ["rank-0", "rank-1"] * 6
    assert output.count("(warm start)") == 12
    assert "restart 12 of 99\n" in output  # progress, so no pause


def test_the_failed_ranks_exit_handlers_run_and_the_others_handler_gets_the_grace(work):
    work.script(
        """
        import atexit
        def save(*_):
            mark("asked"), await_mark("go"), mark("saved"), sys.exit(75)
        if attempt():
            sys.exit()
        if rank() == 0:
            signal.signal(signal.SIGTERM, save)
            ready()
            idle()
        await_mark("ready-0-0")
        atexit.register(lambda: (await_mark("asked"), mark("flushed")))
        raise RuntimeError
        """
    )
    job = work.launch(TWO, "--max-restarts=1", "train.py")
    job.await_mark("flushed")
    work.write("go", "")
    job.expect(0)  # the handler's 75 answers our SIGTERM, and does not stop the job
    assert (work / "saved").exists()


def test_a_failed_rank_that_hangs_on_its_way_out_is_killed(work):
    work.script("import threading\nthreading.Thread(target=idle).start()\nraise RuntimeError('x')")
    output = work.launch("--grace=0.3", "train.py").expect(1)
    assert "resil sent it SIGKILL" in output
    assert "raised RuntimeError" in output


@pytest.mark.thorough
def test_lightnings_own_handler_is_not_given_the_grace(work):
    work.script(
        """
        if rank() == 1:
            await_mark("ready-0-0")
            os._exit(4)
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
            del os.environ[name]
        from lightning import Trainer
        from lightning.pytorch.demos.boring_classes import BoringModel
        class Stuck(BoringModel):
            def on_train_start(self):
                ready()
                idle()
        Trainer(accelerator="cpu", logger=False).fit(Stuck())
        """
    )
    assert "--grace" not in work.launch(TWO, "--grace=100", "train.py").expect(4)
    assert work.events("exit")[0]["returncode"] == -signal.SIGKILL


@pytest.mark.parametrize(
    ("text", "options", "status", "reason"),
    [
        ("sys.exit(42)", ["--fatal-exit-codes=3,42"], 42, "42 is one of --fatal-exit-codes"),
        ("def broken(:", [], 1, "SyntaxError at train.py:2"),
        ("import not_installed", [], 1, "could not even start"),
        ("pass", ["--preload=no_such_module"], 1, "could not even start"),
        ("pass", ["--init=rm train.py"], 2, "can't open file"),
    ],
)
def test_what_cannot_work_is_not_restarted(work, text, options, status, reason):
    work.script(text)
    assert reason in work.launch("--max-restarts=5", *options, "train.py").expect(status)
    assert len(work.events("attempt")) == 1


def test_a_missing_module_is_not_restarted(work):
    output = work.launch("--max-restarts=5", "-m", "json.nowhere").expect(1)
    assert "could not start: No module named json.nowhere" in output
    assert "Traceback" not in output
    assert len(work.events("attempt")) == 1


@pytest.mark.parametrize(("flags", "attempts"), [([], 3), (["--restart-repeated-errors"], 4)])
def test_the_same_exception_three_times(work, flags, attempts):
    work.script("raise RuntimeError(f'no data at {object()}')")
    output = work.launch("--max-restarts=3", *flags, "train.py").expect(1)
    assert len(work.events("attempt")) == attempts
    assert ("the same exception ended 3 attempts" in output) == (not flags)
    assert "restart 1 of 3\n" in output
    assert "restart 2 of 3 in 1 s" in output


def test_one_step_is_counted_for_each_iteration_and_none_for_loading_state(work):
    work.script(
        """
        import torch
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
        class Wrapper(torch.optim.Optimizer):
            def __init__(self, inner):
                super().__init__(inner.param_groups, {})
                self.inner = inner
            def step(self):
                self.inner.step()
        model = torch.nn.Linear(2, 2)
        def adam():
            return torch.optim.Adam(model.parameters())
        get_optimizer_state_dict(model, adam())
        optimizers = [[], [adam()], [Wrapper(adam())], [adam(), adam()]][attempt()]
        for _ in range(5):
            for optimizer in optimizers:
                optimizer.step()
        raise RuntimeError("the same each time, but with progress between")
        """
    )
    work.launch("--max-restarts=3", "train.py").expect(1)
    assert [event["steps"] for event in work.events("exit")] == [0, 5, 5, 5]


@pytest.mark.thorough
def test_a_compiled_optimizer_step_is_not_taken_for_a_lack_of_progress(work):
    work.write("out/1.pt", ""), work.write("out/2.pt", "")
    work.script(
        """
        import torch
        weight = torch.zeros(1, requires_grad=True)
        weight.grad = torch.ones(1)
        optimizer = torch.optim.SGD([weight], lr=1.0)
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        step(), step()
        assert weight.item() == -2
        os._exit(attempt() == 0)
        """
    )
    resume = ["--resume-args={checkpoint}", "--resume-if=out/*.pt"]
    assert "going back" not in work.launch("--max-restarts=1", *resume, "train.py").expect(0)


def test_record_error_files(work):
    work.script(
        """
        from torch.distributed.elastic.multiprocessing.errors import record
        @record
        def main():
            raise ValueError("recorded")
        main()
        """
    )
    work.write("run.sh", '"$1" train.py')
    env = {"TORCHELASTIC_ERROR_FILE": str(work / "outer.json")}
    output = work.launch("--log-dir=logs", "run.sh", sys.executable, env=env).expect(1)
    (error_file,) = (work / "logs").glob("*/attempt_0/0/error.json")
    assert json.loads(error_file.read_text())["message"]["message"] == "ValueError: recorded"
    assert (work / "outer.json").read_text() == error_file.read_text()
    assert "Root cause: rank 0 raised ValueError: recorded" in output


ESCAPEE = """
    def escape():
        if os.fork() == 0:
            os.setsid()
            if os.fork() == 0:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                mark(f"escapee-{rank()}", os.getpid())
                idle()
            os._exit(0)
        await_mark(f"escapee-{rank()}")
"""


@pytest.mark.thorough
def test_orphans_are_gone_before_the_restart(work):
    work.script(
        "    import subprocess, psutil, torch\n"
        + ESCAPEE
        + """
    if attempt() == 1:
        sys.exit(any(psutil.pid_exists(int(pid)) for pid in Path("old").read_text().split()))
    if rank() == 1:
        escape()
        child = subprocess.Popen(["sleep", "999"])
        data = [b"x" * 10**6] * 99
        batches = iter(torch.utils.data.DataLoader(data, num_workers=2, batch_size=None))
        next(batches)
    ready()
    idle()
    """
    )
    job = work.launch(TWO, "--max-restarts=1", "train.py")
    pids = job.await_ready()
    ours = [p.pid for p in work.processes() if not p.name().startswith("resil")]
    assert len(ours) >= 6  # two ranks, two loader workers, the child and the escapee
    work.write("old", " ".join(map(str, ours)))
    os.kill(pids[1], signal.SIGKILL)
    job.expect(0)


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_a_killed_launcher(work, kill, signum):
    work.script(ESCAPEE + "\n    escape()\n    ready()\n    idle()")
    job = work.launch(TWO, "--max-restarts=1", "train.py")
    job.await_ready()
    kill(job.pid, signum)
    job.expect(75 if signum == signal.SIGTERM else -signal.SIGKILL)
    work.await_no_process()


def test_nothing_outlives_a_finished_job(work):
    work.script(ESCAPEE + "\n    escape()")
    work.launch("train.py").expect(0)
    assert not is_alive(int((work / "escapee-0").read_text()))
