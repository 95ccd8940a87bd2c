"""Read the GPUs' use and errors from NVML. With no driver, there is nothing to report."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

_SAMPLE_S = 5.0
_EVENT_WAIT_S = 0.2
_MOST_ERRORS = 100


class Gpu(NamedTuple):
    index: int  # type: ignore[assignment]  # NVML's, as nvidia-smi shows it
    use: int | None  # This is in per cent.
    memory: int | None
    memory_limit: int | None
    uncorrected_errors: int | None


class GpuWatch:
    """It works in a thread of its own, because a call to a sick GPU can block for minutes."""

    def __init__(self) -> None:
        self.latest: list[Gpu] = []
        self._errors: deque[str] = deque(maxlen=_MOST_ERRORS)
        self._lost: set[int] = set()
        self._closed = threading.Event()
        self._started = False

    def start(self) -> None:
        if not self._started:
            self._started = True
            threading.Thread(target=self._run, name="resil-gpus", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def take_errors(self) -> list[str]:
        return [self._errors.popleft() for _ in range(len(self._errors))]

    def _run(self) -> None:
        import pynvml

        self._nvml = nvml = pynvml
        try:
            nvml.nvmlInit()
            count, events = nvml.nvmlDeviceGetCount(), nvml.nvmlEventSetCreate()
        except nvml.NVMLError:
            return
        found = {i: self._ask(i, nvml.nvmlDeviceGetHandleByIndex, i) for i in range(count)}
        handles = {index: handle for index, handle in found.items() if handle is not None}
        xid = nvml.nvmlEventTypeXidCriticalError
        for index, handle in handles.items():
            self._ask(index, nvml.nvmlDeviceRegisterEvents, handle, xid, events)
        while not self._closed.is_set():
            self._sample(handles)
            for _ in range(int(_SAMPLE_S / _EVENT_WAIT_S)):
                self._read_events(events)
                if self._closed.wait(_EVENT_WAIT_S):
                    break
        self._ask(None, nvml.nvmlEventSetFree, events)
        self._ask(None, nvml.nvmlShutdown)

    def _read_events(self, events: Any) -> None:
        nvml = self._nvml
        for _ in range(_MOST_ERRORS):
            if (event := self._ask(None, nvml.nvmlEventSetWait_v2, events, 0)) is None:
                return
            index = self._ask(None, nvml.nvmlDeviceGetIndex, event.device)
            self._errors.append(f"GPU {index} reported Xid {event.eventData}.")

    def _sample(self, handles: dict[int, Any]) -> None:
        nvml, gpus = self._nvml, []
        counter = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        before = {gpu.index: gpu.uncorrected_errors for gpu in self.latest}
        for index, handle in handles.items():
            rates = self._ask(index, nvml.nvmlDeviceGetUtilizationRates, handle)
            memory = self._ask(index, nvml.nvmlDeviceGetMemoryInfo, handle)
            errors = self._ask(index, nvml.nvmlDeviceGetTotalEccErrors, handle, *counter)
            if errors and (earlier := before.get(index)) is not None and errors > earlier:
                self._errors.append(f"GPU {index} has had {errors} uncorrected memory errors.")
            used, total = (memory.used, memory.total) if memory else (None, None)
            gpus.append(Gpu(index, rates.gpu if rates else None, used, total, errors))
        self.latest = gpus

    def _ask(self, index: int | None, call: Callable[..., Any], *arguments: object) -> Any:
        """Make an NVML call. The result is None if this GPU or its MIG mode does not support it."""
        try:
            return call(*arguments)
        except self._nvml.NVMLError as error:
            is_lost = getattr(error, "value", None) == self._nvml.NVML_ERROR_GPU_IS_LOST
            if is_lost and index is not None and index not in self._lost:
                self._lost.add(index)
                self._errors.append(f"GPU {index} has fallen off the bus.")
            return None
