"""The leader asks all nodes before it blames a rank, and does not wait for ever for an answer."""

import pytest
from msgspec.structs import replace

from resil.launch import LaunchOptions, RendezvousOptions
from resil.launch._policy.diagnosis import Concern, Observation
from resil.launch._policy.stacks import Stack
from resil.launch._rendezvous.leader import Leader
from resil.launch._rendezvous.messages import Decision, JobSpec, Member, NodeReport

ROSTER = tuple(Member(name, name, 1, "host", 1) for name in ("hung", "mute"))


def inspecting(**of_the_mute_node):
    """Return a leader that has the answer of one node, whose timer has expired."""
    rendezvous = RendezvousOptions(endpoint="store", min_nodes=2, max_nodes=2)
    leader = Leader("hung", LaunchOptions(rendezvous=rendezvous))
    spec = JobSpec({}, "id", "name")
    leader.adopt(Decision(number=1, leader="hung", spec=spec, phase="run", ending=True), ROSTER, 0)
    leader.on_report(alarmed := NodeReport(member=ROSTER[0], attempt=0, alarms=1))
    leader.on_report(NodeReport(member=ROSTER[1], attempt=0, **of_the_mute_node))
    leader.adopt(leader.propose(0), ROSTER, 0)
    concern = Concern(kind="timer", reason="a timer expired", container="rank-0")
    seen = Observation(concern=concern).with_stacks({"rank-0": Stack((("train.py", 1, "f"),))})
    leader.on_report(replace(alarmed, inspection=1, observation=seen))
    return leader


def test_a_node_that_has_finished_need_not_answer():
    decision = inspecting(progress="done", statuses=[]).propose(0)
    assert decision.diagnosis.culprit == "rank-0"


@pytest.mark.parametrize("state", [{}, {"progress": "victim", "statuses": []}], ids=str)
def test_any_other_node_is_awaited_but_not_for_ever(state):
    leader = inspecting(**state)
    assert leader.propose(0) is None
    assert leader.propose(4) is None
    decision = leader.propose(60)
    assert decision.diagnosis.culprit == "rank-0"
    assert decision.message == "waited 60 s for the stacks of mute (rank 1)"
