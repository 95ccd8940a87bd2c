"""`--wrap`, with a wrapper that is as unhelpful as a container can be."""

import os
import signal

import pytest

from harness import BIN, wait_until

pytestmark = pytest.mark.system

# It drops the environment, passes no signal on, and has its own PID namespace.
HOSTILE = f"env -i TEST_TAG=$TEST_TAG PATH={BIN}:/usr/bin:/bin unshare --pid --fork --mount-proc"


@pytest.mark.parametrize("wrapper", [HOSTILE, *filter(None, [os.environ.get("TEST_WRAPPER")])])
def test_timers_stacks_and_notices_reach_a_wrapped_job(work, anywhere, wrapper):
    work.script("""
        from resil.timers import expires
        def on_notice(*_):
            open("notices", "a").write("x")
        signal.signal(signal.SIGTERM, on_notice)
        if not attempt():
            with expires(after=0.2):
                idle()
        mark("pid", os.getpid())
        while not os.path.exists("notices"):
            time.sleep(0.01)
        time.sleep(0.5)  # A second notice would come in this time.
    """)
    options = [f"--wrap={wrapper}", "--max-num-timeout=0", "--max-restarts=1"]
    (job,) = anywhere.submitted(*options, "train.py")
    assert int(anywhere.await_mark("pid")) < 200
    assert "train.py#7' expired" in anywhere.log()
    assert "train.py" in anywhere.resil("stacks", job["signature"]).expect(0)
    outside = next(p for p in work.processes() if p.cmdline()[2:3] == ["resil.slurm._task"])
    outside.send_signal(signal.SIGUSR2)  # Slurm signals only this one if it tracks by cgroup.
    anywhere.submit("--wait", "train.py", status=75)
    assert (work / "notices").read_text() == "x"


def test_two_wrapped_nodes_meet_and_are_requeued_after_a_preemption(work, user, slurm):
    work.script("""
        import torch.distributed as dist
        from resil.signals import DistributedSignalHandler
        dist.init_process_group("gloo")
        if os.environ.get("SLURM_RESTART_COUNT"):
            sys.exit(mark(f"again-{rank()}"))
        with DistributedSignalHandler() as signals:
            dist.barrier()
            ready()
            while not signals.should_stop():
                time.sleep(0.01)
    """)
    user.submit(f"--wrap={HOSTILE}", "--nodes=2", "train.py")
    user.await_mark("ready-1-0")
    slurm.preempt()
    user.submit("--wait", "train.py")
    assert (user.only()["requeues"], (work / "again-1").exists()) == (1, True)


def test_a_wrapper_that_cannot_run_resil_is_explained(work, local):
    work.script("pass")
    for options, said in (
        (["--wrap=env", "--python=false"], "that false has resil there"),
        (["--wrap=true"], "never started inside --wrap"),
        (["--wrap=apptainr exec"], "--wrap cannot run apptainr"),
        (["--wrap=unshare --pid --fork", f"--python={BIN}/python"], "unshare --mount-proc"),
    ):
        job = local.resil("submit", "--replace", "--follow", *options, "train.py")
        assert job.wait()
        assert said in job.output


def test_a_scripts_own_handler_hears_a_preemption_once(work, user, slurm):
    work.script("""
        signal.signal(signal.SIGTERM, lambda *_: open("notices", "a").write("x"))
        ready()
        while not os.path.exists("notices"):
            time.sleep(0.001)
        time.sleep(1)  # A second notice would come in this time.
    """)
    user.submit("--max-num-timeout=0", "train.py")
    user.await_mark("ready-0-0")
    slurm.run("scancel", "--signal=TERM", user.only()["job"])
    wait_until(lambda: "ends with status 75" in user.log(), "the end", user.log)
    assert (work / "notices").read_text() == "x"
