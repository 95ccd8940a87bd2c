"""Stand-ins for a machine with two GPUs: its driver, and a script's view of it."""

# It stands in for the driver behind the real module, so that a wrong name still fails.
DRIVER = """
import importlib.machinery, os, sys
from types import SimpleNamespace as Found

real = importlib.machinery.PathFinder.find_spec("pynvml", [p for p in sys.path if "-packages" in p])
exec(compile(open(real.origin).read(), real.origin, "exec"))

def _next_event(events, timeout_ms):
    name = "xid-" + os.environ.get("SLURMD_NODENAME", "here")
    if not os.path.exists(name):
        raise NVMLError(NVML_ERROR_TIMEOUT)
    index, xid = map(int, open(name).read().split())
    os.unlink(name)
    return Found(device=index, eventData=xid)

def _unsupported(handle, kind, counter):
    raise NVMLError(NVML_ERROR_NOT_SUPPORTED)

for _name, _call in {
    "nvmlInit": lambda: None,
    "nvmlShutdown": lambda: None,
    "nvmlDeviceGetCount": lambda: 2,
    "nvmlDeviceGetHandleByIndex": lambda index: index,
    "nvmlDeviceGetIndex": lambda handle: handle,
    "nvmlDeviceGetUUID": lambda handle: f"GPU-uuid{handle}",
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

# The script has put its model on GPU 1, and has never called `set_device`.
CUDA = """
import os, sys
from types import SimpleNamespace as Found
from kit import mark

def fail(index, xid, message="CUDA error"):
    sys.modules["torch.cuda"] = Found(
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 2,
        memory_reserved=lambda index: index * 10**9,
        get_device_properties=lambda index: Found(uuid=f"uuid{index}"),
    )
    mark("xid-" + os.environ.get("SLURMD_NODENAME", "here"), f"{index} {xid}")
    raise RuntimeError(message)
"""


def install(work):
    """Return the environment. A script can then call `gpu.fail`."""
    work.write("site/pynvml.py", DRIVER)
    work.write("gpu.py", CUDA)
    return {"PYTHONPATH": str(work / "site")}


def are_watched(events):
    return sum("gpus" in each for each in events)
