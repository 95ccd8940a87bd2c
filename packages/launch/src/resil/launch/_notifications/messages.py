"""Send the messages of `--notify` through Apprise."""

import logging
import os
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from resil.core import ExitStatus, UsageError
from resil.core.masking import mask_command, mask_message
from resil.core.records import events
from resil.core.text import format_duration
from resil.launch._notifications.outbox import Outbox
from resil.launch._spec.options import LaunchOptions

if TYPE_CHECKING:
    from apprise import Apprise

_RESTARTS, _WITHIN_S = 3, 3600.0  # This many in that time is "keeps restarting".
_REPEAT_S = 3600.0  # A trouble is told again only after this long.
_LONGEST_BODY = 3000


class _Message(NamedTuple):
    title: str
    body: str
    notify_type: str


class Messenger:
    def __init__(self, options: LaunchOptions, speaks_for_job: Callable[[], bool]) -> None:
        self._apprise, self._speaks_for_job = _apprise_for(options), speaks_for_job
        words = [options.entrypoint.target, *options.entrypoint.args] if options.entrypoint else []
        self._name = os.path.basename(words[0]) if words else "The job"
        self._footer = f"{mask_command(words)} on {socket.gethostname()}, in {os.getcwd()}"
        self._began = time.monotonic()
        self._restarted_at = deque[float](maxlen=_RESTARTS)
        self._told_at: dict[str, float] = {}
        self._failure: events.Failure | None = None
        self._outbox = Outbox("--notify", self._send)

    def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Nonfinite):
            self._notify(
                "is not finite", f"{event.problem} (--nonfinite {event.action}).", "warning"
            )
        elif isinstance(event, events.Unprotected):  # Only this node may know of it.
            self._notify("is not protected", event.problem, "warning", is_for_any_node=True)
        elif isinstance(event, events.Failure):
            self._failure = event
        elif isinstance(event, events.Attempt) and (failure := self._failure):
            self._failure, times = None, self._restarted_at
            times.append(time.monotonic())
            if len(times) == _RESTARTS and (span_s := times[-1] - times[0]) <= _WITHIN_S:
                count = f"It has restarted {_RESTARTS} times in {format_duration(span_s)}."
                self._notify("keeps restarting", f"{count}\n{failure.details}", "warning")

    def on_end(self, status: int, cause: str | None) -> None:
        """A job that was stopped is no news: it was asked for, or the job will go on."""
        took = format_duration(round(time.monotonic() - self._began))
        if cause:
            self._notify("has failed", f"It exited {status} after {took}.\n{cause}", "failure")
        elif status == ExitStatus.FINISHED:
            self._notify("has finished", f"This launch took {took}.", "success")

    def close(self) -> None:
        self._outbox.close()

    def _notify(self, news: str, text: str, kind: str, *, is_for_any_node: bool = False) -> None:
        now, may_speak = time.monotonic(), is_for_any_node or self._speaks_for_job()
        if may_speak and now - self._told_at.get(news, -_REPEAT_S) >= _REPEAT_S:
            self._told_at[news] = now
            body = f"{mask_message(text)[:_LONGEST_BODY]}\n\n{self._footer[:_LONGEST_BODY]}"
            self._outbox.put(_Message(f"{self._name} {news}", body, kind))

    def _send(self, message: _Message) -> str | None:
        # Being told that it is text makes Apprise escape it for services that take markup.
        if self._apprise.notify(**message._asdict(), body_format="text"):
            return None
        return "a message could not be sent; try the URL with apprise -vv -b test URL"


def _apprise_for(options: LaunchOptions) -> "Apprise":
    try:
        import apprise
    except ImportError:
        raise UsageError("--notify needs an extra: pip install 'resil[notify]'") from None
    logging.getLogger("apprise").propagate = False  # Its lines quote the URLs, which are secrets.
    # Its asynchronous mode would use an executor, whose threads hold up the exit.
    services = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False))
    for number, url in enumerate(options.notify, 1):
        if not services.add(url):
            raise UsageError(
                f"--notify: Apprise does not know the form of URL {number}; it takes such as "
                "slack://A/B/C, mailto://user:password@host or json://host/path"
            )
    return services
