"""Watch one attempt, and bring it to an end with a signal, a wait, and then SIGKILL."""

import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from resil.core import ExitStatus, ResilError
from resil.core.system import proc
from resil.core.system.environment import slurm_step
from resil.core.text import format_duration
from resil.launch._agent.agent import Agent
from resil.launch._helpers.reaper import SWEEP_TIMEOUT_S
from resil.launch._monitoring.stack_sampler import take_stacks
from resil.launch._policy.names import name_list
from resil.launch._policy.outcome import CULPRIT_WAIT_S
from resil.launch._policy.stacks import Stack
from resil.launch._policy.verdict import own_failures
from resil.launch._process.slot import Slot

_log = logging.getLogger("resil.launch")

# Slurm signals the processes of a job one by one, and may reach a worker before the launcher.
_NOTICE_WAIT_S = 0.25
_GROUP_POLL_S = 0.05
_LOOK_GAP_S = 0.5
_LAST_SAVES_SHARE = 1 / 3  # Workers that do not react leave this much of the grace for a last save.
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "busybox"}


def watch(agent: Agent) -> None:
    """Return when all containers have ended, one has failed, or the job must stop."""
    coordinator, workers, grace_s = agent.coordinator, agent.workers, agent.options.grace_s

    def halted() -> bool:
        return bool(agent.notices.request or coordinator.stop)

    def wait(condition: Callable[[], object], timeout_s: float | None) -> bool:
        return agent.loop.wait_for(lambda: condition() or halted() or workers.all_ended, timeout_s)

    def troubled() -> bool:
        return any(status.went_wrong_at is not None for status in workers.statuses)

    def failed() -> bool:
        return bool(own_failures(workers.statuses))

    def some_stopped() -> bool:
        return any(status.returncode == ExitStatus.STOPPED for status in workers.statuses)

    def only_services_run() -> bool:
        work = [status for status in workers.statuses if not status.service]
        return bool(work) and not any(status.running for status in work)

    def has_turned() -> bool:
        return troubled() or some_stopped() or only_services_run()

    # Training takes as long as it takes.
    wait(lambda: has_turned() or workers.standby_is_due, None)
    if not (has_turned() or halted() or workers.all_ended):
        workers.start_standby()
        wait(has_turned, None)
    if only_services_run() and not troubled():
        coordinator.report("stopped" if some_stopped() else "done")
        wait(troubled, None)  # Our services run on until the workers of all nodes are done.
    # One rank has stopped of its own accord. The others may be saving, so they get no signal yet.
    elif not wait(lambda: troubled() or only_services_run(), grace_s):
        waited = format_duration(grace_s)
        agent.notices.ask(signal.SIGTERM, f"a rank exited 75, and others still ran {waited} later")
    timed_out = any(status.is_victim and not status.lost_peer for status in workers.statuses)
    if timed_out and not failed() and not halted():
        agent.hangs.blame_whoever_kept_them_waiting()
    agent.hangs.end()
    if any(status.lost_peer for status in workers.statuses):
        wait(lambda: _culprit_is_known(agent), min(grace_s, CULPRIT_WAIT_S))
    if troubled() and not failed():
        coordinator.report("victim")
        wait(failed, CULPRIT_WAIT_S)
    if failed():
        coordinator.report("failed")
    if any(status.exit_status == 128 + signal.SIGTERM for status in workers.statuses):
        agent.loop.wait_for(lambda: agent.notices.request, _NOTICE_WAIT_S)


def stop(agent: Agent) -> None:
    """Return when no container is running."""
    workers, notices, grace_s = agent.workers, agent.notices, agent.options.grace_s
    request = notices.request or (agent.coordinator.stop and agent.coordinator.stop.request)
    grace_s = request.grace_or(grace_s) if request else grace_s
    asked, listeners = workers.running, list[int]()
    heard = _signal_sent_to_all(agent)
    _kill_those_who_cannot_save(agent)
    for slot in asked:
        on_its_way_out = slot.status.raised and not slot.status.is_victim
        if not slot.status.signals_sent and not on_its_way_out:  # Its exit handlers should run.
            signum = request.signum if request else signal.SIGTERM
            _ask_to_stop(slot, signum, heard, listeners if request else [])

    def lingers(slot: Slot) -> bool:
        """A wrapper dies at once, while the Python that it started is still saving."""
        return slot.status.running or (not slot.is_python and bool(slot.group()))

    def wait(until: float) -> bool:
        def settled() -> bool:
            _kill_those_who_cannot_save(agent)
            return notices.hurry or workers.all_ended

        in_time = agent.loop.wait_for(settled, until - time.monotonic())
        while in_time and not notices.hurry:
            if not any(map(lingers, asked)) and not any(map(proc.is_alive, listeners)):
                break
            in_time = time.monotonic() < until
            agent.loop.run_once(time.monotonic() + _GROUP_POLL_S)
        return in_time

    began, stacks = time.monotonic(), dict[str, Stack]()
    deadline = began + grace_s
    agent.stop_by = deadline if request else None
    patience_s, waited_s = grace_s * (1 - _LAST_SAVES_SHARE), 0.0
    while waited_s < grace_s:
        later_s = time.monotonic() - began + _LOOK_GAP_S
        waited_s = min(later_s, patience_s if waited_s < patience_s else grace_s)
        if wait(began + waited_s):
            break
        # Workers that were saving at first may have failed at it since.
        if request and patience_s <= waited_s < grace_s and _can_save_for_them(agent):
            names = name_list([slot.status.name for slot in asked if lingers(slot)] or ["the job"])
            waited = format_duration(waited_s)
            _log.warning(
                "waited %s for %s; the rest of --grace is for saving a snapshot", waited, names
            )
            listeners.clear()
            for slot in asked:
                slot.kill()
            break
        stacks = _kill_those_who_wait_in_vain(agent, stacks)
    in_time = wait(deadline)
    late = list(filter(lingers, asked))
    if late and not in_time:
        names = name_list([slot.status.name for slot in late])
        _log.warning("waited %s (--grace) for %s; sending SIGKILL", format_duration(grace_s), names)
    for slot in late:
        slot.send_signal(signal.SIGKILL, whole_group=True)
    if not agent.loop.wait_for(lambda: workers.all_ended, SWEEP_TIMEOUT_S):
        names = name_list([slot.status.name for slot in workers.running])
        raise ResilError(
            f"waited {SWEEP_TIMEOUT_S:g} s for {names} to die of SIGKILL; "
            "a driver or a file system on this machine is stuck"
        )


def _signal_sent_to_all(agent: Agent) -> int | None:
    """Slurm, unless it tracks by cgroup, and systemd signal the workers as well as the launcher."""
    if not (request := agent.notices.request):
        return None
    was_sent = partial(agent.workers.reaper.was_sent, request.signum)
    would_count = any(not slot.status.handler_signals for slot in agent.workers.running)
    if would_count and slurm_step():  # resil's own handler does not mind a second notice.
        while not was_sent() and time.monotonic() < request.at + _NOTICE_WAIT_S:
            agent.loop.run_once(time.monotonic() + _GROUP_POLL_S)
    return request.signum if was_sent() else None


def _culprit_is_known(agent: Agent) -> bool:
    """A rank that has finished early is a culprit too, whether it ran here or on another node."""
    statuses = agent.workers.statuses
    has_finished = agent.coordinator.ending or any(status.returncode == 0 for status in statuses)
    all_went_wrong = all(status.went_wrong_at is not None for status in statuses)
    return bool(own_failures(statuses)) or has_finished or all_went_wrong


def _kill_those_who_cannot_save(agent: Agent) -> None:
    """With a rank lost, they would take SIGTERM for a notice and wait for that rank in vain."""
    if _has_lost_a_rank(agent):
        for slot in agent.workers.running:
            status = slot.status
            is_waiting = status.needs_every_rank and not status.raised
            if is_waiting and signal.SIGKILL not in status.signals_sent:
                slot.kill()


def _kill_those_who_wait_in_vain(agent: Agent, earlier: dict[str, Stack]) -> dict[str, Stack]:
    """NCCL does not notice a lost rank, and no handler runs while it waits. Returns the stacks."""
    stacks = take_stacks(agent.workers.running) if _has_lost_a_rank(agent) else {}
    for slot in agent.workers.running:
        stack = stacks.get(slot.status.name)
        if stack and stack.in_collective and stack == earlier.get(slot.status.name):
            slot.kill()
    return stacks


def _has_lost_a_rank(agent: Agent) -> bool:
    lost_here = any(s.went_wrong_at is not None or s.ended_by_us for s in agent.workers.statuses)
    return lost_here or bool(agent.coordinator.stop and agent.coordinator.stop.failed)


def _can_save_for_them(agent: Agent) -> bool:
    """Whether there is a snapshot to write, and the workers are not already saving."""
    running = [slot for slot in agent.workers.running if not slot.status.raised]
    sections = (slot.counters.read().section for slot in running)
    is_saving = any(section and section.name == "save" for section in sections)
    if is_saving or any(slot.is_stopping for slot in running):
        return False
    return any(
        memory.has_unsaved(folder) for memory in agent.workers.memories for folder in memory.files
    )


def _ask_to_stop(slot: Slot, wanted: int, heard: int | None, listeners: list[int]) -> None:
    """Add to `listeners` the processes below the container's own that will handle the signal."""
    status = slot.status
    members = [status.pid] if slot.is_python else slot.group()
    if status.handler_signals:  # resil's handler makes the script save, even for Ctrl-C.
        signum = wanted if wanted in status.handler_signals else status.handler_signals[0]
    elif wanted != signal.SIGABRT and any(proc.catches(pid, wanted) for pid in members):
        signum = wanted  # SIGABRT is left out, as only faulthandler catches it, to dump core.
    else:
        signum = signal.SIGTERM
    shells, catchers = _who_handles(status.pid, signum)
    if status.handler_signals and status.handler_pid:
        catchers = [status.handler_pid]
    listeners += [pid for pid in catchers if pid != status.pid]
    # If the worker has made steps itself, what catches the signal below it is only a loader.
    status.was_heard_below = bool(set(catchers) - {status.pid}) and not slot.counters.steps
    if signum == heard and catchers and not status.handler_signals:
        slot.record_signal(signum)  # Many a script takes a second one as an order to quit at once.
    elif not catchers or (slot.is_python and status.pid not in catchers):
        slot.send_signal(signum, whole_group=True)
    else:  # What handles the signal still needs the others, such as its loader workers or a `tee`.
        slot.record_signal(signum)
        for pid in shells + catchers:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signum)
    slot.signal_quietly(signal.SIGCONT, whole_group=True)  # A stopped process cannot react.


def _who_handles(pid: int, signum: int) -> tuple[list[int], list[int]]:
    """Return the topmost processes that catch the signal, and the shells on the way to them.

    A wrapper such as `uv run` passes the signal on, so those below it must not get it twice. A
    shell does not, even with a trap, and it gets the signal so that it runs no further command.
    """
    is_shell = proc.program(pid) in _SHELLS
    if not is_shell and proc.catches(pid, signum):
        return [], [pid]
    below = [_who_handles(child, signum) for child in proc.children(pid)]
    shells = [shell for found, _ in below for shell in found]
    catchers = [catcher for _, found in below for catcher in found]
    if is_shell and catchers:
        shells.insert(0, pid)
    return shells, catchers
