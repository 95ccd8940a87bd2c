import importlib
import json
import os
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resil.core import UsageError, parse_duration, read_events
from resil.core.ipc.remarks import optional_work
from resil.core.records.event_files import EventWriter
from resil.core.records.events import Steps
from resil.core.system.files import anonymous_file, replacing
from resil.launch._output.run_folder import RunFolder

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (30, 30),
        ("1.5", 1.5),
        ("250ms", 0.25),
        ("90m", 5400),
        (" 1H 30 min ", 5400),
        ("12:00:00", 43200),
        ("1-00:00:05", 86405),
        (timedelta(days=2), 172800),
    ],
)
def test_durations(value, seconds):
    assert parse_duration(value) == seconds


@pytest.mark.parametrize("value", ["", "m", "5x", "1:30", "-1", -1, "nan", float("inf"), "9" * 999])
def test_not_durations(value):
    with pytest.raises(UsageError, match="is not a duration"):
        parse_duration(value)


@given(st.text("0123456789.:-smhd e", max_size=30))
def test_any_text_is_a_duration_or_a_usage_error(text):
    try:
        assert parse_duration(text) >= 0
    except UsageError:
        assert text.strip() != "1s"


def test_a_failed_replacement_keeps_the_old_file_and_leaves_no_draft(tmp_path):
    target = tmp_path / "state"
    target.write_text("old")

    def fail_half_way():
        with replacing(target) as draft:
            draft.write_text("ne")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        fail_half_way()
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("state", "old")]


def test_events_of_several_writers_are_merged_and_a_cut_off_line_is_skipped(tmp_path):
    writers = [EventWriter(tmp_path, name) for name in "ab"]
    for number in range(4):
        writers[number % 2].write(Steps(number))
    for writer in writers:
        writer.close()
    with next(tmp_path.glob("events/a*")).open("a") as file:
        file.write('{"version": 1, "ti')
    assert [event["steps"] for event in read_events(tmp_path)] == [0, 1, 2, 3]


def test_a_stored_run_of_format_1_opens_whole():
    run = SAMPLES / "run-v1"
    stored = [
        json.loads(line) for file in run.glob("events/*") for line in file.read_text().splitlines()
    ]
    assert read_events(run) == sorted(stored, key=lambda event: event["time"])
    assert {"launch", "attempt", "start", "exit", "failure", "end"} <= {e["event"] for e in stored}
    assert RunFolder(run, None).run_id == stored[0]["run_id"]


PUBLIC = {
    "core": "ExitStatus NonFiniteError ResilError UsageError all_gather_item get_device "
    "log_metrics parse_duration read_events signature",
    "signals": "AgreementError DistributedSignalHandler all_gather_item get_device",
    "launch": "CollectiveController ConsoleHandler Container ContainerStatus Controller Entrypoint "
    "InMemoryMaster Job LaunchOptions Master OutputOptions Pod PodInfo live_stacks "
    "PSController RPCController RendezvousOptions ControllerBase ControllerMode Watcher",
    "timers": "FileTimerClient FileTimerRequest FileTimerServer configure expires heartbeat "
    "section",
    "checkpoint": "CheckpointError Checkpointer Epochs StoredCheckpoint export_checkpoint "
    "list_checkpoints",
    "slurm": "Sheep Shepherd SlurmConfig SlurmError SubmitRules Executor JobError JobFuture no_log",
    "drill": "",
    "report": "",
    "cli": "main",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_deliberate_and_typed(name):
    package = importlib.import_module(f"resil.{name}")
    assert sorted(package.__all__) == sorted(PUBLIC[name].split())
    assert all(getattr(package, each) for each in package.__all__)
    assert Path(package.__file__).with_name("py.typed").exists()


def test_a_python_without_memfd_create_keeps_its_files_in_memory(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(anonymous_file("snapshot"), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:snapshot")
        assert not os.get_inheritable(file.fileno())


def test_optional_work_says_once_what_is_lost_and_raises_when_strict(caplog, monkeypatch):
    monkeypatch.delenv("RESIL_STRICT", raising=False)
    for _ in range(2):
        with optional_work("there will be no chart"):
            raise KeyError("colour")
    assert caplog.messages == ["there will be no chart (KeyError: 'colour')"]
    monkeypatch.setenv("RESIL_STRICT", "1")
    with pytest.raises(KeyError), optional_work("there will be no chart"):
        raise KeyError("colour")
