"""Serve the metrics of `--metrics-port`. They count from the start of this launcher."""

import math
import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from resil.core import UsageError
from resil.core.records import events
from resil.core.text import is_url
from resil.launch._process.loop import Loop
from resil.launch._spec.addresses import Endpoint

_SAMPLE_S = 1.0


class Metrics:
    """The main loop keeps the numbers, and the server's threads only read them."""

    def __init__(self, endpoint: Endpoint, loop: Loop, count_steps: Callable[[], int]) -> None:
        """`count_steps` gives the steps of the running attempt."""
        self._loop, self._count_steps = loop, count_steps
        self._began = self._stepped_at = time.monotonic()
        self._step = self._made = self._in_attempt = self._restarts = 0
        self._training_s = self._step_s = 0.0
        self._restored: int | None = None
        self._saved_at: float | None = None
        self._is_training = self._has_begun = self._has_a_store = False
        (registry := CollectorRegistry()).register(self)
        try:
            self._server, _ = start_http_server(endpoint.port, endpoint.host, registry)
        except OSError as error:
            problem = f"--metrics-port: cannot listen on {endpoint} ({error.strerror})"
            raise UsageError(f"{problem}; name another port") from None
        loop.after(_SAMPLE_S, self._tick)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def on_event(self, event: events.Event) -> None:
        match event:
            case events.Attempt():
                self._restarts, self._has_begun = self._restarts + self._has_begun, True
                self._in_attempt, self._is_training, self._restored = 0, False, None
            case events.Restore():
                self._restored = event.step
            case events.FirstStep():
                start = event.from_step if isinstance(event.from_step, int) else self._step
                start = start if self._restored is None else self._restored
                self._deduct(max(self._step - start, 0) * self._step_s)  # Those are redone.
                self._step = start
                self._is_training = True
                self._stepped_at = time.monotonic()
            case events.Steps(is_last=True):
                self._advance(event.steps)
            case events.Exit():
                self._is_training = False
            case events.Save() | events.SnapshotSaved() | events.TrainerSaved():
                is_in_store = is_url(event.path)
                self._has_a_store |= is_in_store
                if is_in_store or not self._has_a_store:  # A framework's own save is then local.
                    self._saved_at = time.monotonic()
                self._deduct(event.blocked_s if isinstance(event, events.Save) else 0)

    def collect(self) -> Iterator[Metric]:
        now = time.monotonic()
        goodput = min(self._training_s / (now - self._began), 1)
        age_s = math.nan if self._saved_at is None else now - self._saved_at
        yield GaugeMetricFamily("resil_step", "The step that training has reached.", self._step)
        yield CounterMetricFamily("resil_steps", "Steps made, with those redone.", self._made)
        yield CounterMetricFamily("resil_restarts", "Attempts after the first.", self._restarts)
        yield GaugeMetricFamily("resil_goodput_ratio", "The share of time in kept steps.", goodput)
        yield GaugeMetricFamily("resil_checkpoint_age_seconds", "The time since a save.", age_s)

    def _deduct(self, seconds: float) -> None:
        """The first steps may have been over before the launcher began to count their time."""
        self._training_s = max(self._training_s - seconds, 0)

    def _tick(self) -> None:
        self._loop.after(_SAMPLE_S, self._tick)
        if self._is_training:
            self._advance(self._count_steps())

    def _advance(self, steps: int) -> None:
        """Time counts as training only once a step has ended it, so that of a hang never does."""
        if self._is_training and (new := steps - self._in_attempt) > 0:
            now = time.monotonic()
            self._training_s += now - self._stepped_at
            self._step_s, self._stepped_at = (now - self._stepped_at) / new, now
            self._in_attempt = steps
            self._step += new
            self._made += new
