"""Nodes of the first release and of this code can read each other's messages."""

import json

import pytest

from harness import RELEASE, is_part_of
from resil.launch._rendezvous import messages
from resil.launch._rendezvous.messages import Decision, NodeReport


@pytest.mark.parametrize(("line", "kind"), [(0, NodeReport), (1, Decision)])
def test_every_field_keeps_its_name(line, kind):
    text = (RELEASE / "messages.jsonl").read_text().splitlines()[line]
    assert is_part_of(json.loads(text), json.loads(messages.encode(messages.decode(text, kind))))
