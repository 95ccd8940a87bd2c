"""Faults around the workers: in resil's own helpers, in wrappers, on the disk and at the prompt."""

import errno
import os
import signal

import psutil
import pytest

from cluster import Cluster, free_port
from harness import BIN, OnTerminal, is_alive, wait_until
from resil.core.masking import mask_text
from resil.core.system.logs import Appender
from resil.launch._helpers import linux

TWO = "--nproc-per-node=2"
WITH_A_CHILD = """
    import subprocess
    child = subprocess.Popen(["sleep", "1000"])
    mark(f"child-{rank()}-{attempt()}", child.pid)
    ready()
    await_mark("finish")
"""
SAVING = """
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
    ready()
    while not heard:
        time.sleep(0.01)
    await_mark("go on")
    print("saving", flush=True)
    mark("saved", len(heard))
"""


def named(work, name):
    return [process for process in work.processes() if process.name() == name]


def test_a_killed_reaper_is_a_failure_like_any_other(work):
    work.script(WITH_A_CHILD)
    job = work.launch(TWO, "--max-restarts=1", "train.py")
    job.await_ready()
    named(work, "resil-keeper")[0].kill()
    job.await_ready(attempt=1)
    assert not is_alive(int(job.await_mark("child-0-0")))
    work.write("finish", "")
    assert "Root cause: rank 0 died because resil's reaper process was killed" in job.expect(0)


def after_a_warm_restart(work):
    work.script(WITH_A_CHILD)
    job = work.launch(TWO, "--max-restarts=1", "train.py")
    os.kill(job.await_ready()[0], signal.SIGKILL)
    pids = job.await_ready(attempt=1)
    assert work.warm_starts()[:2] == [False, False]
    return job, pids


def test_a_killed_template_is_named(work):
    job, pids = after_a_warm_restart(work)
    psutil.Process(pids[1]).parent().kill()
    assert "rank 1 died because the template that it was forked from was killed" in job.expect(137)


def test_nothing_is_left_when_the_launcher_and_its_reaper_are_killed_together(work):
    job, _ = after_a_warm_restart(work)
    both = [psutil.Process(job.pid), *named(work, "resil-keeper")]
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in both:
            end(process)
    work.await_no_process()


def test_a_fork_that_fails_for_a_moment_is_tried_again(monkeypatch):
    answers = [BlockingIOError(errno.EAGAIN, "no"), BlockingIOError(errno.EAGAIN, "no"), 77]

    def fork():
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    monkeypatch.setattr(os, "fork", fork)
    assert linux.fork() == 77


@pytest.mark.parametrize(
    "wrapper",
    [
        ["--no-python", "bash", "-c", "python train.py | tee log; touch next"],
        ["--no-python", "bash", "-c", "timeout --foreground 999 python train.py | tee log"],
        ["parent.py"],
    ],
)
def test_a_notice_reaches_the_script_once_through_a_wrapper(work, wrapper):
    """Like `uv run`, `timeout` passes the signal on."""
    work.script(SAVING)
    work.write("parent.py", "import subprocess, sys\nsubprocess.run([sys.executable, 'train.py'])")
    job = work.launch(*wrapper, env={"PATH": f"{BIN}:{os.environ['PATH']}"})
    (script,) = job.await_ready(1)
    leader = os.getpgid(script)
    job.signal(signal.SIGTERM)
    job.until(lambda: not is_alive(leader), "the wrapper's end")
    work.write("go on", "")
    assert "may be lost" not in job.expect(75)
    assert (work / "saved").read_text() == "1"
    assert not (work / "next").exists()


def test_a_run_folder_that_blocks_holds_up_neither_training_nor_a_notice(work):
    """Opening a FIFO that has no reader blocks, as a write to a hung NFS server does."""
    work.script("""
        import resil.timers
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))
        for step in range(10**9):
            print("x" * 100_000)
            resil.timers.heartbeat()
            if step == 200:
                ready()
    """)
    (work / "run/env").mkdir(parents=True)
    for name in ("pod.log", "rank-0.log", "env/rank-0.json"):
        os.mkfifo(work / "run" / name)
    job = work.launch("--hang-timeout=10s", "--local-ranks-filter=1", "train.py")
    job.await_ready(1)
    job.signal(signal.SIGTERM)
    output = job.expect(75)
    assert output.count("logs are dropped while it is stuck") == 1
    assert "hung" not in output


def test_a_log_keeps_only_its_newest_part(tmp_path):
    log = Appender(tmp_path / "a.log", limit=10)
    for line in range(9):
        log.write(b"line %d\n" % line)
        log.flush()
    log.close()
    kept = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert kept == {"a.log.1": b"line 6\nline 7\n", "a.log": b"line 8\n"}


def test_control_characters_do_not_reach_the_launchers_log(work):
    work.script(r'raise ValueError("a\x1b]0;title\x07b\x9bc")')
    work.launch("train.py").expect(1)
    text = (work / "run/pod.log").read_text()
    assert r"a\x1b]0;title\x07b\x9bc" in text
    assert all(each.isprintable() or each == "\n" for each in text)


def test_masking_looks_at_a_long_argument_once():
    """The time only has to be finite: at this length, a quadratic search takes hours."""
    assert mask_text("a=" * 1_000_000 + " token=abc").endswith("a= token=***")
    assert mask_text("key=" * 1_000_000) == "key=***"


def test_odd_files_give_no_traceback(work):
    work.script("pass")
    work.write("run/run.json", "[" * 100_000)
    assert "Traceback" not in work.launch("train.py").expect(0)
    (work / "run/events/odd.jsonl").mkdir()
    assert "odd.jsonl (Is a directory)" in work.start(BIN / "resil", "report", "run").expect(1)
    files = '{".metadata": {"size": 1, "crc32": 1}, "__0_0.distcp": {"size": %s, "crc32": 1}}'
    for step, (at, ranks, size) in enumerate([("NaN", 1, 1), (1, "1e999", 1), (1, 1, '"x"')]):
        fields = f'"step": {step}, "time": {at}, "world_size": {ranks}, "files": {files % size}'
        work.write(f"ckpt/step-00000{step}/resil.json", f'{{"version": 1, {fields}}}')
    listing = work.start(BIN / "resil", "checkpoints", "ckpt").expect(1)
    assert listing.count("damaged: cannot read") == 3


@pytest.mark.parametrize("line", ['input("Overwrite? ")', 'print("Overwrite?"); breakpoint()'])
def test_a_prompt_that_the_user_cannot_see_is_pointed_out(work, line):
    work.script(f"if rank() == 1:\n    {line}")
    job = work.launch(TWO, "--local-ranks-filter=0", "train.py", kind=OnTerminal)
    job.await_output("rank 1 is waiting for input, but its output does not go to this terminal")
    assert "Its last output was" in job.output
    job.type("c\n")
    job.expect(0)


def test_an_exception_leads_when_the_store_is_lost_after_it(work):
    work.script("""
        ready()
        if rank() == 1:
            await_mark("raise")
            raise ValueError("the true cause")
        idle()
    """)
    first, second = Cluster(work, "c10d", free_port()).nodes(2, "--max-restarts=1")
    pids = first.await_ready()
    first.signal(signal.SIGSTOP)
    work.write("raise", "")
    wait_until(lambda: not is_alive(pids[1]), "the exception")
    first.signal(signal.SIGKILL)
    output = second.expect(1)
    assert "raised ValueError at train.py:5 in <module>: the true cause" in output
    assert "not restarting: lost the c10d store" in output
    work.await_no_process()


def test_an_empty_write_is_not_taken_for_a_stuck_disk_later(tmp_path, monkeypatch, caplog):
    from resil.core.system import logs

    monkeypatch.setattr(logs, "_has_warned_of_a_stall", logs.threading.Event())
    log = logs.Appender(tmp_path / "log")
    for data in (b"", b""):  # A restart opens its log so, and its script may print nothing.
        log.write(data)
        log.flush()
    log.close()
    assert not caplog.text
