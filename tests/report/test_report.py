import json
import math
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import BIN, wait_until
from resil.launch._monitoring.usage import event_gap_s
from resil.report import _words
from resil.report._accounting import account_for
from resil.report._page import page
from resil.report._reading import read_run
from resil.report._run import load_run

T0 = 1_800_000_000
NASTY = "</td><script>document.title='pwned'</script><img src=x> & \x1b[2J"


def write(folder, name, events, skew=0):
    (folder / "events").mkdir(parents=True, exist_ok=True)
    lines = (
        json.dumps({"time": T0 + at + skew, "event": kind, **more}) for at, kind, more in events
    )
    (folder / "events" / f"{name}.jsonl").write_text("".join(f"{line}\n" for line in lines))


def week_in_brief(folder, skew=0):
    """Two nodes, a step a second: a crash, a hang, a preemption, and the end."""
    write(
        folder,
        "job",
        [
            (100, "job_start", {"submitted_at": T0}),
            (511, "requeue", {"reason": "preemption"}),
            (600, "job_start", {"submitted_at": T0}),
        ],
    )
    for rank, host in enumerate(["a", NASTY]):
        launch = {"pod": host}
        first = [
            (101, "launch", launch | {"meeting": "m"}),
            (102, "attempt", {"attempt": 0, "node_rank": rank}),
            (110, "first_step", {"from_step": 0}),
            *[(165, "save", {"blocked_s": 2, "write_s": 3})] * (rank == 0),
            (170, "steps", {"steps": 61}),
            (170, "usage", {"workers": {"rank": {"memory": 10**9 * (rank + 1)}}}),
            (210, "steps", {"steps": 101}),
            (212, "exit", {"returncode": 1, "ago_s": 2}),
            (212, "failure", {"cause": NASTY}),
            (212, "attempt", {"attempt": 1, "node_rank": rank}),
            (215, "first_step", {"from_step": 81}),
            (315, "steps", {"steps": 101}),
            *[(345, "hang", {"silent_s": 30})] * rank,
            (346, "exit", {"returncode": -9, "ago_s": 1}),
            (346, "failure", {"cause": "rank 1 hung"}),
            (346, "attempt", {"attempt": 2, "node_rank": rank}),
            (350, "first_step", {"from_step": 182}),
            (500, "notice", {"reason": "got SIGTERM"}),
            (500, "steps", {"steps": 151}),
            (510, "exit", {"returncode": 0}),
            (510, "end", {"status": 75}),
        ]
        second = [
            (601, "launch", launch | {"meeting": "n"}),
            (602, "attempt", {"attempt": 0, "node_rank": rank}),
            (610, "first_step", {"from_step": 333}),
            (700, "usage", {"workers": {"rank": {"memory": 10**9}}}),
            (1000, "steps", {"steps": 391}),
            (1000, "exit", {"returncode": 0}),
            (1000, "end", {"status": 0}),
        ]
        write(folder, f"first-{rank}", first, skew * rank)
        write(folder, f"second-{rank}", second, skew * rank)


@pytest.mark.parametrize("skew", [0, 3600, -7.5])
def test_every_second_is_accounted_for_whatever_the_clocks_say(tmp_path, skew):
    week_in_brief(tmp_path, skew)
    report = _words.as_json(account_for(read_run(tmp_path)))
    assert report["seconds"] == {
        "training": 718,
        "queueing": 190,
        "start_up": 20,
        "redone_steps": 20,
        "snapshots": 0,
        "saving": 12,
        "hanging": 30,
        "restarting": 10,
    }
    assert (report["wall_s"], report["step"], report["exit_status"]) == (1000, 724, 0)
    assert [(e["cause"], e["cost_s"], e["steps_redone"]) for e in report["interruptions"]] == [
        (NASTY, 25, 20),
        ("rank 1 hung", 35, 0),
        ("preemption", 110, 0),
    ]
    assert report["suggested_interval_s"] == pytest.approx(math.sqrt(2 * 2 * 738 / 2))


FIELDS = "attempt steps step from_step status returncode ago_s silent_s blocked_s write_s"
FIELDS += " cause reason pod workers submitted_at count source"
KINDS = "launch attempt first_step restore steps usage save hang notice exit failure end"
KINDS += " job_start requeue snapshots snapshot_saved new"
VALUES = st.one_of(st.integers(-1, 5), st.floats(), st.sampled_from([None, "x", [], {}]))


@given(
    st.lists(
        st.tuples(
            st.integers(0, 60),
            st.integers(-50, 1100),
            st.sampled_from(KINDS.split()),
            st.fixed_dictionaries(dict.fromkeys(FIELDS.split(), VALUES)),
        ),
        max_size=6,
    ),
    st.integers(0, 2000),
)
def test_no_damage_breaks_it(tmp_path_factory, insertions, cut):
    folder = tmp_path_factory.mktemp("run")
    week_in_brief(folder)
    file = folder / "events/first-0.jsonl"
    lines = file.read_text()[:cut].split("\n")
    for index, at, kind, fields in insertions:
        lines.insert(index, json.dumps({"time": T0 + at, "event": kind, **fields}))
    file.write_text("\n".join(lines))
    account = account_for(read_run(folder))
    assert sum(account.seconds.values()) == pytest.approx(account.wall_s)
    assert min(account.seconds.values()) >= 0
    assert "<script" not in page(load_run(folder, NASTY))
    json.dumps(_words.as_json(account), allow_nan=False)


def test_a_real_run_live_and_finished(work):
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        optimizer = torch.optim.SGD([torch.zeros(1)])
        with Checkpointer("ckpt", {"optimizer": optimizer}, overhead=0) as checkpoints:
            for step in range(checkpoints.restore() + 1, 11):
                optimizer.step()
                if step == 4:
                    checkpoints.save(step)
                    checkpoints.wait()
                if step == 7:
                    ready()
                    await_mark(f"go-{attempt()}")
    """)

    def report(*args):
        return work.start(BIN / "resil", "report", *args).expect(0)

    job = work.start(BIN / "resil", "launch", "--max-restarts=1", "train.py")
    os.kill(job.await_ready(ranks=1)[0], signal.SIGKILL)
    job.await_ready(ranks=1, attempt=1)
    assert "last heard of at step" in report()
    work.write("go-1", "")
    job.expect(0)
    figures = json.loads(report("--json"))
    assert sum(figures["seconds"].values()) == pytest.approx(figures["wall_s"])
    assert (figures["step"], figures["interruptions"][0]["steps_redone"]) == (10, 3)
    assert re.search(r" 7 .* 3 +rank 0 was killed by SIGKILL\n\nA typical", report("latest"))
    assert "The newest checkpoint is of step 4, in ckpt." in report()


def test_a_run_of_the_first_release_and_what_is_no_run(work):
    sample = Path(__file__).parents[1] / "samples/run-v1"
    assert "Goodput" in work.start(BIN / "resil", "report", sample).expect(0)
    for args in ([], ["nothing"], ["."], [sample, "--html=no/such/folder.html"]):
        assert len(work.start(BIN / "resil", "report", *args).expect(2).splitlines()) == 1


def test_a_month_has_few_samples():
    age_s = samples = 0
    while age_s < 31 * 86400:
        age_s, samples = age_s + event_gap_s(age_s), samples + 1
    assert samples < 6000


@pytest.mark.system
def test_the_page_in_a_browser(work):
    week_in_brief(work / "run")
    assert "\x1b" not in work.start(BIN / "resil", "report", "run", "--html=page.html").expect(0)
    browser = [
        "chromium",
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        f"--user-data-dir={work / 'profile'}",
    ]
    browser += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--dump-dom",
        (work / "page.html").as_uri(),
    ]
    dom = subprocess.run(browser, capture_output=True, text=True, timeout=170, check=True).stdout
    assert "<title>run</title>" in dom
    assert not re.search("<(script|img)|https?:", dom)
    assert "&lt;script&gt;document.title='pwned'&lt;/script&gt;" in dom
    assert dom.count("<svg") == 4
    assert dom.count(">steps that were redone</title>") == 1
    assert dom.count('class="mark"') == 3 * 3
    assert dom.count(time.strftime(">%H:%M:%S<", time.localtime(T0 + 200))) == 4
    assert dom.count("<title>hanging, 30 s</title>") == 3  # the job, and each node


def test_a_checkpoint_that_is_numbered_by_epoch(tmp_path):
    rounds = [(0, 0, 0, 43), (100, 2, 40, 80)]
    events = [(0, "launch", {"pod": "a"})]
    for attempt, (at, epoch, step, steps) in enumerate(rounds):
        events += [
            (at, "attempt", {"attempt": attempt}),
            (at, "restore", {"step": epoch}),
            (at + 1, "first_step", {"from_step": step}),
            (at + steps, "steps", {"steps": steps}),
            (at + steps, "exit", {"returncode": 1 - attempt}),
        ]
    write(tmp_path, "launcher", events)
    account = account_for(read_run(tmp_path))
    assert (account.step, account.interruptions[0].steps_redone) == (120, 3)


@pytest.mark.thorough
def test_a_recovery_is_divided_into_phases_and_the_largest_gets_a_hint(work):
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        time.sleep(3 * attempt())
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        with Checkpointer("ckpt", {"model": model}) as checkpoints:
            checkpoints.restore()
            torch.optim.SGD(model.parameters()).step()
        attempt() or os.kill(os.getpid(), signal.SIGKILL)
    """)
    work.launch("--max-restarts=1", "train.py").expect(0)
    event = work.events("first_step")[1]
    names = ["stop", "start", "set-up", "process group", "DDP", "restore", "first step"]
    assert list(event["phases"]) == names
    assert sum(event["phases"].values()) == pytest.approx(event["recovery_s"], abs=0.001)
    assert "The largest is set-up. On" in work.start(BIN / "resil", "report", "run").expect(0)


def test_the_same_command_after_a_notice_is_one_run(work):
    work.script("""
        from resil.core import log_metrics
        log_metrics(1 + os.path.exists("go"), loss=1)
        os.path.exists("go") or (ready(), idle())
    """)

    def report():
        return json.loads(work.start(BIN / "resil", "report", "--json").expect(0))

    job = work.start(BIN / "resil", "launch", "train.py")
    job.await_ready(ranks=1)
    job.signal(signal.SIGTERM)
    job.expect(75)
    work.write("go", "")
    for arguments, launches in ((["other"], 1), ([], 2), ([], 1)):
        work.start(BIN / "resil", "launch", "train.py", *arguments).expect(0)
        figures = report()
        causes = [each["cause"] for each in figures["interruptions"]]
        assert (len(figures["folders"]), causes) == (launches, ["got SIGTERM"] * (launches - 1))


def test_a_launch_that_vanished_before_any_checkpoint_belongs_to_the_run(work):
    work.script("""
        import torch
        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.Adam([weight])
        for step in range(1, 21):
            weight.sum().backward()
            optimizer.step()
            if step == 9 and not os.path.exists("go"):
                ready(), idle()
    """)
    command = BIN / "resil", "launch", "--auto-resume", "train.py"
    job = work.start(*command)
    job.await_ready(ranks=1)
    events = ".resil/runs/latest/events/*"
    job.until(
        lambda: any("first_step" in file.read_text() for file in Path(work / ".").glob(events)),
        "the event of the first step",
    )
    job.signal(signal.SIGKILL)
    job.wait()
    work.await_no_process()
    work.write("go", "")
    assert "no state to go on from, so it begins again" in work.start(*command).expect(0)
    report = work.start(BIN / "resil", "report").expect(0)
    assert "It took 2 launches" in report
    assert re.search(r"at least \d .* at least \d +the launcher vanished", report)


def test_a_failure_is_told_in_full_and_a_named_folder_is_found(work):
    work.script("""
        def inner():
            raise KeyError("\\x1b[2J" + os.environ["MY_TOKEN"] + sys.argv[2])
        inner()
    """)
    work.launch(
        "--max-restarts=5", "train.py", "--lr=1", "--api-key=hgfedcba", env={"MY_TOKEN": "abcdefgh"}
    ).expect(1)
    text = work.start(BIN / "resil", "report", "--html=page.html").expect(0)
    for told in (text, (work / "page.html").read_text()):
        assert f" on {socket.gethostname()}.\nRoot cause: rank 0 raised KeyError" in told
        assert re.search(r"line 4, in .module.*\n +inner\(\)\n", told.replace("&lt;", "<"))
        assert re.search(
            r"gave up: .*same.*\nCommand: .*train.py --lr=1 .*\nLog: run/rank-0.log", told
        )
        assert "knows of no checkpoint" in told
        assert not re.search("abcdefgh|hgfedcba", told)


@pytest.mark.parametrize(
    ("resumed_at", "saves", "advice"),
    [(100, 1, []), (63, 0, ["37 steps were"]), (63, 1, ["37 steps were", "Save about every"])],
)
def test_advice_comes_only_where_it_would_save_time(tmp_path, resumed_at, saves, advice):
    events = [(0, "launch", {"pod": "a"})]
    for attempt, (at, step) in enumerate([(0, 0), (101, resumed_at)]):
        events += [
            (at, "attempt", {"attempt": attempt}),
            (at + 1, "first_step", {"from_step": step}),
            *[(at + 63, "save", {"blocked_s": 0.01, "write_s": 0.1})] * saves,
            (at + 100, "steps", {"steps": 100}),
            (at + 100, "exit", {"returncode": 1 - attempt}),
            *[(at + 100, "failure", {"cause": "a crash"})] * (1 - attempt),
        ]
    write(tmp_path, "launcher", events)
    remarks = _words.remarks(account_for(read_run(tmp_path)))
    assert [" ".join(remark.split()[:3]) for remark in remarks] == advice


def crash_with_snapshots(folder, source="memory", snapshots_s=10, save_s=0.01, is_saved=False):
    """Each of two nodes makes 101 steps of a second, crashes, and goes back to step 61."""
    for node in range(2):
        events = [(0, "launch", {"pod": "a", "meeting": "m"})]
        for attempt, step in enumerate([0, 61]):
            at = attempt * (101 + snapshots_s)
            end = at + 101 + snapshots_s
            restore = {"step": step, "source": source if attempt else "nothing"}
            events += [
                (at, "attempt", {"attempt": attempt, "node_rank": node}),
                *[(at, "restore", restore)] * (node == 0),
                (at + 1, "first_step", {"from_step": step}),
                (at + 9, "snapshots", {"count": 1, "blocked_s": 1}),
                *[(at + 50, "save", {"blocked_s": save_s, "write_s": 0})] * (node == 0),
                (end, "steps", {"steps": 101}),
                (end, "snapshots", {"count": 5, "blocked_s": snapshots_s - node}),
                (end, "exit", {"returncode": 1 - attempt}),
                *[(end, "failure", {"cause": "a crash"})] * (1 - attempt),
                *[(end, "snapshot_saved", {"step": 61})] * (is_saved and not attempt),
            ]
        write(folder, f"node-{node}", events)
    return account_for(read_run(folder))


def test_snapshots_are_neither_training_nor_redone_steps(tmp_path):
    report = _words.as_json(crash_with_snapshots(tmp_path, save_s=2))
    seconds = {part: seconds for part, seconds in report["seconds"].items() if seconds}
    costs = {"redone_steps": 40, "snapshots": 20, "saving": 4, "restarting": 1}
    assert seconds == {"training": 156, "start_up": 1, **costs}
    assert (report["snapshots"], report["mean_snapshot_s"], report["saves"]) == (10, 2, 2)
    assert report["cost"] == {"protection_s": 24, "faults_s": 41, "share": 65 / 222}
    assert report["suggested_interval_s"] is None
    html = page(load_run(tmp_path, "run"))
    assert "Protection and faults cost 29.3% of the run" in html
    assert "10 snapshots of 2 s on average" in html


@pytest.mark.parametrize(
    ("run", "advice"),
    [
        ({}, []),
        ({"source": "disk", "is_saved": True}, []),
        ({"source": "disk"}, ["40 steps were", "Save about every"]),
        ({"save_s": 5}, ["You could save"]),
        ({"snapshots_s": 50}, ["Snapshots took more"]),
    ],
)
def test_advice_to_save_more_often_comes_only_where_no_snapshot_was_left(tmp_path, run, advice):
    remarks = _words.remarks(crash_with_snapshots(tmp_path, **run))
    assert [" ".join(remark.split()[:3]) for remark in remarks] == advice
    assert "--auto-resume" not in "".join(remarks)


def test_snapshots_are_counted_live_after_a_kill_and_after_the_launcher_has_vanished(work):
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        optimizer = torch.optim.SGD([torch.zeros(1)])
        with Checkpointer("ckpt", {"optimizer": optimizer}, overhead=1) as checkpoints:
            for step in range(checkpoints.restore() + 1, 10):
                optimizer.step()
                if (attempt(), step) == (0, 6):
                    os.kill(os.getpid(), signal.SIGKILL)
                checkpoints.snapshot(step)
            idle()
    """)

    def report():
        return json.loads(work.start(BIN / "resil", "report", "run", "--json").expect(0))

    def counts_by_attempt():
        latest = {event["attempt"]: event["count"] for event in work.events("snapshots")}
        return list(latest.values())

    job = work.launch("--max-restarts=1", "train.py")
    wait_until(lambda: (work / "run/events").exists() and counts_by_attempt() == [5, 4], "counts")
    assert report()["snapshots"] == 9
    job.signal(signal.SIGKILL)
    job.wait()
    work.await_no_process()
    figures = report()
    assert figures["seconds"]["snapshots"] == pytest.approx(9 * figures["mean_snapshot_s"])
    assert figures["interruptions"][0]["has_snapshot"]
