"""What a node runs apart from its attempts: init commands, health checks, a spare's imports."""

import logging
import signal
from collections.abc import Sequence
from dataclasses import replace

from resil.core.text import format_duration
from resil.launch._agent import supervision
from resil.launch._agent.agent import Node
from resil.launch._output.secrets import mask_message
from resil.launch._policy.root_cause import headline
from resil.launch._policy.verdict import Verdict, judge
from resil.launch._spec.job import Container
from resil.launch._spec.options import LaunchOptions

_log = logging.getLogger("resil.launch")

_LIMIT_S = 300.0


def run_init(node: Node, container: Container, options: LaunchOptions) -> Verdict:
    node.start([container], 0, purpose="init")
    supervision.watch(node, options.grace_s)
    supervision.stop(node, options.grace_s)
    return judge(node.clean_up(), node.signals.request)


def check_health(node: Node, container: Container, options: LaunchOptions) -> str | None:
    """What is wrong with this node, if anything is."""
    node.start([container], None, purpose="init")
    in_time = _finish(node, options)
    (status,) = node.clean_up()
    if node.signals.request or node.company.has_ended or status.returncode == 0:
        return None
    if not in_time:
        return f"{status.name} did not end within {format_duration(_limit_s(options))}"
    last_words = "".join(f": {line[:200]}" for line in status.log_tail[-1:])
    return mask_message(headline(status) + last_words)


def warm_up(node: Node, containers: Sequence[Container], options: LaunchOptions) -> None:
    """Run the imports of workers that have no rank yet, for the templates that they leave."""
    if options.restart_mode == "cold" or any(c.entrypoint.kind == "command" for c in containers):
        return
    spares = [replace(each, name=f"spare-{i}", log=None) for i, each in enumerate(containers)]
    node.start(spares, None, purpose="standby")
    if not _finish(node, options):
        _log.warning("waited %s for the script's imports", format_duration(_limit_s(options)))
    node.clean_up()


def _limit_s(options: LaunchOptions) -> float:
    return options.startup_timeout_s or _LIMIT_S


def _finish(node: Node, options: LaunchOptions) -> bool:
    """False if the time ran out."""
    in_time = node.loop.wait_for(
        lambda: node.all_ended or node.signals.request or node.company.has_ended, _limit_s(options)
    )
    for slot in node.active:
        if slot.status.running:
            slot.send_signal(signal.SIGKILL, whole_group=True)
    supervision.stop(node, options.grace_s)
    return in_time
