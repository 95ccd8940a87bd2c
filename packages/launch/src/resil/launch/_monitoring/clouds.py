"""Ask a cloud's metadata service whether it is about to take this machine away.

docs/guides/spot.md says what each cloud's warnings mean.
"""

from __future__ import annotations

import http.client
import json
import logging
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import NamedTuple

from resil.core.text import format_duration
from resil.launch._process.loop import Loop
from resil.launch._spec.options import LaunchOptions

_log = logging.getLogger("resil.launch")

POLL_S = 1.0
_FIRMWARE = Path("/sys/class/dmi/id")
_TIMEOUT_S = 2.0
_MOST_BYTES = 1 << 20
_FAILURES_TO_WARN = 3  # Each of the services refuses a request now and then.
_FAILURES = (OSError, http.client.HTTPException, ValueError, LookupError, TypeError)


class CloudWarning(NamedTuple):
    what: str
    left_s: float


class Cloud(ABC):
    name: str
    period_s: float  # A spot machine is warned this long before it goes.
    firmware: tuple[str, str]  # On this cloud's machines, that file matches that pattern.
    address = "169.254.169.254"
    advice = ""

    def __init__(self, options: LaunchOptions) -> None:
        url, self._grace_s = options.cloud_notices_url, options.grace_s
        self.period_s = options.cloud_notice_period_s or self.period_s
        self.address = url.removeprefix("http://").rstrip("/") if url else self.address

    @abstractmethod
    def warning(self) -> CloudWarning | None:
        """Raises one of `_FAILURES` if the service cannot tell."""

    def _ask(
        self, path: str, headers: dict[str, str], method: str = "GET", timeout_s: float = _TIMEOUT_S
    ) -> str:
        """Unlike urllib, http.client uses no proxy and follows no redirect."""
        with closing(http.client.HTTPConnection(self.address, timeout=timeout_s)) as connection:
            connection.request(method, path, headers=headers)
            reply = connection.getresponse()
            if reply.status != 200:
                kind = {401: PermissionError, 404: FileNotFoundError}.get(reply.status, OSError)
                raise kind(f"it answers {reply.status} for {path}")
            return reply.read(_MOST_BYTES).decode().strip()


class _Aws(Cloud):
    name, period_s, firmware = "AWS", 120.0, ("board_asset_tag", r"i-\w+")
    advice = ". In a container, the instance's metadata hop limit must be 2"
    _token = ""

    def warning(self) -> CloudWarning | None:
        if self._token:
            with suppress(PermissionError):  # The token has expired.
                return self._action()
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
        self._token = self._ask("/latest/api/token", lifetime, "PUT")
        return self._action()

    def _action(self) -> CloudWarning | None:
        path = "/latest/meta-data/spot/instance-action"
        with suppress(FileNotFoundError):
            notice = json.loads(self._ask(path, {"X-aws-ec2-metadata-token": self._token}))
            at = datetime.strptime(notice["time"], "%Y-%m-%dT%H:%M:%S%z")
            return CloudWarning(notice["action"], at.timestamp() - time.time())
        return None


class _Gcp(Cloud):
    name = "GCP"
    period_s = 30.0
    firmware = ("product_name", r"Google( Compute Engine)?")
    advice = ". GKE's Workload Identity may hide it from a pod, which then has only its SIGTERM"
    _MAINTENANCE_S = 3600.0

    def warning(self) -> CloudWarning | None:
        if self._value("preempted") == "TRUE":
            return CloudWarning("preempt", self.period_s)
        if self._value("maintenance-event") == "TERMINATE_ON_HOST_MAINTENANCE":
            return CloudWarning("stop", self._MAINTENANCE_S)
        return None

    def _value(self, key: str) -> str:
        return self._ask(f"/computeMetadata/v1/instance/{key}", {"Metadata-Flavor": "Google"})


class _Azure(Cloud):
    name, period_s = "Azure", 30.0
    firmware = ("chassis_asset_tag", "7783-7084-3265-9085-8269-3286-77")
    _NEAR_S = 900.0  # This is its usual notice for a reboot. Some are announced a week ahead.
    _machine = ""
    _has_told_of_a_far_one = False
    _timeout_s = 150.0  # The first request turns the service on, which can take two minutes.

    def warning(self) -> CloudWarning | None:
        header, name = {"Metadata": "true"}, "/metadata/instance/compute/name"
        self._machine = self._machine or self._ask(
            f"{name}?api-version=2021-02-01&format=text", header
        )
        path = "/metadata/scheduledevents?api-version=2020-07-01"
        events = json.loads(self._ask(path, header, timeout_s=self._timeout_s))["Events"]
        self._timeout_s = _TIMEOUT_S
        warnings = [
            CloudWarning(event["EventType"].lower(), _seconds_until(event["NotBefore"]))
            for event in events
            if self._machine in event["Resources"] and event["EventType"] != "Freeze"
        ]
        first = min(warnings, key=lambda warning: warning.left_s, default=None)
        if not first or first.left_s <= max(self._NEAR_S, self._grace_s):
            return first
        if not self._has_told_of_a_far_one:
            self._has_told_of_a_far_one, left = True, format_duration(first.left_s)
            _log.warning("Azure will %s this machine in %s; training goes on", first.what, left)
        return None


_CLOUDS: dict[str, type[Cloud]] = {"aws": _Aws, "gcp": _Gcp, "azure": _Azure}


def cloud_for(options: LaunchOptions) -> Cloud | None:
    """On a machine that is in no known cloud, no address is tried."""
    if options.cloud:
        return _CLOUDS[options.cloud](options)
    for kind in _CLOUDS.values():
        file, pattern = kind.firmware
        with suppress(OSError, ValueError):
            if re.fullmatch(pattern, (_FIRMWARE / file).read_text().strip()):
                return kind(options)
    _log.warning(
        "--cloud-notices has no effect, as this machine does not seem to be on AWS, GCP or Azure; "
        "if it is, name the cloud with --cloud"
    )
    return None


class Poller:
    """Its thread asks until there is a warning, and passes that to the loop."""

    def __init__(self, cloud: Cloud, loop: Loop, on_warning: Callable[[str, float], None]) -> None:
        self._cloud, self._loop, self._on_warning = cloud, loop, on_warning
        self._stopped, self._lock = threading.Event(), threading.Lock()
        threading.Thread(target=self._poll, name="resil-cloud", daemon=True).start()

    def stop(self) -> None:
        with self._lock:  # The thread must not touch the loop once that is closed.
            self._stopped.set()

    def _poll(self) -> None:
        cloud = self._cloud
        failures = 0
        has_warned = False
        due = time.monotonic()
        while not self._stopped.wait(due - time.monotonic()):
            due = time.monotonic() + POLL_S
            try:
                if warning := cloud.warning():
                    self._pass_on(warning)
                    return
                failures = 0
            except _FAILURES as error:
                failures += 1
                if failures >= _FAILURES_TO_WARN and not has_warned:
                    has_warned, reason = True, getattr(error, "strerror", None) or error
                    _log.warning(
                        "cannot ask %s for notices at %s (%s); none is heard until it answers%s",
                        *(cloud.name, cloud.address, reason, cloud.advice),
                    )

    def _pass_on(self, warning: CloudWarning) -> None:
        left_s = min(max(warning.left_s, 0), 86400)
        when = f"in {format_duration(round(left_s))}" if left_s >= 1 else "now"
        reason = f"{self._cloud.name} will {warning.what} this machine {when}"
        with self._lock:
            if not self._stopped.is_set():
                self._loop.call_from_thread(lambda: self._on_warning(reason, left_s))


def _seconds_until(date: str) -> float:
    """Azure leaves the date out once the event has begun."""
    return parsedate_to_datetime(date).timestamp() - time.time() if date else 0.0
