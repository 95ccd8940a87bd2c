"""--notify, --on-event and --metrics-port, with a real receiver on loopback."""

import json
import math
import signal
import socket
import threading
import urllib.request
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from prometheus_client.parser import text_string_to_metric_families

from cluster import Cluster, expect_all, free_port
from harness import BIN, wait_until
from resil.core.records import events
from resil.launch._notifications.metrics import Metrics
from resil.launch._process.loop import Loop
from resil.launch._spec.addresses import Endpoint

SECRET = "T0PSECRET123"


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.messages.append(
            json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        )
        self.server.may_answer.wait(400)
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def inbox(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.messages, server.status, server.may_answer = [], 200, threading.Event()
        server.may_answer.set()
        server.url = f"json://127.0.0.1:{server.server_port}/{SECRET}?rto=400"
        server.titles = lambda: [each["title"] for each in server.messages]
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def all_that_was_written(work):
    files = (each for each in work.path.rglob("*") if each.is_file())
    return "".join(each.read_text(errors="replace") for each in files)


def test_nobody_is_notified_of_a_drill(work, inbox):
    work.script("pass")
    work.write("resil.toml", f'[launch]\nnotify = ["{inbox.url}"]')
    drill = work.start(BIN / "resil", "drill", "--yes", "train.py", env={"RESIL_NOTIFY": inbox.url})
    assert "the script made 0 optimizer steps" in drill.expect(2)
    assert not inbox.messages


def test_a_job_that_keeps_failing_is_told_of_twice_with_its_cause_and_no_secret(work, inbox):
    work.script("""
        raise ValueError(f"bad batch {attempt()} with {os.environ['MY_TOKEN']} {sys.argv[1:]}")
    """)
    words = "--max-restarts=5", "--restart-repeated-errors", "train.py", "--api-key", "sesame-42"
    work.launch(*words, env={"RESIL_NOTIFY": inbox.url, "MY_TOKEN": "abracadabra"}).expect(1)
    assert inbox.titles() == ["train.py keeps restarting", "train.py has failed"]
    assert "ValueError: bad batch 5" in inbox.messages[1]["message"]
    assert "not restarting" in inbox.messages[1]["message"]
    for secret in ("abracadabra", "sesame-42", SECRET):
        assert secret not in json.dumps(inbox.messages)
    assert SECRET not in all_that_was_written(work)


def test_a_receiver_that_hangs_holds_up_no_recovery(work, inbox):
    work.script("""
        if attempt() < 4:
            os._exit(3)
        ready()
    """)
    inbox.may_answer.clear()
    job = work.launch("--max-restarts=4", f"--notify={inbox.url}", "train.py")
    job.await_ready(1, attempt=4)
    job.until(inbox.titles, "the message")
    inbox.status = 500
    inbox.may_answer.set()
    assert job.expect(0).count("a message could not be sent") == 1
    assert inbox.titles() == ["train.py keeps restarting", "train.py has finished"]
    assert SECRET not in all_that_was_written(work)


def test_weights_that_are_not_finite_are_news_and_a_notice_is_not(work, inbox):
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        model = torch.nn.Linear(2, 2)
        model.weight.data.fill_(float("nan"))
        with Checkpointer("ckpt", {"model": model}) as checkpoints:
            checkpoints.save(1)
        sys.exit(75)
    """)
    work.launch(f"--notify={inbox.url}", "train.py").expect(75)
    assert inbox.titles() == ["train.py is not finite"]
    assert "model.weight" in inbox.messages[0]["message"]


@pytest.mark.parametrize("ending", ["fails", "loses its store"])
def test_a_job_of_many_nodes_sends_one_message(work, inbox, ending):
    work.script("""
        ready()
        await_mark("fail")
        assert rank() != 2
        idle()
    """)
    options = f"--notify={inbox.url}", "--stopped-exit-code=143"
    nodes = Cluster(work, "c10d", free_port()).nodes(3, *options)
    nodes[0].await_ready(3)
    if ending == "fails":
        work.write("fail", "")
        expect_all(nodes, 1)
    else:
        nodes[0].signal(signal.SIGKILL)
        expect_all(nodes[1:], 143)
        work.await_no_process()
    assert inbox.titles() == ["train.py has failed"]


def test_a_launch_that_cannot_begin_is_told_of(work, inbox):
    work.launch(f"--notify={inbox.url}", "missing.py").expect(2)
    assert "missing.py" in inbox.messages[0]["message"].partition("\n\n")[0]


@pytest.mark.parametrize(
    ("option", "words"),
    [
        (f"--notify=slak://{SECRET}", "Apprise does not know the form of URL 1"),
        ("--metrics-port=http", "takes a port or HOST:PORT"),
        ("--metrics-port=192.0.2.1:9400", "cannot listen on 192.0.2.1:9400"),
        ("--cloud-notices-url=127.0.0.1/latest", "takes http://HOST:PORT"),
        ("--stopped-exit-code=0", "from 1 to 255"),
    ],
)
def test_a_wrong_option_is_refused_before_the_script_starts(work, option, words):
    work.script("mark('started')")
    line = work.launch(option, "train.py").expect(2).splitlines()[-1]
    assert words in line
    assert SECRET not in line
    assert not (work / "started").exists()


def test_a_command_gets_each_event_in_order(work):
    work.script("sys.exit(3 * (attempt() == 0))")
    hook = "cat >> 'heard events'; sleep 1000 & exit 1"
    output = work.launch("--max-restarts=1", "--on-event", hook, "train.py").expect(0)
    (file,) = (work / "run" / "events").iterdir()
    assert (work / "heard events").read_text() == file.read_text()
    assert output.count("--on-event: the command exited 1") == 1
    work.await_no_process()


@pytest.mark.thorough
def test_a_command_that_hangs_holds_up_nothing_but_the_exit(work):
    work.script("sys.exit(3 * (attempt() == 0))")
    output = work.launch("--max-restarts=1", "--on-event=sleep 1000", "train.py").expect(0)
    assert "--on-event: waited 10 s for the last ones to be taken" in output
    work.await_no_process()


def test_metrics_follow_the_job_across_a_restart(work):
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with Checkpointer("ckpt", {"model": model}, overhead=0) as checkpoints:
            for step in range(checkpoints.restore() + 1, 21 + 10 * attempt()):
                time.sleep(0.02)
                optimizer.step()
                if step == 15:
                    checkpoints.save(step)
        await_mark(f"go-{attempt()}")
        sys.exit(attempt() == 0)
    """)
    port, opener = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape():
        with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=60) as reply:
            families = text_string_to_metric_families(reply.read().decode())
            return {each.name: each.value for family in families for each in family.samples}

    job = work.launch("--max-restarts=1", f"--metrics-port={port}", "train.py")
    job.await_output("logs are in")
    assert math.isnan(scrape()["resil_checkpoint_age_seconds"]) or work.events("save")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", port))
    job.until(lambda: scrape()["resil_step"] == 20, "the first steps")
    work.write("go-0", "")
    job.until(lambda: scrape()["resil_step"] == 30, "the last step")
    found = scrape()
    assert (found["resil_steps_total"], found["resil_restarts_total"]) == (35, 1)
    assert 0 < found["resil_goodput_ratio"] < 1
    assert found["resil_checkpoint_age_seconds"] > 0
    work.write("go-1", "")
    job.expect(0)


def test_with_a_store_only_an_upload_makes_the_checkpoint_younger():
    with ExitStack() as undo:
        metrics = Metrics(Endpoint("127.0.0.1", free_port()), Loop(undo), lambda: 0)
        undo.callback(metrics.close)

        def age_s():
            return list(metrics.collect())[-1].samples[0].value

        metrics.on_event(events.Save(0, 0, 1, "s3://bucket/run"))
        before_s = wait_until(lambda: age_s() > 0.05 and age_s(), "the upload to age")
        metrics.on_event(events.TrainerSaved(2, "/scratch/checkpoint-2"))
        assert age_s() >= before_s


def test_a_run_that_is_not_protected_is_told_of(work, inbox):
    work.script("pass")
    work.launch("--auto-resume", f"--notify={inbox.url}", "train.py").expect(0)
    assert inbox.titles() == ["train.py is not protected", "train.py has finished"]
    assert "no training loop" in inbox.messages[0]["message"]
