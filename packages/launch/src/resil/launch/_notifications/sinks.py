"""All who have asked to hear of this launch. What is not asked for is not imported."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from resil.core.masking import mask_message
from resil.core.records import events
from resil.launch._process.loop import Loop
from resil.launch._spec.addresses import metrics_endpoint
from resil.launch._spec.options import LaunchOptions

_TERMINATION_LOG = "/dev/termination-log"
_TERMINATION_BYTES = 4096  # Of a longer text, Kubernetes would keep the end.


class EventSinks:
    def __init__(self) -> None:
        self._listeners: list[Callable[[events.Event], None]] = []
        self._on_end: Callable[[int, str | None], None] = lambda status, cause: None

    def gather(
        self,
        options: LaunchOptions,
        loop: Loop,
        speaks_for_job: Callable[[], bool],
        count_steps: Callable[[], int],
        undo: ExitStack,
    ) -> None:
        if options.notify:
            from resil.launch._notifications.messages import Messenger

            messenger = undo.enter_context(closing(Messenger(options, speaks_for_job)))
            self._listeners.append(messenger.on_event)
            self._on_end = messenger.on_end
        if options.on_event:
            from resil.launch._notifications.hook import EventHook

            self._listeners.append(
                undo.enter_context(closing(EventHook(options.on_event))).on_event
            )
        if options.metrics_port is not None:
            from resil.launch._notifications.metrics import Metrics

            metrics = Metrics(metrics_endpoint(options.metrics_port), loop, count_steps)
            self._listeners.append(undo.enter_context(closing(metrics)).on_event)

    def on_event(self, event: events.Event) -> None:
        for listener in self._listeners:
            listener(event)

    def on_end(self, status: int, cause: str | None, remark: str = "") -> None:
        text = mask_message("\n".join(filter(None, [cause, remark])))
        # The file is there only in a pod, and is never made.
        with (
            suppress(OSError),
            open(os.open(_TERMINATION_LOG, os.O_WRONLY | os.O_TRUNC), "wb") as log,
        ):
            log.write(text.encode(errors="replace")[:_TERMINATION_BYTES])
        self._on_end(status, cause and text)
