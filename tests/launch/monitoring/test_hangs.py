"""Hangs under `resil launch`: finding them, naming the rank, and leaving healthy jobs alone."""

import os
import signal
import time

import psutil
import pytest

from harness import BIN, OnTerminal, is_alive

TWO = "--nproc-per-node=2"
DDP = """
    import datetime, torch, torch.distributed as dist
    def train(steps, each=lambda step: None, timeout_s=600):
        dist.init_process_group("gloo")
        group = dist.new_group(timeout=datetime.timedelta(seconds=timeout_s))
        weight = torch.zeros(1)
        optimizer = torch.optim.SGD([weight])
        dist.barrier()
        for step in range(steps):
            each(step)
            dist.all_reduce(weight, group=group)
            optimizer.step()
"""
BEATS = """
    from resil.timers import expires, heartbeat, section
    def beat_for(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            heartbeat()
            time.sleep(0.01)
"""


def line_of(work, text):
    lines = (work / "train.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def test_each_kind_of_hang_is_named_and_recovered_from(work):
    work.script(
        DDP
        + """
    import ctypes
    def asleep():
        time.sleep(999)
    def holding_the_gil():
        ctypes.PyDLL(None).sem_wait(ctypes.create_string_buffer(64)); holding_the_gil()
    def stopped():
        os.kill(os.getpid(), signal.SIGSTOP); stopped()
    def spinning():
        while True: pass
    faults = [asleep, holding_the_gil, stopped, spinning]
    def each(step):
        if (step, rank()) == (3, 1) and attempt() < len(faults):
            faults[attempt()]()
    train(5, each)
    """
    )
    options = ["--nproc-per-node=3", "--max-restarts=4", "--hang-timeout=2s"]
    output = work.launch(*options, "train.py").expect(0)
    for fault in ("asleep", "holding_the_gil", "stopped", "spinning"):
        line = line_of(work, f"def {fault}") + 1
        assert f"Root cause: rank 1 hung at train.py:{line} in {fault}\n" in output
    assert output.count("ranks 0, 2, waiting for rank 1:") == 4
    assert "rank 1, stopped by a signal:" in output
    assert "the limit is 2 s" in output


@pytest.mark.parametrize("limit", ["1", "auto:1"])
def test_a_stopped_rank_is_killed_though_taking_its_stack_lets_it_run(work, limit):
    work.script(BEATS + "    beat_for(0.3)\n    ready()\n    while True: heartbeat()")
    job = work.launch(f"--hang-timeout={limit}", "train.py")
    os.kill(job.await_ready(1)[0], signal.SIGSTOP)
    assert "stopped by a signal" in job.expect(137)


@pytest.mark.thorough
def test_a_rank_that_waits_on_a_work_handle_is_not_blamed(work):
    work.script(
        DDP
        + """
    train(1)
    rank() and time.sleep(999)
    dist.all_reduce(torch.zeros(1), async_op=True).wait()
    """
    )
    assert "Root cause: rank 1 hung" in work.launch(TWO, "--hang-timeout=2", "train.py").expect(137)


@pytest.mark.thorough
def test_batches_and_every_optimizers_steps_are_progress(work):
    """This is also the test of our wrapper around the loader's private iterator class."""
    work.script(
        """
        import torch
        optimizers = [torch.optim.SGD([torch.zeros(1)]) for _ in range(15)]
        for optimizer in optimizers:
            optimizer.step()
            time.sleep(0.2)
        for batch in torch.utils.data.DataLoader(range(15)):
            time.sleep(0.2)  # as a GPU's validation waits, always at one line
        """
    )
    work.launch("--hang-timeout=2", "train.py").expect(0)


@pytest.mark.thorough
def test_who_hung(work):
    work.script(DDP + "    train(5, lambda step: (step, rank()) == (3, 1) and idle(), timeout_s=3)")
    output = work.launch(TWO, "train.py").expect(137)
    assert "Root cause: rank 1 hung at kit.py:" in output
    assert f"train.py:{line_of(work, 'each(step)')} in train" in output.partition("Root cause")[2]
    assert "Followed: rank 0 (timed out waiting for a peer)" in output


@pytest.mark.thorough
def test_uneven_data(work):
    work.script(DDP + "    train(3 + rank())\n    dist.barrier(dist.new_group([0, 1]))")
    output = work.launch(TWO, "--hang-timeout=2", "train.py").expect(137)
    assert "Every rank was waiting for another" in output
    assert f"train.py:{line_of(work, 'new_group([0, 1])')} in <module>" in output
    assert f"train.py:{line_of(work, 'all_reduce')} in train" in output


@pytest.mark.parametrize(
    ("ending", "limits"),
    [
        ("atexit.register(idle)", ["--hang-timeout=1", "--grace=2"]),
        ("idle()", ["--teardown-timeout=1"]),
    ],
)
def test_hang_at_exit(work, ending, limits):
    work.script(BEATS + f"    import atexit\n    beat_for(0.3)\n    rank() and {ending}")
    output = work.launch(TWO, "--max-restarts=3", *limits, "train.py").expect(137)
    assert "Root cause: rank 1 hung in teardown at kit.py:" in output
    assert len(work.events("attempt")) == 1


def test_slow_but_healthy(work):
    work.script(
        BEATS
        + """
    beat_for(0.3)
    if rank() == 0:
        with section("save", timeout="20s"):
            time.sleep(6)
        beat_for(0.3)
        mark("saved")
        with section("second save", timeout=1):
            idle()
    idle()  # as at a barrier
    """
    )
    output = work.launch(TWO, "--hang-timeout=2s", "train.py").expect(137)
    assert (work / "saved").exists()
    assert "Root cause: rank 0 hung" in output
    assert "the section 'second save' has not ended" in output


def test_start_up_has_a_limit_only_if_one_is_set(work):
    work.script(BEATS + "    with section('load', 9): pass\n    time.sleep(2)\n    heartbeat()")
    work.launch("--hang-timeout=0.5", "train.py").expect(0)
    assert "no first heartbeat" in work.launch("--startup-timeout=0.5", "train.py").expect(137)


@pytest.mark.thorough
def test_auto_looks_before_it_kills(work):
    work.script(
        BEATS
        + """
    def validate():
        for depth in range(60):
            exec("\\n" * depth + "time.sleep(0.1)")  # a new line each time
    def save():
        with open(os.devnull, "wb") as file:
            file.writelines(time.sleep(0.1) or bytes(1 << 20) for _ in range(60))
    beat_for(0.5)
    [validate, save, lambda: None][attempt()]()
    mark(f"survived-{attempt()}")
    os._exit(1) if attempt() < 2 else idle()
    """
    )
    output = work.launch("--hang-timeout=auto:2s", "--max-restarts=2", "train.py").expect(137)
    assert len(list(work.path.glob("survived-*"))) == 3
    assert output.count(" hung at ") == 1


def test_two_kills_at_one_place_double_the_limit(work):
    work.script(BEATS + "    beat_for(0.3)\n    time.sleep(2.2)")
    output = work.launch("--hang-timeout=1.5", "--max-restarts=9", "train.py").expect(0)
    assert "the limit is doubled, to 3 s" in output
    assert len(work.events("hang")) == 2


def test_without_the_flag_a_stall_gets_one_warning_and_no_kill(work):
    work.script(BEATS + "    with section('save', 0.5):\n        await_mark('go')")
    job = work.launch("train.py")
    job.await_output("the job may be hung")
    job.until(lambda: time.time() > work.events("stall")[0]["time"] + 2.5, "two more looks")
    work.write("go", "")
    output = job.expect(0)
    assert output.count("the job may be hung") == 1
    assert " in await_mark" in output


def test_a_rank_in_the_debugger_is_not_hung(work):
    work.script(
        BEATS
        + """
    beat_for(0.3)
    with expires(2):
        breakpoint() if rank() == 0 else await_mark("continued")
    mark("continued")
    """
    )
    job = work.launch(TWO, "--hang-timeout=1", "train.py", kind=OnTerminal)
    job.await_output("expired, but a rank has been in the debugger")
    job.type("continue\n")
    job.expect(0)


def test_a_rank_under_a_tracer_is_left_alone(work):
    work.script(
        BEATS
        + """
    import ctypes, subprocess
    ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)  # PR_SET_PTRACER: any
    beat_for(0.3)
    attach = f"assert __import__('ctypes').CDLL(None).ptrace(16, {os.getpid()}, 0, 0) == 0"
    detach = attach.replace("16", "17", 1)
    subprocess.run([sys.executable, "-c", f"{attach}; import time; time.sleep(3); {detach}"])
    """
    )
    work.launch("--hang-timeout=1.5", "train.py").expect(0)


def test_a_suspended_job_is_not_hung(work):
    work.script(
        BEATS
        + "    with expires(3):\n        beat_for(0.3)\n        ready()\n        await_mark('go')"
    )
    job = work.launch("--hang-timeout=3", "train.py")
    job.await_ready(1)
    processes = work.processes()
    for process in processes:
        process.suspend()
    time.sleep(4)  # the fault itself
    for process in processes:
        process.resume()
    work.start(BIN / "resil", "stacks", "run").expect(0)
    work.write("go", "")
    job.expect(0)


@pytest.mark.thorough
def test_a_step_that_the_scaler_skips_counts_and_compiling_still_works(work):
    work.script(
        """
        import torch
        model = torch.nn.Linear(1, 1)
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
        for value in (float("inf"), 1.0, float("inf"), float("inf"), 1.0):
            optimizer.zero_grad()
            scaler.scale(compiled(torch.tensor([value])).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        """
    )
    work.launch("--hang-timeout=1m", "train.py").expect(0)
    assert work.events("exit")[0]["steps"] == 5


def test_timers_need_no_set_up_and_blame_the_rank_that_the_others_wait_for(work):
    work.script(
        DDP
        + """
    from resil.timers import expires
    train(1)
    with expires(1 + 50 * rank(), "step"):  # rank 0's expires, while it waits
        idle() if rank() == 1 else dist.barrier()
    """
    )
    output = work.launch(TWO, "train.py").expect(137)
    assert "Root cause: rank 1 hung at kit.py:" in output
    assert "the timer 'step' expired" in output


def test_a_timer_counts_that_expires_while_another_rank_is_still_starting(work):
    work.script("""
        from resil.timers import expires
        ready()
        if rank() == 0:
            await_mark("frozen")
            with expires(0.01):
                time.sleep(0.5)
                mark(f"overdue-{attempt()}")
                idle()
        idle()
    """)
    job = work.launch(TWO, "--max-restarts=1", "train.py")
    job.await_ready()
    templates = [each for each in work.processes() if each.name() == "resil-template"]
    slow = next(each for each in templates if each.environ()["RANK"] == "1")
    slow.suspend()
    work.write("frozen", "")
    restarted = int(job.await_mark("ready-0-1"))
    job.until(lambda: (work / "overdue-1").exists() or not is_alive(restarted), "the timer")
    slow.resume()
    assert job.expect(137).count("Root cause: rank 0 hung") == 2


def test_the_timer_file_variable_is_honoured(work):
    work.script(
        "from resil.timers import expires\nassert Path('pipe').is_fifo()\nwith expires(0.1): idle()"
    )
    env = {"TORCHELASTIC_TIMER_FILE": "pipe"}
    assert "train.py#4' expired" in work.launch("train.py", env=env).expect(137)
    assert not (work / "pipe").exists()


def test_resil_stacks_leaves_the_job_running(work):
    work.script(
        """
        import threading
        def común():
            ready(); threading.Event().wait()
        def odd():
            ready(); await_mark("go"); mark("went")
        odd() if rank() == 2 else común()
        """
    )
    job = work.start(BIN / "resil", "launch", "--nproc-per-node=4", "train.py")
    stopped = psutil.Process(job.await_ready(4)[3])
    os.kill(stopped.pid, signal.SIGSTOP)
    job.until(lambda: stopped.status() == psutil.STATUS_STOPPED, "the stop")
    output = work.start(BIN / "resil", "stacks").expect(0)
    heads = [line for line in output.splitlines() if line.startswith("rank")]
    assert heads == ["rank 3, stopped by a signal:", "rank 2:", "ranks 0, 1:"]
    assert output.count("train.py:4 in común") == 2
    assert stopped.status() == psutil.STATUS_STOPPED
    work.write("go", "")
    job.await_mark("went")
    job.signal(signal.SIGTERM)
    job.expect(75)
    assert "is not running" in work.start(BIN / "resil", "stacks").expect(1)
    assert "not a run folder" in work.start(BIN / "resil", "stacks", "nowhere").expect(2)


@pytest.mark.thorough
def test_stacks_still_work_after_lightning_has_reset_every_signal(work):
    work.script(
        """
        import ctypes
        from lightning import Trainer
        from lightning.pytorch.demos.boring_classes import BoringModel
        Trainer(accelerator="cpu", max_steps=2, limit_val_batches=0).fit(BoringModel())
        while True: ctypes.PyDLL(None).sem_wait(ctypes.create_string_buffer(64))
        """
    )
    assert "hung at train.py:6" in work.launch("--hang-timeout=2", "train.py").expect(137)


def test_the_limit_falls_back_after_hangs_that_were_real(work):
    work.script(
        BEATS
        + """
    beat_for(0.3)
    if attempt() < 2:
        idle()
    while not os.path.exists("go"):
        beat_for(0.1)
    """
    )
    job = work.launch("--hang-timeout=1", "--max-restarts=9", "train.py")
    job.await_output("the limit is doubled, to 2 s")
    job.await_output("the hang limit is back to 1 s")
    work.write("go", "")
    job.expect(0)
