"""Watching the machine."""

import signal

# It stands in for the driver behind the real module, so that a wrong name still fails.
DRIVER = """
import importlib.machinery, os, sys
from types import SimpleNamespace as Found

real = importlib.machinery.PathFinder.find_spec("pynvml", [p for p in sys.path if "-packages" in p])
exec(compile(open(real.origin).read(), real.origin, "exec"))

def _next_event(events, timeout_ms):
    if not os.path.exists("break-gpu"):
        raise NVMLError(NVML_ERROR_TIMEOUT)
    os.unlink("break-gpu")
    return Found(device="handle", eventData=79)

def _unsupported(handle, kind, counter):
    raise NVMLError(NVML_ERROR_NOT_SUPPORTED)

for _name, _call in {
    "nvmlInit": lambda: None,
    "nvmlShutdown": lambda: None,
    "nvmlDeviceGetCount": lambda: 1,
    "nvmlDeviceGetHandleByIndex": lambda index: "handle",
    "nvmlDeviceGetIndex": lambda handle: 0,
    "nvmlEventSetCreate": lambda: "events",
    "nvmlEventSetFree": lambda events: None,
    "nvmlDeviceRegisterEvents": lambda handle, kinds, events: None,
    "nvmlEventSetWait_v2": _next_event,
    "nvmlDeviceGetUtilizationRates": lambda handle: Found(gpu=97),
    "nvmlDeviceGetMemoryInfo": lambda handle: Found(used=79 * 10**9, total=80 * 10**9),
    "nvmlDeviceGetTotalEccErrors": _unsupported,
}.items():
    assert _name in globals()
    globals()[_name] = _call
"""


def test_use_is_recorded_and_growth_explains_a_kill_and_no_gpu_is_silent(work):
    work.script("""
        await_mark("grow")
        ballast = b"x" * 200_000_000
        began = time.monotonic()
        while time.monotonic() < began + 2.5:  # two samples
            pass
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    job = work.launch("train.py")
    (usage,) = job.until(lambda: work.events("usage"), "a sample")
    work.write("grow", "")
    output = job.expect(128 + signal.SIGKILL)
    assert 1e6 < usage["workers"]["rank-0"]["memory"] < 1e8 < usage["memory_limit"]
    assert "gpus" not in usage
    assert " MB, and 2" in output
    assert "GPU" not in output


def test_gpus_are_recorded_and_their_errors_join_the_root_cause(work):
    work.write("site/pynvml.py", DRIVER)
    work.script('await_mark("fail")\nraise RuntimeError("CUDA out of memory")')
    work.write("break-gpu", "")
    job = work.launch("train.py", env={"PYTHONPATH": str(work / "site")})
    gpus = job.until(lambda: [e["gpus"] for e in work.events("usage") if "gpus" in e], "GPUs")[0]
    assert (gpus[0]["use"], gpus[0]["uncorrected_errors"]) == (97, None)
    job.until(lambda: work.events("gpu_error"), "the error")
    work.write("fail", "")
    assert "  GPU 0 reported Xid 79.\n  GPU 0 held 79 GB of 80 GB." in job.expect(1)


def test_a_failed_health_check_ends_a_job_on_one_node(work):
    work.script("mark('sick')\nsys.exit(3)")
    output = work.launch("--max-restarts=5", "--health-check=test ! -e sick", "train.py").expect(1)
    assert "health-check exited with status 1" in output
    assert len(work.events("attempt")) == 1


def test_a_health_check_has_a_time_limit(work):
    work.script("pass")
    job = work.launch("--startup-timeout=0.3", "--health-check=sleep 1000", "train.py")
    assert "health-check did not end within 0.3 s" in job.expect(1)


def test_growth_to_the_limit_is_named(work):
    """A lowered limit stands in for a full machine."""
    work.write(
        "site/sitecustomize.py",
        """
        import sys
        if "launch" in sys.orig_argv:
            from resil.core import memory as _memory
            _memory.tightest_memory = lambda: _memory.Memory(limit=250_000_000, available=1)
        """,
    )
    work.script("""
        await_mark("grow")
        ballast = b"x" * 200_000_000
        await_mark("die")
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    job = work.launch("train.py", env={"PYTHONPATH": str(work / "site")})
    job.until(lambda: work.events("usage"), "a sample")
    work.write("grow", "")
    job.until(lambda: work.events("usage")[-1]["workers"]["rank-0"]["memory"] > 2e8, "growth")
    work.write("die", "")
    assert "Host memory grew to the limit of 250 MB" in job.expect(128 + signal.SIGKILL)
