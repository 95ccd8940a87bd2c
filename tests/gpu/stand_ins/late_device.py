"""Stand in for a GPU that is two steps behind the script, and count resil's reads that would wait.

On a real GPU, only the counting is in force. Call `end_step` after each step.
"""

import sys
import time
import warnings
from types import SimpleNamespace

import torch
from torch.utils.weak import WeakIdKeyDictionary

import resil.resume
import resil.resume._training.tracker  # All else must have got the real `own_gpu` by now.
from resil.core.system import gpu
from resil.resume._checks import trace

resil.resume.ignore(sys.modules[__name__])
device = SimpleNamespace(queued=1, done=0, is_stuck=False, kernel_error=None, nccl_error="SUCCESS")
blocking_reads = []
_on_the_host = WeakIdKeyDictionary()


def end_step():
    device.done = max(device.done, device.queued - 2)
    device.queued += 1


class Event:
    def __init__(self, **options):
        self._step = device.queued

    def query(self):
        if device.kernel_error:
            raise torch.AcceleratorError(device.kernel_error)
        return self._step <= device.done

    def synchronize(self):
        blocking_reads.append("synchronize")
        while device.is_stuck:
            time.sleep(0.01)
        device.done, device.queued = device.queued, device.queued + 1
        self.query()

    def elapsed_time(self, other):
        return 1.0


def _counted(name, plain):
    def call(tensor, *args, **kwargs):
        result, caller = plain(tensor, *args, **kwargs), sys._getframe(1)
        if kwargs.get("non_blocking"):
            _on_the_host[result] = True
        elif name != "to" or args[:1] == ("cpu",):
            is_ours = caller.f_globals["__name__"].startswith("resil.")
            if is_ours and tensor not in _on_the_host:
                blocking_reads.append(f"{name} in {caller.f_code.co_name}")
        return result

    return call


def count_reads():
    if torch.cuda.device_count():
        warnings.simplefilter("always")
        warnings.showwarning = lambda text, _, file, line, *rest: blocking_reads.append(
            (file, line)
        )
        torch.cuda.set_sync_debug_mode("warn")
        return
    for name in ("to", "cpu", "item", "tolist", "numpy", "equal", "__bool__", "__float__"):
        setattr(torch.Tensor, name, _counted(name, getattr(torch.Tensor, name)))


if not torch.cuda.device_count():
    backend = SimpleNamespace(get_error=lambda: SimpleNamespace(name=device.nccl_error))
    gpu.own_gpu, gpu._nccl_backends = lambda: 0, lambda: [backend]
    torch.cuda.Event = Event
    torch.cuda.current_stream = lambda index: SimpleNamespace(record_event=lambda event: event)
    trace._is_on_a_gpu = lambda weights: True
    trace.kind_of_machine, trace._has_halves = lambda: False, lambda loss: True
