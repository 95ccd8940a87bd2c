"""Read the GPUs' use and errors from NVML. With no driver, there is nothing to report."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, Queue
from typing import Any, NamedTuple

_SAMPLE_S = 5.0
_EVENT_WAIT_S = 0.2
_MOST_ERRORS = 100
_CATCH_UP_S = 1.0
# After these, NVIDIA's catalogue asks for a reset or a reboot. A program's bug causes others.
_BROKEN_XIDS = {46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158}
_CONTAINED_XID = 94  # The GPU has retired the bad memory, and only the program must start again.


class GpuError(NamedTuple):
    uuid: str | None
    text: str
    is_fatal: bool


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
        self.uuids: dict[int, str] = {}
        self._errors: deque[GpuError] = deque(maxlen=_MOST_ERRORS)
        self._contained: set[int] = set()
        self._questions: Queue[threading.Event] = Queue()
        self._lost: set[int] = set()
        self._closed = threading.Event()
        self._started = False

    def start(self) -> None:
        if not self._started:
            self._started = True
            threading.Thread(target=self._run, name="resil-gpus", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def catch_up(self) -> None:
        """A worker can die of an error before the next look would have found that."""
        if self.uuids:
            answered = threading.Event()
            self._questions.put(answered)
            answered.wait(_CATCH_UP_S)

    def take_errors(self) -> list[GpuError]:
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
        self.uuids = {
            i: self._ask(i, nvml.nvmlDeviceGetUUID, handle) for i, handle in handles.items()
        }
        sample_at, asked = 0.0, None
        while not self._closed.is_set():
            self._read_events(events)
            if asked or time.monotonic() >= sample_at:
                sample_at = time.monotonic() + _SAMPLE_S
                self._sample(handles)
            if asked:
                asked.set()
            asked = None
            with suppress(Empty):
                asked = self._questions.get(timeout=_EVENT_WAIT_S)
        self._ask(None, nvml.nvmlEventSetFree, events)
        self._ask(None, nvml.nvmlShutdown)

    def _read_events(self, events: Any) -> None:
        nvml = self._nvml
        for _ in range(_MOST_ERRORS):
            if (event := self._ask(None, nvml.nvmlEventSetWait_v2, events, 0)) is None:
                return
            index = self._ask(None, nvml.nvmlDeviceGetIndex, event.device)
            if (xid := event.eventData) == _CONTAINED_XID:
                self._contained.add(index)
            self._record_error(index, f"reported Xid {xid}", is_fatal=xid in _BROKEN_XIDS)

    def _record_error(self, index: int, what: str, *, is_fatal: bool) -> None:
        self._errors.append(GpuError(self.uuids.get(index), f"GPU {index} {what}.", is_fatal))

    def _sample(self, handles: dict[int, Any]) -> None:
        nvml, gpus = self._nvml, []
        counter = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        before = {gpu.index: gpu.uncorrected_errors for gpu in self.latest}
        for index, handle in handles.items():
            rates = self._ask(index, nvml.nvmlDeviceGetUtilizationRates, handle)
            memory = self._ask(index, nvml.nvmlDeviceGetMemoryInfo, handle)
            errors = self._ask(index, nvml.nvmlDeviceGetTotalEccErrors, handle, *counter)
            if errors and (earlier := before.get(index)) is not None and errors > earlier:
                is_fatal = index not in self._contained
                self._record_error(
                    index, f"has had {errors} uncorrected memory errors", is_fatal=is_fatal
                )
            used, total = (memory.used, memory.total) if memory else (None, None)
            gpus.append(Gpu(index, rates.gpu if rates else None, used, total, errors))
        self.latest = gpus
        self._contained.clear()

    def _ask(self, index: int | None, call: Callable[..., Any], *arguments: object) -> Any:
        """Make an NVML call. The result is None if this GPU or its MIG mode does not support it."""
        try:
            return call(*arguments)
        except self._nvml.NVMLError as error:
            is_lost = getattr(error, "value", None) == self._nvml.NVML_ERROR_GPU_IS_LOST
            if is_lost and index is not None and index not in self._lost:
                self._lost.add(index)
                self._record_error(index, "has fallen off the bus", is_fatal=True)
            return None
