"""The Python API."""

import os
import signal
import threading

import psutil
import pytest

from resil.core import UsageError
from resil.launch import (
    ContainerStatus,
    Controller,
    Entrypoint,
    InMemoryMaster,
    LaunchOptions,
    RendezvousOptions,
)


class Pair(Controller):
    def build_job(self):
        self.join_job(workers=2)

    def build_pod(self):
        say = 'echo "$WHO in $POD_NAME, attempt $1 of $2"'
        self.add_container(
            ["sh", "-c", say, "-", str(self.job.attempt), str(self.job.world_size)],
            name="server",
            env={"WHO": "server"},
            log="custom/server.txt",
        )
        self.add_container(Entrypoint.module("this"))


def test_a_subclass_adds_its_own_containers_and_leaves_the_process_as_it_was(tmp_path):
    def state():
        me = psutil.Process()
        return signal.getsignal(signal.SIGTERM), me.num_fds(), me.children()

    before = state()
    controller = Pair(LaunchOptions(run_dir=tmp_path))
    assert controller.run() == 0
    said = f"server in {os.uname().nodename}, attempt 0 of 2\n"
    assert (tmp_path / "custom/server.txt").read_text() == said
    assert "Zen of Python" in (tmp_path / "container-1.log").read_text()
    assert state() == before


def test_a_controller_runs_in_a_thread(tmp_path):
    statuses = []
    thread = threading.Thread(
        target=lambda: statuses.append(Pair(LaunchOptions(run_dir=tmp_path)).run())
    )
    thread.start()
    thread.join(100)
    assert statuses == [0]


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda self: None, "no container"),
        (lambda self: self.add_container("echo hi"), "list of words"),
        (lambda self: self.add_container(["true"], name="../up"), "cannot name a container"),
        (lambda self: [self.add_container(["true"], name="a") for _ in "12"], "cannot name"),
    ],
)
def test_a_wrong_pod_starts_nothing(tmp_path, build, error):
    controller = type("Wrong", (Controller,), {"build_pod": build})
    with pytest.raises(UsageError, match=error):
        controller(LaunchOptions(run_dir=tmp_path / "run")).run()
    assert not (tmp_path / "run").exists()


def test_a_master_of_your_own_runs_each_attempt_and_displaces_the_rendezvous(tmp_path, caplog):
    calls = []

    class Noting(InMemoryMaster):
        def join(self, job_id, pod):
            calls.append("join")
            return super().join(job_id, pod)

        def share(self, job, ours):
            calls.append("share")
            remote = ContainerStatus(name="remote", returncode=3 * (not job.attempt), ended_at=1)
            return [*ours, remote]

    rendezvous = RendezvousOptions(endpoint="127.0.0.1:1", min_nodes=2, max_nodes=2)
    options = LaunchOptions(run_dir=tmp_path, max_restarts=1, rendezvous=rendezvous)
    assert Pair(options, master=Noting()).run() == 0
    assert calls == ["join", "share"] * 2
    assert "does not use the rendezvous options" in caplog.text


def test_a_subclass_hears_each_signal_and_decides_whether_it_stops_the_job(tmp_path):
    heard = []

    class Choosy(Controller):
        def build_pod(self):
            self.add_container(["sleep", "20"])

        def watch(self):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGTERM)
            super().watch()

        def signal_handler(self, sigint, frame):
            heard.append(sigint)
            if sigint == signal.SIGTERM:
                super().signal_handler(sigint, frame)

    assert Choosy(LaunchOptions(run_dir=tmp_path)).run() == 75
    assert heard == [signal.SIGINT, signal.SIGTERM]
