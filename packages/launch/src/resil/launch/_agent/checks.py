"""What a node runs apart from its attempts: init commands, health checks, a spare's imports."""

import logging
from dataclasses import replace

from resil.core.masking import mask_message
from resil.core.records import events
from resil.core.system.environment import RUN_DIR_VARIABLE
from resil.core.text import format_duration
from resil.launch._agent import supervision
from resil.launch._agent.agent import Agent
from resil.launch._policy.outcome import JobOver, Outcome, conclude
from resil.launch._policy.recovery import FailureHistory
from resil.launch._policy.root_cause import headline
from resil.launch._policy.verdict import judge, node_fault
from resil.launch._spec.entrypoint import Entrypoint
from resil.launch._spec.job import Container, Pod

_log = logging.getLogger("resil.launch")

_LIMIT_S = 300.0


def run_init_commands(agent: Agent, pod: Pod) -> None:
    """Raises JobOver if one of them fails or is stopped."""
    for container in pod.init_containers:
        agent.start([container], 0, "check")
        supervision.watch(agent)
        supervision.stop(agent)
        (status,) = agent.clean_up()
        verdict = judge([replace(status, host=agent.coordinator.host)], agent.notices.request)
        if verdict.outcome != "finished":
            outcome = conclude(
                replace(verdict, fault="init command"), FailureHistory(), agent.options
            )
            agent.coordinator.withdraw(outcome)
            raise JobOver(outcome)


def check_health(agent: Agent, pod: Pod) -> Outcome | None:
    """Run --health-check. If it fails, return what the recovery policy makes of that."""
    if not agent.options.health_check:
        return None
    container = Container(
        name="health-check",
        entrypoint=Entrypoint.command("sh", "-c", agent.options.health_check),
        env={"POD_NAME": pod.name, RUN_DIR_VARIABLE: str(agent.folder.path)},
        log=agent.folder.log_path(f"health-check{agent.folder.node_suffix}"),
    )
    agent.start([container], None, "check")
    waited = _finish(agent)
    (status,) = agent.clean_up()
    if agent.notices.request or agent.coordinator.has_ended() or status.returncode == 0:
        return None
    last_words = "".join(f": {line[:200]}" for line in status.log_tail[-1:])
    trouble = mask_message(headline(status) + last_words)
    trouble = f"{status.name} did not end within {waited}" if waited else trouble
    agent.recorder.write(events.Unfit(trouble))
    return conclude(node_fault("health check", trouble), FailureHistory(), agent.options)


def warm_up(agent: Agent, pod: Pod) -> None:
    """Run the imports of workers that have no rank yet, for the templates that they leave."""
    is_python = all(container.entrypoint.kind != "command" for container in pod.containers)
    if agent.options.restart_mode != "cold" and is_python:
        spares = [replace(c, name=f"spare-{i}", log=None) for i, c in enumerate(pod.containers)]
        agent.start(spares, None, "spare")
        if waited := _finish(agent):
            _log.warning("waited %s for the script's imports", waited)
        agent.clean_up()


def _finish(agent: Agent) -> str | None:
    """Let the containers run to their end. If the time runs out first, return how long that was."""
    workers, limit_s = agent.workers, agent.options.startup_timeout_s or _LIMIT_S
    in_time = agent.loop.wait_for(
        lambda: workers.all_ended or agent.notices.request or agent.coordinator.has_ended(), limit_s
    )
    workers.kill()
    supervision.stop(agent)
    return None if in_time else format_duration(limit_s)
