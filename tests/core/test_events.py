"""The typed events read and write the files of the first release."""

import json
import sys

import pytest

from harness import RELEASE, is_part_of
from resil.core import read_events
from resil.core.records import events
from resil.core.records.event_files import EventWriter, load_events, parse_event

# The release wrote these in its own tests. There is a line for each kind and set of fields.
LINES = (RELEASE / "events.jsonl").read_bytes().splitlines()
LINES += (RELEASE.parent / "added-events.jsonl").read_bytes().splitlines()


def test_the_sample_has_every_kind():
    kinds = {*events.Event.__subclasses__(), *events.AttemptEvent.__subclasses__()}
    assert {type(parse_event(line)) for line in LINES} == kinds - {events.AttemptEvent}


def test_every_stored_line_is_written_back_with_all_its_fields(tmp_path):
    writer = EventWriter(tmp_path, "test")
    for line in LINES:
        writer.write(parse_event(line))
    writer.close()
    written = [event | {"time": 0} for event in read_events(tmp_path)]
    assert is_part_of([json.loads(line) | {"time": 0} for line in LINES], written)


def test_text_that_is_not_utf8_comes_back(tmp_path):
    writer = EventWriter(tmp_path, "test")
    writer.write(events.Failure("no file \udc80"))
    writer.close()
    assert [event.cause for event in load_events(tmp_path, events.Failure)] == ["no file \udc80"]


@pytest.mark.parametrize(
    ("line", "event"),
    [
        (b'{"time": 1, "event": "of a later release", "a": 1}', events.Event(time=1)),
        (b'{"time": 1, "event": "steps", "steps": 2, "later": 3}', events.Steps(2, time=1)),
        (b'{"time": 1, "event": "steps", "steps": "many"}', None),
        (b'{"event": "steps", "steps": 2}', None),
        (b'{"time": 1, "eve', None),
        (b"[" * 100_000, None),
    ],
    ids=range(6),
)
def test_odd_lines(line, event):
    assert parse_event(line) == event


def test_a_worker_whose_python_lacks_msgspec_still_records(work):
    hide = "import sys; sys.modules['msgspec'] = None"
    work.write("site/sitecustomize.py", hide)
    python = work.write("python", f'#!/bin/sh\nPYTHONPATH=site exec {sys.executable} "$@"')
    python.chmod(0o755)
    work.script("""
        from resil.signals import DistributedSignalHandler
        assert sys.modules["msgspec"] is None
        with DistributedSignalHandler() as handler:
            handler.request_stop()
            handler.should_stop()
    """)
    work.launch("train.py", env={"PYTHON_EXEC": str(python)}).expect(75)
    assert [event["container"] for event in work.events("worker_agreed_stop")] == ["rank-0"]
