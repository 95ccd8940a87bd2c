"""Watch one attempt, and bring it to an end: signal, wait, SIGKILL."""

import logging
import signal
import time
from collections.abc import Callable

from resil.core import ExitStatus, ResilError
from resil.core.text import format_duration
from resil.launch._agent.agent import Node
from resil.launch._policy.names import name_list
from resil.launch._policy.verdict import own_failures
from resil.launch._process.slot import Slot
from resil.launch._runtime import linux
from resil.launch._runtime.keeper import SWEEP_TIMEOUT_S

_log = logging.getLogger("resil.launch")

# A victim can fail while the culprit is still in its `finally` blocks.
CULPRIT_WAIT_S = 5.0
# Slurm signals the processes of a job one by one, and may reach a worker before the launcher.
_NOTICE_WAIT_S = 0.25
_GROUP_POLL_S = 0.05
LONGEST_KILL_S = 2 * SWEEP_TIMEOUT_S + 30


def watch(node: Node, grace_s: float) -> None:
    """Return when all containers have ended, one has failed, or the job must stop."""
    company = node.company

    def halted() -> bool:
        return bool(node.signals.request or company.stop)

    def wait(condition: Callable[[], object], timeout_s: float | None) -> bool:
        return node.loop.wait_for(lambda: condition() or halted() or node.all_ended, timeout_s)

    def troubled() -> bool:
        return any(status.went_wrong_at is not None for status in node.statuses)

    def some_stopped() -> bool:
        return any(status.returncode == ExitStatus.STOPPED for status in node.statuses)

    def only_services_run() -> bool:
        work = [status for status in node.statuses if not status.service]
        return bool(work) and not any(status.running for status in work)

    # Training takes as long as it takes.
    wait(lambda: troubled() or some_stopped() or only_services_run(), None)
    if only_services_run() and not troubled():
        if company.exists:  # other nodes may still need ours
            company.tell("stopped" if some_stopped() else "done")
            wait(troubled, None)
    # One rank has stopped of its own accord. The others may be saving, so no signal yet.
    elif not wait(lambda: troubled() or only_services_run(), grace_s):
        waited = format_duration(grace_s)
        node.signals.ask(signal.SIGTERM, f"a rank exited 75, and others still ran {waited} later")
    timed_out = any(status.is_victim and not status.lost_peer for status in node.statuses)
    if timed_out and not own_failures(node.statuses) and not halted():
        node.hangs.blame_whoever_kept_them_waiting()
    node.hangs.end()
    if company.exists and troubled():
        company.tell("failed" if own_failures(node.statuses) else "victim")
        wait(lambda: own_failures(node.statuses), CULPRIT_WAIT_S)
    elif any(status.lost_peer for status in node.statuses):
        wait(lambda: _culprit_is_known(node), min(grace_s, CULPRIT_WAIT_S))
    if own_failures(node.statuses):
        company.tell("failed")
    if any(status.returncode == -signal.SIGTERM for status in node.statuses):
        node.loop.wait_for(lambda: node.signals.request, _NOTICE_WAIT_S)


def stop(node: Node, grace_s: float) -> None:
    """Return when no container is running."""
    order = node.company.stop
    request = node.signals.request or (order.request if order else None)
    asked = [slot for slot in node.active if slot.status.running]
    _kill_those_who_cannot_save(node)
    for slot in asked:
        status = slot.status
        on_its_way_out = status.raised and not status.is_victim  # let its exit handlers run
        if not status.signals_sent and not on_its_way_out:
            _ask_to_stop(slot, request.signum if request else signal.SIGTERM)

    def settled() -> bool:
        _kill_those_who_cannot_save(node)
        return node.signals.hurry or node.all_ended

    deadline = time.monotonic() + grace_s
    in_time = node.loop.wait_for(settled, grace_s)
    # A shell dies at once, while the Python that it started is still saving.
    shells = [slot for slot in asked if not slot.is_python]
    while in_time and not node.signals.hurry and any(slot.group() for slot in shells):
        in_time = time.monotonic() < deadline
        node.loop.run_once(time.monotonic() + _GROUP_POLL_S)

    late = [s for s in asked if s.status.running or (s in shells and s.group())]
    if late and not in_time:
        names = name_list([slot.status.name for slot in late])
        _log.warning("waited %s (--grace) for %s; sending SIGKILL", format_duration(grace_s), names)
    for slot in late:
        slot.send_signal(signal.SIGKILL, whole_group=True)
    if not node.loop.wait_for(lambda: node.all_ended, SWEEP_TIMEOUT_S):
        names = name_list([status.name for status in node.statuses if status.running])
        raise ResilError(
            f"waited {SWEEP_TIMEOUT_S:g} s for {names} to die of SIGKILL; "
            "a driver or a file system on this machine is stuck"
        )


def _culprit_is_known(node: Node) -> bool:
    statuses = node.statuses
    return (
        bool(own_failures(statuses))
        or any(status.returncode == 0 for status in statuses)
        or all(status.went_wrong_at is not None for status in statuses)
    )


def _kill_those_who_cannot_save(node: Node) -> None:
    """With a rank lost they would take SIGTERM for a notice, and wait for that rank in vain."""
    statuses = node.statuses
    lost_elsewhere = node.company.stop and node.company.stop.failed
    if not (lost_elsewhere or any(s.went_wrong_at is not None or s.ended_by_us for s in statuses)):
        return
    for slot in node.active:
        status = slot.status
        unharmed = status.running and not status.raised
        if unharmed and status.needs_every_rank and signal.SIGKILL not in status.signals_sent:
            slot.send_signal(signal.SIGKILL, whole_group=True)


def _ask_to_stop(slot: Slot, wanted: int) -> None:
    status = slot.status
    listeners = [status.pid] if slot.is_python else slot.group()
    if status.handler_signals:  # it saves, even for Ctrl-C
        signum = wanted if wanted in status.handler_signals else status.handler_signals[0]
    elif wanted != signal.SIGABRT and any(linux.catches(pid, wanted) for pid in listeners):
        signum = wanted  # not SIGABRT, which only faulthandler catches, to dump core
    else:
        signum = signal.SIGTERM
    # A worker that handles the signal still needs its loader workers.
    handles_it = slot.is_python and linux.catches(status.pid, signum)
    slot.send_signal(signum, whole_group=not handles_it)
    slot.signal_quietly(signal.SIGCONT, whole_group=True)  # a stopped process cannot react
