"""What a coordinator may use of its own node. The agent passes these down."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from resil.launch._monitoring.hangs import HangWatch
from resil.launch._policy.outcome import Outcome
from resil.launch._policy.verdict import StopRequest
from resil.launch._process.workers import Workers
from resil.launch._spec.job import RunClaim


class StopRequests(Protocol):
    request: StopRequest | None
    hurry: bool


class LocalNode(NamedTuple):
    workers: Workers
    hangs: HangWatch
    check_health: Callable[[], Outcome | None]  # It returns an outcome if the node must leave.
    warm_up: Callable[[], None]
    run: RunClaim | None
