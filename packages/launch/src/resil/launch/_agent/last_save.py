"""Have the newest snapshots written to disk before their memory goes, and say what is lost."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Sequence
from contextlib import closing

from resil.core import ExitStatus
from resil.core.ipc.channel import Channel
from resil.core.records import events
from resil.core.text import counted, format_duration, short_path
from resil.launch._agent.agent import Agent
from resil.launch._policy.outcome import Outcome
from resil.launch._process.spawners import Spawner, SpawnError
from resil.launch._spec.job import Job
from resil.launch._spec.status import ContainerStatus

_log = logging.getLogger("resil.launch")


def save_snapshots(agent: Agent, job: Job, outcome: Outcome) -> None:
    """Every node of the last attempt calls this. A job that has finished saves what it likes."""
    memories, has_finished = agent.workers.memories, outcome.exit_status == ExitStatus.FINISHED
    wanted = (
        folder
        for memory in memories
        for folder in memory.files
        if memory.has_unsaved(folder)
        and (ledger := memory.ledger(folder))
        and (ledger.save_at_end or not has_finished)
    )
    if not (folders := sorted(set(wanted))):
        return
    if agent.notices.hurry:
        _log.warning("not saving the snapshot, because of the second Ctrl-C")
        return
    channel, theirs = Channel.pair()
    agent.workers.start_helper("last_save", theirs)
    os.close(theirs)
    with closing(Spawner("the process that writes it", channel, agent.loop)) as writer:
        for folder in folders:
            try:
                _save(agent, writer, folder, job, outcome)
            except SpawnError as error:
                _log.error("could not save the snapshot to %s: %s", short_path(folder), error)
                if not writer.last_reply:
                    return


def report_loss(agent: Agent, statuses: Sequence[ContainerStatus], *, was_stopped: bool) -> None:
    """`statuses` are those of the last attempt that got as far as a step."""
    memories = agent.workers.memories
    ledgers = [ledger for one in memories for ledger in map(one.ledger, one.files) if ledger]
    kept = max([0, *(ledger.saved_step for ledger in ledgers)])
    offered = [status.snapshot_step for status in statuses if status.snapshot_step is not None]
    made = max((status.steps for status in statuses), default=0)
    if offered:
        lost = max(offered) - kept
    elif ledgers:
        lost = made - max(ledger.steps_saved for ledger in ledgers)
    else:
        fine = (0, ExitStatus.STOPPED)
        was_ended = (
            status.returncode not in fine and not status.was_heard_below for status in statuses
        )
        if was_stopped and any(was_ended):
            work = f"up to {counted(made, 'step')}" if made else "all work since its last save"
            _log.warning(
                "the script was ended before it could stop by itself; %s may be lost", work
            )
        return
    if lost > 0:
        start = f"the checkpoint of step {kept}" if kept else "the start"
        work = counted(lost, "step")
        _log.warning("%s since %s could not be saved, and will be made again", work, start)


def _save(agent: Agent, writer: Spawner, folder: str, job: Job, outcome: Outcome) -> None:
    began, notices = time.monotonic(), agent.notices
    holders = {one: ledger for one in agent.workers.memories if (ledger := one.ledger(folder))}
    timeout_s = max(ledger.timeout_s for ledger in holders.values())
    for files in (memory.files[folder] for memory in holders):
        writer.ask("memory", [*files.values()], files=[*files])

    def limit() -> tuple[float, str]:
        """A notice may come while the save is under way."""
        if request := notices.request:
            return request.at + request.grace_or(agent.options.grace_s), "--grace"
        own = began + timeout_s, "timeout="
        return (agent.stop_by, "--grace") if agent.stop_by else own

    cause = outcome.failure and outcome.failure.cause
    is_suspect = bool(cause and cause.raised and not (cause.nonfinite or cause.has_refused))
    occasion = f"{agent.coordinator.meeting}-{job.attempt}"
    request = {"folder": folder, "is_suspect": is_suspect, "limit_s": max(limit()[0] - began, 0.1)}
    writer.ask("save", (), occasion=occasion, node=job.pod_rank, nodes=len(job.pods), **request)
    while not (writer.last_reply or writer.gone):
        if notices.hurry:
            raise SpawnError("a second Ctrl-C ended the wait")
        if time.monotonic() >= limit()[0]:
            waited = format_duration(time.monotonic() - began)
            raise SpawnError(f"waited {waited} for it to be written, and {limit()[1]} is up")
        agent.loop.run_once(limit()[0])
    if (step := writer.reply()["step"]) is not None:
        seconds = time.monotonic() - began
        agent.recorder.write(events.SnapshotSaved(step, seconds, folder, attempt=job.attempt))
        doubt = (
            "; it may hold the exception's cause, so all earlier ones stay" if is_suspect else ""
        )
        where = short_path(folder)
        _log.info("saved the snapshot of step %d as a checkpoint in %s%s", step, where, doubt)
