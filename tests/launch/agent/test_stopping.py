"""Notices, Ctrl-C, the grace, and the exit status that results."""

import os
import signal
import time

import psutil
import pytest

from cluster import free_port
from harness import BIN, OnTerminal

TWO = "--nproc-per-node=2"
SAVES_AND_RETURNS = """
    heard = []
    for name in sys.argv[1:]:
        signal.signal(signal.Signals[name], lambda signum, _: heard.append(signum))
    ready()
    while not heard:
        time.sleep(0.01)
    mark(f"heard-{rank()}")
    await_mark("go")
    mark(f"saved-{rank()}", " ".join(signal.Signals(signum).name for signum in heard))
"""


@pytest.mark.parametrize(
    ("sent", "caught", "heard", "status"),
    [
        ("SIGTERM", "SIGTERM", "SIGTERM", 75),
        ("SIGUSR1", "SIGUSR1 SIGTERM", "SIGUSR1", 75),
        ("SIGUSR2", "SIGUSR1 SIGTERM", "SIGTERM", 75),
        ("SIGINT", "SIGINT SIGTERM", "SIGINT", 130),
        ("SIGHUP", "SIGTERM", "SIGTERM", 129),
        ("SIGQUIT", "SIGTERM", "SIGTERM", 131),
        ("SIGABRT", "SIGTERM", "SIGTERM", 134),
        ("SIGALRM", "SIGALRM", "SIGALRM", 142),
    ],
)
def test_a_signal_stops_the_job_in_order(work, sent, caught, heard, status):
    work.script(SAVES_AND_RETURNS)
    work.write("go", "")
    options = ["--max-restarts=3", "--signals-to-handle=SIGALRM"]
    job = work.launch(TWO, *options, "train.py", *caught.split())
    job.await_ready()
    job.signal(signal.Signals[sent])
    job.expect(status)
    assert [(work / f"saved-{rank}").read_text() for rank in (0, 1)] == [heard, heard]
    assert len(work.events("attempt")) == 1


def test_slurm_signals_every_process_twice(work):
    work.script(SAVES_AND_RETURNS)
    job = work.launch(TWO, "--max-restarts=3", "train.py", "SIGTERM")
    job.await_ready()
    for signum in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGTERM):
        for process in work.processes():
            process.send_signal(signum)
        job.await_mark("heard-0"), job.await_mark("heard-1")
    work.write("go", "")
    job.expect(75)
    assert (work / "saved-0").exists()
    assert (work / "saved-1").exists()


def test_a_worker_with_no_handler_is_stopped_not_failed(work):
    work.script("ready()\nidle()")
    job = work.launch(TWO, "train.py")
    job.await_ready()
    job.signal(signal.SIGUSR1)
    assert "Root cause" not in job.expect(75)


@pytest.mark.cold  # A forked launcher has a child before it asks torch.
def test_a_notice_while_the_devices_are_being_counted(work):
    work.script("idle()")
    job = work.launch("--nproc-per-node=auto", "train.py")
    job.until(psutil.Process(job.pid).children, "the child that asks torch")
    job.signal(signal.SIGUSR1)
    job.expect(75)
    assert not work.events("start")


def test_time_limit(work):
    work.script("idle()")
    assert "time limit of 0.5 s" in work.launch("--time-limit=0.5s", "train.py").expect(75)


def test_the_grace_bounds_a_stop_even_for_a_stopped_worker(work):
    work.script(
        "signal.signal(signal.SIGTERM, lambda *_: mark(f'heard-{rank()}'))\nready()\nidle()"
    )
    job = work.launch(TWO, "--shutdown-timeout=2", "train.py")
    os.kill(job.await_ready()[0], signal.SIGSTOP)
    job.signal(signal.SIGTERM)
    assert "waited 2 s (--grace) for ranks 0, 1; sending SIGKILL" in job.expect(75)
    assert (work / "heard-0").exists()


def test_an_exception_after_a_notice_is_a_failure_and_is_not_restarted(work):
    work.script("signal.signal(signal.SIGTERM, lambda *_: 1 / 0)\nready()\nidle()")
    job = work.launch("--max-restarts=3", "train.py")
    job.await_ready(1)
    job.signal(signal.SIGTERM)
    assert "raised ZeroDivisionError" in job.expect(1)
    assert len(work.events("attempt")) == 1


def test_a_workers_exit_75_lets_the_others_finish_saving(work):
    work.script(
        """
        if rank() == 0:
            await_mark("ready-1-0")
            while os.path.exists(f"/proc/{Path('ready-1-0').read_text()}"):
                time.sleep(0.01)
            mark("saved")
        ready()
        sys.exit(75)
        """
    )
    work.launch(TWO, "--max-restarts=3", "train.py").expect(75)
    assert (work / "saved").exists()
    assert len(work.events("attempt")) == 1


def test_a_workers_exit_75_stops_the_others_in_the_end(work):
    work.script("sys.exit(75) if rank() else idle()")
    assert "a rank exited 75" in work.launch(TWO, "--grace=0.3", "train.py").expect(75)


def test_a_notice_during_a_pause_between_attempts(work):
    """The launcher is held in the pause while it is signalled, so no later attempt can hear it."""
    work.script("os._exit(1)")
    job = work.launch("--max-restarts=99", "train.py")
    job.await_output("in 2 s")
    job.signal(signal.SIGSTOP)
    job.until(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED, "it to be held")
    attempts = len(work.events("attempt"))
    for signum in (signal.SIGTERM, signal.SIGCONT):
        job.signal(signum)
    assert "run it again to continue" in job.expect(75)
    assert len(work.events("attempt")) == attempts


@pytest.mark.parametrize("nodes", [1, 2])
def test_no_worker_starts_after_a_notice_during_the_health_check(work, nodes):
    work.script("mark('started')")
    check = "--health-check=touch checking; sleep 1000"
    place = [f"--nnodes={nodes}", f"--master=127.0.0.1:{free_port()}"] * (nodes > 1)
    job = work.launch(*place, check, "train.py")
    job.await_mark("checking")
    job.signal(signal.SIGTERM)
    job.expect(75)
    assert not work.events("start")


def test_the_time_limit_covers_the_wait_for_the_store(work):
    work.script("pass")
    store = [f"--master=127.0.0.1:{free_port()}", "--rdzv-conf=is_host=0,join_timeout=20"]
    output = work.launch("--nnodes=2", *store, "--time-limit=0.5", "train.py").expect(75)
    assert "the time limit of 0.5 s is up" in output


def test_python_behind_a_shell_script_gets_time_to_save(work):
    work.script(SAVES_AND_RETURNS)
    work.write("run.sh", f"{BIN}/python train.py SIGTERM\necho never")
    job = work.launch("run.sh")
    job.await_ready(1)
    (shell,) = [event["pid"] for event in work.events("start")]
    job.signal(signal.SIGTERM)
    job.until(lambda: not psutil.pid_exists(shell), "the shell's death")
    work.write("go", "")
    job.expect(75)
    assert (work / "saved-0").exists()


def test_a_shell_script_can_trap_the_notice(work):
    work.write("run.sh", "trap 'touch trapped; exit' USR1\ntouch up\nsleep 999 & wait")
    job = work.launch("run.sh")
    job.await_mark("up")
    job.signal(signal.SIGUSR1)
    job.expect(75)
    assert (work / "trapped").exists()


def test_a_second_ctrl_c_hurries(work):
    work.script("signal.signal(signal.SIGINT, lambda *_: mark('heard'))\nready()\nidle()")
    job = work.launch(TWO, "--grace=1h", "train.py", kind=OnTerminal)
    job.await_ready()
    job.type("\x03")
    job.await_mark("heard")
    echo_ends = time.monotonic() + 0.05
    job.until(lambda: time.monotonic() > echo_ends, "a Ctrl-C no longer counts as an echo")
    job.type("\x03")
    assert "Root cause" not in job.expect(130)


def test_ctrl_z_suspends_the_workers_too(work):
    work.script("ready()\nawait_mark('go')")
    job = work.launch("train.py")
    worker = psutil.Process(job.await_ready(1)[0])
    job.signal(signal.SIGTSTP)
    both = (worker, psutil.Process(job.pid))
    job.until(lambda: all(p.status() == psutil.STATUS_STOPPED for p in both), "the suspension")
    work.write("go", "")
    job.signal(signal.SIGCONT)
    job.expect(0)


def test_nohup(work):
    work.script("ready()\nawait_mark('go')\nprint('trained to the end')")
    job = work.start("nohup", BIN / "resil", "launch", TWO, "train.py", kind=OnTerminal)
    job.await_ready()
    job.hang_up()
    work.write("go", "")
    job.expect(0)
    assert (work / "nohup.out").read_text().count("trained to the end") == 2
