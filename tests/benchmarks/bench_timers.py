"""resil's timers beside torch's, each server in a process of its own, and hang detection."""

import multiprocessing
import os
import signal
import tempfile
import time
import timeit
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from bench_launch import Run
from torch.distributed.elastic import timer as theirs

from resil import timers as ours

FORK = multiprocessing.get_context("fork")
SIGNAL = signal.SIGUSR1
BURST = 20_000
HANG_TIMEOUT_S = 2


def serve(library, path, options, received, up):
    signal.signal(SIGNAL, signal.SIG_IGN)  # torch's server also signals itself

    class Counting(library.FileTimerServer):
        def register_timers(self, requests):  # torch's has no event for a new timer
            received.value += len(requests)
            super().register_timers(requests)

    def count(event, request):
        received.value += event == "set timer"

    Counting(path, "bench", log_event=count, **options).start()
    up.set()
    signal.pause()


@contextmanager
def server(library, **options):
    with tempfile.TemporaryDirectory() as folder:
        path, received, up = f"{folder}/pipe", FORK.RawValue("q"), FORK.Event()
        process = FORK.Process(target=serve, args=(library, path, options, received, up))
        process.start()
        assert up.wait(30)
        theirs.FileTimerClient(path).release("wait until it reads")
        try:
            yield path, received
        finally:
            process.kill()
            process.join()


def hold_timers(path, count, done):
    client = ours.FileTimerClient(path, 0)
    for scope in range(count):
        try:
            client.acquire(str(scope), time.time() + 3600)
        except BrokenPipeError:
            break
    done.set()
    signal.pause()


def lateness(library, samples, **options):
    with server(library, **options) as (path, received):
        holder = FORK.Process(target=hold_timers, args=(path, 10_000, done := FORK.Event()))
        holder.start()
        assert done.wait(300)
        client, late = library.FileTimerClient(path, SIGNAL), []
        time.sleep(2)  # for the pipe to empty
        for _ in range(samples):
            deadline = time.time() + 0.05
            client.acquire("measured", deadline)
            assert signal.sigtimedwait([SIGNAL], 60)
            late.append(time.time() - deadline)
        assert received.value >= 10_000
        holder.kill()
        holder.join()
    return f"{median(late) * 1000:.1f} ms"


def burst(library):
    with server(library) as (path, received):
        client, refused = theirs.FileTimerClient(path, 0), 0
        for scope in range(BURST):
            try:
                client.acquire(str(scope), time.time() + 3600)
            except OSError:
                refused += 1
        deadline = time.monotonic() + 15
        while received.value < BURST - refused and time.monotonic() < deadline:
            time.sleep(0.05)
        return f"{refused} refused, {max(BURST - refused - received.value, 0)} lost"


def client_costs():
    """Both against our server, as torch's could not keep up."""
    costs = {ours: [], theirs: []}
    with server(ours) as (path, _):
        for _ in range(15):
            for library, results in costs.items():
                client = library.FileTimerClient(path)

                def pair(client=client):
                    client.acquire("step", time.time() + 3600)
                    client.release("step")

                results.append(timeit.timeit(pair, number=1000) * 1000)
                time.sleep(0.05)
    mine, torchs = median(costs[ours]), median(costs[theirs])
    return f"{mine:.1f} µs ({torchs / mine:.1f} times quicker)", f"{torchs:.1f} µs"


def heartbeat_cost():
    with Run("resil", "--hang-timeout=1m", script=Path(__file__).name) as run:
        return f"{run.both_report('heartbeat')[0][1] * 1e6:.2f} µs"


def hang_recovery():
    beyond = []
    for _ in range(5):  # Each try is a new job, as repeated kills raise the limit.
        with Run("resil", f"--hang-timeout={HANG_TIMEOUT_S}") as run:
            run.first_step()
            run.both_report("step_time")
            hung_at = time.monotonic()
            os.kill(run.pids[1], signal.SIGSTOP)
            beyond.append(run.first_step() - hung_at - HANG_TIMEOUT_S)
    return f"the timeout plus {median(beyond):.2f} s (at worst {max(beyond):.2f} s)"


def rows():
    signal.pthread_sigmask(signal.SIG_BLOCK, [SIGNAL])
    yield "Measure", "resil", "torch"
    slow, tuned = lateness(theirs, 2), lateness(theirs, 20, max_interval=0.1)
    torchs = f"{slow}; {tuned} with max_interval=0.1"
    yield "Deadline to signal, with 10,000 timers set", lateness(ours, 100), torchs
    yield f"A burst of {BURST:,} from torch's client", burst(ours), burst(theirs)
    yield "Acquire and release", *client_costs()
    yield "One heartbeat", heartbeat_cost(), ""
    yield "A hang, to the next step", hang_recovery(), "not detected"


if __name__ == "__main__":  # as a worker, for `heartbeat_cost`
    import socket

    cost = median(timeit.repeat(ours.heartbeat, number=100_000, repeat=15)) / 100_000
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as reports:
        reports.sendto(
            f"heartbeat {os.environ['RANK']} 0 {cost}".encode(), os.environ["BENCH_SOCKET"]
        )
