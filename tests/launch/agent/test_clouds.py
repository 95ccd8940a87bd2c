"""Cloud notices, from a mock that the test starts on loopback.

Mock and launcher run together in a network namespace that has loopback alone, so that not even a
bug in resil could reach a real metadata service.
"""

import json
import signal
import sys
from pathlib import Path

import pytest

from cluster import free_port
from harness import BIN, ISOLATED

pytestmark = pytest.mark.usefixtures("namespaces")

MOCK = Path(__file__).parents[2] / "fake_cloud.py"
LISTENING = """
    def on_notice(*_):
        mark("heard")
        if "DEAF" not in os.environ:
            sys.exit(75)
    signal.signal(signal.SIGTERM, on_notice)
    ready()
    idle()
"""


def with_mock(work, *command, env=None):
    """The mock listens on port 1338, and acts on the file `cloud.json`."""
    env = {"http_proxy": "http://127.0.0.1:9", "no_proxy": "", **(env or {})}
    return work.start(*ISOLATED, sys.executable, MOCK, *command, env=env)


@pytest.fixture(autouse=True)
def _the_mock_ends_too(work):
    yield
    work.await_no_process()


def launch(work, cloud, *options, port=1338, env=None):
    work.script(LISTENING)
    asking = "--cloud-notices", f"--cloud={cloud}", f"--cloud-notices-url=http://127.0.0.1:{port}"
    command = BIN / "resil", "launch", "--run-dir=run", *asking, *options, "train.py"
    return with_mock(work, *command, env=env)


def tell(work, **state):
    work.write("cloud.draft", json.dumps(state)).replace(work / "cloud.json")


def await_polls(job, work, count):
    def made():
        return len((work / "polls").read_text()) if (work / "polls").exists() else 0

    wanted = made() + count
    job.until(lambda: made() >= wanted, "more polls")


@pytest.mark.parametrize(
    ("cloud", "harmless", "warning", "words"),
    [
        ("aws", {"tokens": 2}, {"action": "terminate", "in": 120}, "AWS will terminate this"),
        (
            "gcp",
            {"maintenance": "MIGRATE_ON_HOST_MAINTENANCE"},
            {"preempted": "TRUE"},
            "within 28 s",
        ),
        ("gcp", {}, {"maintenance": "TERMINATE_ON_HOST_MAINTENANCE"}, "GCP will stop this"),
        (
            "azure",
            {"events": [["Preempt", "another-vm", 30], ["Freeze", "our-vm", 900]]},
            {"events": [["Reboot", "our-vm", 900], ["Preempt", "our-vm", None]]},
            "Azure will preempt this machine now: stopping the job within 5 s",
        ),
    ],
)
def test_a_warning_becomes_a_notice(work, cloud, harmless, warning, words):
    job = launch(work, cloud)
    job.await_ready(1)
    tell(work, **harmless)
    await_polls(job, work, 2)
    assert not work.events("notice")
    tell(work, **harmless | warning)
    output = job.expect(75)
    assert words in output
    assert "cannot ask" not in output
    assert (work / "heard").exists()


def test_the_grace_is_the_time_that_is_left(work):
    job = launch(work, "aws", "--grace=1h", env={"DEAF": "1"})
    job.await_ready(1)
    tell(work, action="hibernate", **{"in": 0})
    job.wait()
    assert "waited 5 s (--grace) for rank 0; sending SIGKILL" in job.output


def test_an_event_that_is_days_away_stops_the_job_only_when_it_is_near(work):
    tell(work, events=[["Redeploy", "our-vm", 7 * 86400]])
    job = launch(work, "azure")
    job.await_ready(1)
    await_polls(job, work, 2)
    assert not work.events("notice")
    tell(work, events=[["Redeploy", "our-vm", 899]])
    assert job.expect(75).count("this machine in 168.0 h; training goes on") == 1


def test_gcp_may_give_a_longer_notice(work):
    job = launch(work, "gcp", "--cloud-notice-period=90s")
    job.await_ready(1)
    tell(work, preempted="TRUE")
    assert "in 90 s: stopping the job within 88 s" in job.expect(75)


def test_a_service_that_fails_gives_one_warning_and_is_still_asked(work):
    tell(work, broken=True)
    job = launch(work, "gcp")
    job.await_output("cannot ask GCP for notices at 127.0.0.1:1338 (it answers 503")
    await_polls(job, work, 2)
    tell(work, preempted="TRUE")
    assert job.expect(75).count("cannot ask") == 1


def test_so_does_one_that_is_not_there(work):
    job = launch(work, "aws", port=1339)
    job.await_output("(Connection refused)")
    job.await_ready(1)
    job.signal(signal.SIGTERM)
    job.expect(75)


def test_nothing_is_asked_unless_the_user_says_so(work):
    work.script("pass")
    options = "--cloud=gcp", "--cloud-notices-url=http://127.0.0.1:1338"
    output = with_mock(work, BIN / "resil", "launch", *options, "train.py").expect(0)
    assert "--cloud has no effect: it is for --cloud-notices" in output
    assert not (work / "polls").exists()


@pytest.mark.parametrize(
    ("file", "text", "name"),
    [
        ("board_asset_tag", "i-0af01c0123456789a", "AWS"),
        ("product_name", "Google Compute Engine", "GCP"),
        ("chassis_asset_tag", "7783-7084-3265-9085-8269-3286-77", "Azure"),
        ("product_name", "A laptop", None),
    ],
)
def test_the_firmware_names_the_cloud(work, monkeypatch, file, text, name):
    """This makes no request."""
    from resil.launch import LaunchOptions
    from resil.launch._monitoring import clouds

    monkeypatch.setattr(clouds, "_FIRMWARE", work.write(file, f"{text}\n").parent)
    cloud = clouds.cloud_for(LaunchOptions(cloud_notices_url="http://127.0.0.1:1338"))
    assert (cloud and cloud.name) == name


def test_in_an_elastic_job_only_that_node_leaves(work):
    work.script("""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))
        ready()
        if attempt() == 0:
            idle()
        mark("size", os.environ["WORLD_SIZE"])
    """)
    node = f"{BIN}/resil launch --nnodes=1:2 --master=127.0.0.1:{free_port()} --rdzv-conf=is_host"
    asking = "--cloud-notices --cloud=gcp --cloud-notices-url=http://127.0.0.1:1338"
    both = f"({node}=0 {asking} train.py; echo $? >spot) & {node}=1 train.py && wait"
    job = with_mock(work, "sh", "-c", both)
    job.await_ready(2)
    tell(work, preempted="TRUE")
    assert "stopping the workers within 28 s" in job.expect(0)
    assert [(work / name).read_text() for name in ("spot", "size")] == ["75\n", "1"]
