"""With --restart-mode standby, the next attempt's workers run the script's set-up ahead of time."""

import os
import signal
from contextlib import ExitStack, closing

import pytest

from harness import is_alive
from resil.core.ipc.channel import Channel
from resil.launch._process.loop import Loop
from resil.launch._process.spawners import Spawner
from trainees import TWO

STANDBY = "--restart-mode=standby", "--max-restarts=3"
READY = "standby workers are ready"
TRAINING = """
import tempfile, threading, torch, torch.distributed as dist
from resil.checkpoint import Checkpointer
from resil.timers import expires
print(f"set-up of attempt {{attempt()}}")
dist.init_process_group("gloo")
torch.manual_seed(0)
{set_up}
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.Adam(model.parameters())
with Checkpointer("ckpt", dict(model=model, optimizer=optimizer)) as checkpoints:
    for step in range(checkpoints.restore() + 1, 7):
        model(torch.randn(4) + rank()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        checkpoints.snapshot(step)
        if step == 2 + attempt():
            ready()
            await_mark("finish")
mark(f"result-{{rank()}}", model.module.weight.tolist())
"""


def start(work, set_up="", *options):
    work.script(TRAINING.format(set_up=set_up))
    return work.launch(*STANDBY, *options, "train.py")


def standbys(work):
    return [each.pid for each in work.processes() if each.name() == "resil-standby"]


def fail_and_finish(work, job, ranks=1):
    os.kill(job.await_ready(ranks)[-1], signal.SIGKILL)
    job.await_ready(ranks, attempt=1)
    work.write("finish", "")
    return job.expect(0)


@pytest.mark.thorough
def test_they_take_over_again_and_again_with_the_same_bits(work):
    job = start(work, "", TWO, "--tee=1")
    for attempt in range(3):
        running = job.await_ready(attempt=attempt)
        job.until(lambda n=attempt: job.output.count(READY) > n, "the standby workers")
        waiting = standbys(work)
        assert f"set-up of attempt {attempt + 1}" not in job.output
        os.kill(running[attempt % 2], signal.SIGKILL)
        assert sorted(job.await_ready(attempt=attempt + 1)) == sorted(waiting)
    work.write("finish", "")
    output, result = job.expect(0), (work / "result-1").read_text()
    assert output.count("(standby start)") == output.count(READY) == 3
    assert output.count("[default1]:set-up of attempt 3") == 1
    assert "wait where the script restores its state at train.py:11 in <module>" in output
    (work / "ckpt").rename(work / "earlier")
    work.launch(TWO, "train.py").expect(0)
    assert (work / "result-1").read_text() == result


@pytest.mark.parametrize(
    ("set_up", "action"),
    [
        ("Path('trace').write_text(str(attempt()))", "changes trace"),
        *(
            pytest.param(*each, marks=pytest.mark.thorough)
            for each in [
                ("torch.save(0, 'a'); mark('trace', attempt())", "calls torch.save"),
                ("os.system(f'printf {attempt()} >trace')", "starts a process"),
                (
                    "Path(f := tempfile.mkdtemp(dir='.'), 'a').write_text(str(attempt()));"
                    "os.replace(f'{f}/a', 'trace')",
                    "changes tmp",
                ),
                ("with expires(60): mark('trace', attempt())", "sets a timer"),
                ("os.environ['MASTER_PORT'] = '1'; mark('trace', attempt())", "changes MASTER"),
            ]
        ),
    ],
)
def test_they_leave_no_trace_before_their_turn(work, set_up, action):
    job = start(work, set_up)
    job.await_output(f"wait where the script {action}")
    assert (work / "trace").read_text() == "0"
    assert "(standby start)" in fail_and_finish(work, job)
    assert (work / "trace").read_text() == "1"


def test_they_meet_even_if_their_turn_comes_before_their_process_group(work):
    work.script("Path('trace').write_text(str(attempt()))" + TRAINING.format(set_up=""))
    job = work.launch(*STANDBY, "train.py")
    job.await_output("wait where the script changes trace")
    assert "(standby start)" in fail_and_finish(work, job)


@pytest.mark.parametrize(
    "reading",
    [
        "Path('data/rate').read_text()",
        pytest.param(
            "threading.Thread(target=mark, args=['a']).start();time.sleep(1);os.stat('data/rate')",
            marks=pytest.mark.thorough,
        ),
        pytest.param("os.access('data/more', os.R_OK)", marks=pytest.mark.thorough),
        pytest.param("os.listdir('data')", marks=pytest.mark.thorough),
        pytest.param("os.path.exists('data/more')", marks=pytest.mark.thorough),
    ],
)
def test_they_are_not_used_once_what_they_read_has_changed(work, reading):
    work.write("data/rate", "1")
    job = start(work, reading)
    job.await_output(READY)
    (waiting,) = standbys(work)
    work.write("data/rate", "22")
    work.write("data/more", "")
    output = fail_and_finish(work, job)
    assert "the standby workers cannot be used: data" in output
    assert "(warm start)" in output
    assert not is_alive(waiting)


@pytest.mark.parametrize(
    ("set_up", "words"),
    [
        pytest.param(
            "try: assert rank() or 'standby' not in Path('/proc/self/comm').read_text(), 'no room'"
            "\nfinally: rank() or attempt() and sys.exc_info()[1] and mark('crash-log')",
            "ended in the script's set-up: AssertionError: no room",
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            "rank() or mark('log')",
            "The other ranks were not ready after",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_those_that_cannot_get_ready_cost_no_restart(work, set_up, words):
    job = start(work, set_up, TWO)
    job.await_output(words)
    assert "restart 2" not in fail_and_finish(work, job, ranks=2)


@pytest.mark.thorough
def test_one_that_was_killed_costs_no_restart(work):
    job = start(work)
    job.await_output(READY)
    os.kill(*standbys(work), signal.SIGKILL)
    job.until(lambda: not standbys(work), "it to die")
    output = fail_and_finish(work, job)
    assert "(warm start)" in output
    assert "restart 2" not in output


@pytest.mark.thorough
def test_a_script_under_auto_resume_has_them_too(work):
    work.script("""
        import torch
        weight = torch.randn(3, requires_grad=True)
        optimizer = torch.optim.Adam([weight])
        for step in range(9):
            (weight * torch.randn(3)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 4 + 2 * attempt():
                ready()
                await_mark("finish")
    """)
    job = work.launch(*STANDBY, "--auto-resume", "train.py")
    job.await_output(READY)
    output = fail_and_finish(work, job)
    assert "(standby start)" in output
    assert "verified by replaying" in output


@pytest.mark.thorough
def test_a_script_that_loads_its_own_checkpoints_gets_none(work):
    work.script("""
        import torch
        torch.optim.SGD([torch.ones(1)]).step()
        ready()
        await_mark("finish")
    """)
    output = fail_and_finish(work, work.launch(*STANDBY, "train.py"))
    assert "need a Checkpointer or --auto-resume" in output
    assert "(warm start)" in output


def test_a_message_that_needs_no_reply_does_not_lose_the_last_one():
    with ExitStack() as undo:
        loop, (ours, theirs) = Loop(undo), Channel.pair()
        template = undo.enter_context(closing(Spawner("its template", ours, loop)))
        template.ask("fork")
        undo.enter_context(closing(Channel(theirs))).send("reply", pid=7)
        loop.run_once()
        template.send("helper")
        assert template.last_reply["pid"] == 7


@pytest.mark.thorough
def test_a_library_that_copies_the_environment_does_not_use_the_port(work):
    work.write("site-packages/settings.py", "import os\ncopy = dict(os.environ)")
    work.script("import settings" + TRAINING.format(set_up=""))
    job = work.launch(*STANDBY, "train.py", env={"PYTHONPATH": str(work / "site-packages")})
    job.await_output("standby workers")
    assert READY in fail_and_finish(work, job)
