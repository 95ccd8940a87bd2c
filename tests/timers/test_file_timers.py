"""The client and the server, with real processes to kill."""

import json
import os
import signal
import stat
import threading
import time

import psutil
import pytest

from harness import BIN, wait_until
from resil.core import UsageError
from resil.timers import FileTimerClient, FileTimerRequest, FileTimerServer, _table, expires

FAR = 10**6


@pytest.fixture
def events():
    return []


@pytest.fixture
def server(work, events):
    server = FileTimerServer(work / "pipe", log_event=lambda *event: events.append(event))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def sleeper(work):
    started = []
    yield lambda: started.append(work.start("sleep", "999")) or started[-1]
    for each in started:
        each.process.kill()
        each.wait()


def timer(process, scope, after_s, signum=signal.SIGKILL):
    return FileTimerRequest(process.pid, scope, time.time() + after_s, signum)


def send(work, *parts):
    lines = (part if isinstance(part, str) else f"{part.to_json()}\n" for part in parts)
    (work / "pipe").write_text("".join(lines))


def names(events):
    return [name for name, _ in events]


def test_expires_kills_a_slow_block_and_spares_the_quick_ones(work, server, events):
    work.script(
        """
        from resil.timers import FileTimerClient, configure, expires
        @expires("1h")
        def recurse(depth):
            return depth and recurse(depth - 1)
        configure(FileTimerClient("pipe", signal.SIGTERM))
        recurse(1)
        with expires(0.05, "slow"):
            idle()
        """
    )
    work.python("train.py").expect(-signal.SIGTERM)
    server.stop()
    assert [
        (name, request and request.scope_id.rpartition("/")[2]) for name, request in events
    ] == [
        ("watchdog started", None),
        ("set timer", "train.py#3"),
        ("set timer", "train.py#3 (2)"),
        ("clear timer", "train.py#3 (2)"),
        ("clear timer", "train.py#3"),
        ("set timer", "slow"),
        ("timer expired", "slow"),
        ("kill worker process", "slow"),
        ("clear timer", "slow"),
        ("watchdog stopped", None),
    ]


def test_the_earliest_expired_timer_with_a_signal_decides(work, server, sleeper):
    process = sleeper()
    timers = [timer(process, "b", -1), timer(process, "report", -3, 0), timer(process, "far", FAR)]
    send(work, *timers, timer(process, "a", -2, signal.SIGUSR1))
    process.expect(-signal.SIGUSR1)
    assert server.get_expired_timers(time.time() + 2 * FAR) == {}


def test_a_timer_that_only_reports_leaves_a_later_one_set(work, server, sleeper, events):
    process = sleeper()
    send(work, timer(process, "warn", -1, 0), late := timer(process, "kill", FAR))
    wait_until(lambda: "timer expired" in names(events), "the report")
    assert server.get_expired_timers(late.expiration_time) == {process.pid: [late]}
    assert process.process.poll() is None


def test_a_release_that_is_waiting_in_the_pipe_is_read_before_a_kill(work, server, sleeper):
    healthy, hung = sleeper(), sleeper()
    release = FileTimerRequest(healthy.pid, "step", -1)
    send(work, timer(healthy, "step", -5), "half a li", release, "{}\n", timer(hung, "step", -1))
    hung.expect(-signal.SIGKILL)
    assert healthy.process.poll() is None
    assert server.skipped == 2


def test_forbidden_pids_gone_processes_and_failed_kills(work, server, sleeper, events, monkeypatch):
    gone, protected, hung = sleeper(), sleeper(), sleeper()
    gone.signal(signal.SIGKILL)
    gone.wait()
    real, failures = signal.pidfd_send_signal, [PermissionError(1, "Operation not permitted")]

    def fail_once(*args):
        if failures:
            raise failures.pop()
        real(*args)

    monkeypatch.setattr(signal, "pidfd_send_signal", fail_once)
    # With signal 0, so that a broken guard would show in the events and harm nothing.
    forbidden = [FileTimerRequest(pid, "x", 1.0, 0) for pid in (0, -1, os.getpid(), 2**40)]
    send(work, *forbidden, timer(gone, "x", -3, 0), timer(protected, "x", -2), timer(hung, "x", -1))
    hung.expect(-signal.SIGKILL)
    server.stop()
    assert server.skipped == 4
    outcomes = [(name, r.worker_pid) for name, r in events if name.startswith(("kill", "timer"))]
    assert outcomes == [
        ("kill failed", protected.pid),
        ("timer expired", protected.pid),
        ("timer expired", hung.pid),
        ("kill worker process", hung.pid),
    ]


@pytest.mark.parametrize("pidfd", ["", "del os.pidfd_open"])
def test_a_reused_pid_is_safe(work, pidfd):
    work.script(
        f"""
        import subprocess
        from resil.timers import FileTimerRequest, FileTimerServer
        {pidfd}
        server, first = FileTimerServer("pipe"), subprocess.Popen(["sleep", "999"])
        server.register_timers([FileTimerRequest(first.pid, "step", 1.0, signal.SIGKILL)])
        time.sleep(0.03)  # start times, the fallback, are counted in hundredths of a second
        first.kill(), first.wait()
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(first.pid - 1))
        second = subprocess.Popen(["sleep", "999"])
        assert second.pid == first.pid
        server.run_once()
        second.terminate()
        assert second.wait() == -signal.SIGTERM
        """
    )
    own_pids = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if work.start(*own_pids, "true").wait():
        pytest.skip("choosing a pid takes a pid namespace, which this system does not allow")
    work.start(*own_pids, BIN / "python", "train.py").expect(0)


def test_a_change_of_the_wall_clock_moves_no_deadline(work, server, sleeper, events, monkeypatch):
    healthy, hung = sleeper(), sleeper()
    server.register_timers([timer(healthy, "step", 1000)])
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 5000)
    send(work, timer(hung, "step", 0))
    hung.expect(-signal.SIGKILL)
    assert healthy.process.poll() is None


def test_the_table_is_bounded_and_makes_room_from_the_dead(sleeper, monkeypatch):
    monkeypatch.setattr(_table, "MOST_TIMERS", 3)
    server, first, second = FileTimerServer("unused", "a run id", 5, False), sleeper(), sleeper()
    server.register_timers([timer(first, str(scope % 5), FAR) for scope in range(5000)])
    assert (server.skipped, len(server._table._heap) < 1100) == (2000, True)
    first.signal(signal.SIGKILL)
    first.wait()
    server.register_timers([timer(second, "step", FAR)])
    assert list(server.get_expired_timers(time.time() + 2 * FAR)) == [second.pid]
    server.clear_timers({second.pid})
    assert server.get_expired_timers(time.time() + 2 * FAR) == {}


def test_an_idle_server_sleeps(work, server, sleeper, events):
    (thread,) = [each for each in threading.enumerate() if each.name == "resil-timers"]
    process = sleeper()
    send(work, timer(process, "step", 0.5))
    process.expect(-signal.SIGKILL)
    assert psutil.Process(thread.native_id).num_ctx_switches().voluntary < 25


def test_one_sided_fifo(work):
    client = FileTimerClient(work / "pipe")
    for prepare in (lambda: None, lambda: os.mkfifo(work / "pipe")):
        prepare()
        with pytest.raises(BrokenPipeError, match="no timer server is reading"):
            client.acquire("step", time.time() + 1)
    server = FileTimerServer(work / "pipe", run_id="newer torch", max_interval=FAR)
    server.start()  # over the stale pipe
    assert stat.filemode((work / "pipe").stat().st_mode) == "prw-------"
    server.stop()
    assert [file.name for file in work.path.glob("pipe*")] == []


def test_other_files_and_other_servers_are_left_alone(work, server):
    precious = work.write("precious", "data")
    with pytest.raises(UsageError, match="not a named pipe"):
        FileTimerServer(precious).start()
    with pytest.raises(BrokenPipeError, match="not a timer server's pipe"):
        FileTimerClient(precious).release("step")
    with pytest.raises(UsageError, match="another server is reading"):
        FileTimerServer(work / "pipe").start()
    precious.replace(work / "pipe")
    server.stop()
    assert (work / "pipe").read_text() == "data"


def test_wrong_requests(work, server, monkeypatch):
    client = FileTimerClient(work / "pipe")
    with pytest.raises(RuntimeError, match="shorten its scope"):
        client.acquire("é" * 1000, 1.0)
    with pytest.raises(UsageError, match="cannot expire at nan"):
        client.acquire("step", float("nan"))
    monkeypatch.delenv("TORCHELASTIC_TIMER_FILE", raising=False)
    with pytest.raises(RuntimeError, match="no timer client"), expires(-1):
        pass


def test_a_client_across_threads_forks_and_a_servers_restart(work, server, events):
    work.script(
        """
        from concurrent.futures import ThreadPoolExecutor
        from resil.timers import expires
        @expires("1h")
        def timed(_):
            pass
        with expires("1h", "outlasts the server"):
            ready()
            await_mark("restarted")
        child = os.fork()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(timed, range(4000)))
        child and os.wait()
        """
    )
    job = work.python("train.py", env={"TORCHELASTIC_TIMER_FILE": "pipe"})
    job.await_ready(1)
    server.stop()
    events.clear()
    server.start()
    work.write("restarted", "")
    job.expect(0)
    server.run_once()
    assert [names(events).count(name) for name in ("set timer", "clear timer")] == [8000, 8000]
    assert server.skipped == 0


def test_torchs_client_with_our_server(work, server):
    work.script(
        """
        from torch.distributed.elastic.timer import FileTimerClient, configure, expires
        configure(FileTimerClient("pipe"))
        with expires(0.05):
            idle()
        """
    )
    work.python("train.py").expect(-signal.SIGKILL)


def test_our_client_with_torchs_server(work):
    work.write(
        "server.py",
        """
        from kit import *
        from torch.distributed.elastic.timer import FileTimerServer
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # it passes the signal to itself as well
        FileTimerServer("pipe", "id", max_interval=0.01).start()
        await_mark("done")
        """,
    )
    work.script(
        """
        from resil.timers import FileTimerClient, expires
        client = FileTimerClient("pipe", signal.SIGUSR1)
        while True:
            try:
                with expires(0.05, client=client):
                    idle()
            except BrokenPipeError:
                time.sleep(0.05)  # until its thread has opened the pipe
        """
    )
    theirs = work.python("server.py")
    work.python("train.py").expect(-signal.SIGUSR1)
    work.write("done", "")
    theirs.wait()


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_the_timer_server_command(work, sleeper, signum):
    command = work.start(BIN / "resil", "timer-server", "pipe", "--json")
    command.await_output("watchdog started")
    refused = work.start(BIN / "resil", "timer-server", "pipe").expect(2)
    assert refused.startswith("resil: another server is reading")
    send(work, "garbage\n", timer(process := sleeper(), "step", 0))
    process.expect(-signal.SIGKILL)
    command.signal(signum)
    logged = [json.loads(line) for line in command.expect(0).splitlines() if line[0] == "{"]
    assert {"event": "kill worker process", "pid": process.pid}.items() <= logged[3].items()
    assert {"event": "watchdog stopped", "skipped": 1}.items() <= logged[-1].items()
    assert not (work / "pipe").exists()


def test_a_suspension_is_noticed_by_a_busy_server_too(work):
    work.script(
        """
        from resil.timers import expires
        for attempt in range(4):
            with expires(1.5):
                mark(f"inside-{attempt}")
                while not os.path.exists(f"go-{attempt}"):
                    with expires("1h"):
                        pass
        """
    )
    server = work.start(BIN / "resil", "timer-server", "pipe")
    server.await_output("watchdog started")
    job = work.python("train.py", env={"TORCHELASTIC_TIMER_FILE": "pipe"})
    server.await_output("set timer")  # It is busy from here on.
    for attempt in range(4):
        job.await_mark(f"inside-{attempt}")
        server.signal(signal.SIGSTOP), job.signal(signal.SIGSTOP)
        time.sleep(1.7)  # the fault itself
        server.signal(signal.SIGCONT), job.signal(signal.SIGCONT)
        work.write(f"go-{attempt}", "")
    status = job.wait()
    server.signal(signal.SIGTERM)
    assert (status, server.wait()) == (0, 0)


@pytest.mark.parametrize("suspended_s", [1.5, 3])
def test_time_spent_suspended_is_not_counted(work, sleeper, suspended_s):
    command = work.start(BIN / "resil", "timer-server", "pipe")
    command.await_output("watchdog started")
    process, began = sleeper(), time.monotonic()
    send(work, timer(process, "step", 2))
    command.await_output("set timer: pid")
    command.signal(signal.SIGSTOP)
    time.sleep(suspended_s)  # the fault itself
    command.signal(signal.SIGCONT)
    process.expect(-signal.SIGKILL)
    assert time.monotonic() - began > 2 + suspended_s - 0.1
    command.signal(signal.SIGTERM)
    command.expect(0)
