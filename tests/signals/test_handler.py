"""The handler in one process."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import wait_until
from resil.core import UsageError
from resil.signals import DistributedSignalHandler


def test_it_notes_the_signal_and_restores_the_earlier_handler():
    earlier = signal.getsignal(signal.SIGTERM)
    with DistributedSignalHandler() as handler:
        assert (handler.sig, handler.original_handler) == (signal.SIGTERM, earlier)
        assert (handler.should_stop(), handler.signals_received()) == (False, [False])
        signal.raise_signal(signal.SIGTERM)
        assert (handler.should_stop(), handler.signals_received()) == (True, [True])
        assert [handler.released, handler.release(), handler.release()] == [False, True, False]
        assert signal.getsignal(signal.SIGTERM) == earlier
    assert handler.released
    assert handler.should_stop()
    with handler:
        assert not handler.should_stop()


@pytest.mark.parametrize("sig", ["usr1", "SIGUSR1", 10, [signal.SIGTERM, "USR1"]])
def test_signals_by_name_or_number(sig):
    with DistributedSignalHandler(sig) as handler:
        signal.raise_signal(signal.SIGUSR1)
        assert handler.should_stop()


@pytest.mark.parametrize(
    ("sig", "error"), [("SIGKILL", "cannot be caught"), ("TREM", "not a signal"), ([], "no signal")]
)
def test_wrong_signals(sig, error):
    with pytest.raises(UsageError, match=error):
        DistributedSignalHandler(sig)


def test_entering_from_another_thread():
    with ThreadPoolExecutor() as pool, pytest.raises(RuntimeError, match="main thread"):
        pool.submit(DistributedSignalHandler().__enter__).result()


def test_deadline_and_request_stop():
    with DistributedSignalHandler(deadline="50ms") as handler:
        wait_until(handler.should_stop, "the deadline")
    with DistributedSignalHandler(deadline="1h") as handler, ThreadPoolExecutor() as pool:
        assert not handler.should_stop()
        pool.submit(handler.request_stop).result()
        assert handler.signals_received() == [True]
        assert handler.should_stop()


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_process_can_be_terminated_at_once():
    with DistributedSignalHandler() as handler:
        for _ in range(10):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            child.start()
            os.kill(child.pid, signal.SIGTERM)
            child.join(70)
            assert child.exitcode == -signal.SIGTERM
        assert not handler.should_stop()
