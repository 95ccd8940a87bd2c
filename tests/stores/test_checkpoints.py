"""The Checkpointer on a real S3 server, in this process."""

import json
import shutil
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
import torch
from torch.distributed import checkpoint as dcp

from harness import BIN, wait_until
from resil.checkpoint import Checkpointer, CheckpointError, list_checkpoints
from resil.checkpoint._disk.in_store import StoreDirectory
from resil.core import ResilError, UsageError
from resil.core.storage.stores import location, names_in, requests, write_whole
from resil.core.storage.stores.connection import Connection
from resil.core.system.environment import STATE_DIR_VARIABLE
from store import KEY, SECRET, SERVERS

system = pytest.mark.system
SAMPLE = Path(__file__).parents[1] / "samples" / "checkpoint-v2-in-a-store"


@pytest.fixture(autouse=True)
def _small_files_and_quick_probes(monkeypatch):
    monkeypatch.setattr(StoreDirectory, "file_bytes", 100_000)
    monkeypatch.setattr(requests, "_PROBE_GAP_S", 0.1)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")


class Job:
    """Each is a job of its own, as if in another process."""

    def __init__(self, url, **options):
        self.wide = torch.zeros(2, 40_000)  # Even one row is too large for a file.
        self.state = {"wide": self.wide, "plain": {"name": "x"}}
        self.checkpoints = Checkpointer(url, self.state, **options)

    def restore(self, step=None):
        step = self.checkpoints.restore(step)
        assert torch.equal(self.wide, values(step))
        return step

    def save(self, *steps, wait=True):
        for step in steps:
            self.wide.copy_(values(step))
            self.checkpoints.save(step)
        if wait:
            self.checkpoints.wait()


def values(step):
    return torch.arange(80_000.0).reshape(2, -1) * step


def run(url, *steps, **options):
    job = Job(url, **options)
    with job.checkpoints:
        step = job.restore()
        job.save(*steps)
    return step


def as_another_process(monkeypatch):
    monkeypatch.setattr("resil.checkpoint._disk.in_store._open_here", set())


@system
def test_it_is_saved_pruned_and_restored(bucket):
    assert run(f"{bucket.url}/run/", 1, 2, 3, 3, keep=2) == 0
    assert bucket.steps() == [2, 3]
    assert run(f"{bucket.url}//run") == 3
    newest = list_checkpoints(f"{bucket.url}/run")[-1]
    assert (newest.damage(verify=True), newest.world_size) == (None, 1)
    assert max(bucket.files.sizes([f"{bucket.name}/{k}" for k in bucket.objects()])) < 105_000


@system
def test_stock_torch_and_the_command_read_it(work, bucket):
    run(f"{bucket.url}/run", 4)
    state = {"wide": torch.zeros(2, 40_000)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.load(state, checkpoint_id=str(list_checkpoints(f"{bucket.url}/run")[0].path))
    assert torch.equal(state["wide"], values(4))
    command = BIN / "resil", "checkpoints", f"{bucket.url}/run"
    assert "verified" in work.start(*command, "--verify").expect(0)
    work.start(*command, "--export=out.pt").expect(0)
    assert torch.equal(torch.load(work / "out.pt")["wide"], values(4))


@pytest.mark.parametrize("protocol", ["", "local://"])
def test_the_stored_sample_opens_as_a_url_and_as_a_copy_on_disk(tmp_path, protocol):
    shutil.copytree(SAMPLE, tmp_path / "run")
    assert run(f"{protocol}{tmp_path}/run", 8, keep=1) == 7
    assert [each.step for each in list_checkpoints(tmp_path / "run")] == [8]


@system
def test_damage_is_found_as_the_files_arrive(bucket, caplog):
    run(bucket.url, 1, 2)
    for step in (2, 1):
        key = [key for key in bucket.objects() if key.startswith(f"step-00000{step}")][3]
        data = bytearray(bucket.files.cat_file(f"{bucket.name}/{key}"))
        data[len(data) // 2] ^= 1
        bucket.files.pipe_file(f"{bucket.name}/{key}", bytes(data))
        if step == 2:
            assert run(bucket.url) == 1
            assert f"{key} fails its checksum" in caplog.text
    with pytest.raises(CheckpointError, match=r"no checkpoint .* can be read"):
        run(bucket.url)


@system
def test_going_back_sets_later_steps_aside_and_keeps_them(bucket):
    run(bucket.url, 1, 5)
    job = Job(bucket.url, keep=1)
    with job.checkpoints:
        job.restore(1)
        job.save(2, 3)
    assert bucket.steps() == [3]
    assert sum(key.startswith("step-000005") for key in bucket.objects()) > 3


@system
def test_a_replaced_job_leaves_its_successor_alone(bucket, monkeypatch):
    old, reader, new = (Job(bucket.url, keep=1) for _ in range(3))
    old.restore()
    old.save(1)
    as_another_process(monkeypatch)
    with reader.checkpoints:
        assert reader.restore() == 1
    old.save(2)  # One that only reads has taken nothing over.
    with new.checkpoints:
        new.restore()
        new.save(3)
    before = bucket.objects()
    for step in (3, 9):
        with pytest.raises(CheckpointError, match="a later job has taken over"):
            old.save(step)
    old.checkpoints.close()
    assert bucket.objects() == before


@system
@pytest.mark.parametrize("held", ["__0_1.distcp", "resil.json"])
def test_one_that_is_replaced_during_a_save_commits_and_deletes_nothing(bucket, monkeypatch, held):
    monkeypatch.setattr(requests, "_SILENCE_S", 400)
    old, new, go_on = Job(bucket.url, keep=1), Job(bucket.url, keep=1), threading.Event()
    old.restore()
    old.save(1)

    def hold(line):
        if line.startswith("PUT") and "step-000009" in line and line.endswith(held):
            waiting.append(line)
            go_on.wait(400)

    waiting, bucket.proxy.fault = [], hold
    old.save(9, wait=False)
    wait_until(lambda: waiting, "the upload")
    as_another_process(monkeypatch)
    with new.checkpoints:
        assert new.restore() == 1
        new.save(2)
    go_on.set()
    with pytest.raises(CheckpointError, match="a later job has taken over"):
        old.checkpoints.close()
    assert bucket.steps() == [2]


@system
@pytest.mark.parametrize("fault", ["refuse", "drop", "overload", "forbid"])
def test_an_outage_delays_saves_and_the_newest_arrives(bucket, caplog, monkeypatch, fault):
    job = Job(bucket.url, keep=9)
    with job.checkpoints:
        job.restore()
        job.save(1)
        bucket.proxy.fault = fault
        with monkeypatch.context() as hasty:  # At any other time, a busy machine could be as slow.
            hasty.setattr(requests, "_SILENCE_S", 2.0)
            job.save(2, 3, 4, 5, wait=False)  # If these waited for the store, the test would hang.
        assert caplog.text.count("it is delayed until the store answers") == 1
        assert bucket.steps() == [1]
        bucket.proxy.fault = "delay"
    assert "the store answers again" in caplog.text
    assert bucket.steps() == [1, 5]
    bucket.proxy.fault = None
    assert run(bucket.url) == 5


@system
def test_an_outage_with_no_end_has_a_limit_and_its_debris_goes_later(bucket, monkeypatch):
    # The writer has a tenth of the timeout to report in, which is a minute by default.
    monkeypatch.setattr("resil.checkpoint._disk.saver._REPORT_MARGIN_S", 60)
    run(bucket.url, 1)
    job = Job(bucket.url, timeout="5s")
    job.restore()
    bucket.proxy.fault = lambda line: "forbid" if line.endswith("resil.json") else None
    job.save(2, wait=False)
    with pytest.raises(
        CheckpointError, match=r"could not save step 2: waited .* to write .*AccessD"
    ):
        job.checkpoints.close()
    assert any(key.startswith("step-000002") for key in bucket.objects())
    bucket.proxy.fault = None
    assert run(bucket.url, 3) == 1
    assert not any(key.startswith("step-000002") for key in bucket.objects())


@system
@pytest.mark.parametrize("fault", ["forbid", "lose"])
def test_a_listing_that_fails_is_no_empty_folder(bucket, fault):
    run(f"{bucket.url}/run", 1)
    job = Job(f"{bucket.url}/run", timeout="2s")
    with job.checkpoints:
        bucket.proxy.fault = lambda line: fault if "list-type" in line else None
        with pytest.raises(CheckpointError, match="list"):
            job.restore()


@system
def test_one_listing_that_is_lost_does_not_end_the_job(bucket):
    job, losses = Job(f"{bucket.url}/run"), ["lose"]
    with job.checkpoints:
        job.restore()
        bucket.proxy.fault = lambda line: losses.pop() if losses and ".jobs" in line else None
        job.save(1)
    assert (losses, bucket.steps()) == ([], [1])


@system
def test_nor_does_one_read_that_is_lost_hide_a_checkpoint(bucket):
    run(bucket.url, 1)
    losses = ["lose"]
    bucket.proxy.fault = lambda line: losses.pop() if losses and "resil.json" in line else None
    assert (run(bucket.url), losses) == (1, [])


@system
def test_a_script_that_saves_on_the_disk_instead_is_warned(bucket, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(STATE_DIR_VARIABLE, f"{bucket.url}/run")
    run(f"{bucket.url}/run/own")
    assert "the script saves in" not in caplog.text
    run(tmp_path)
    assert f"the script saves in {tmp_path}, and not at --checkpoint-dir" in caplog.text


@system
def test_a_download_that_fails_is_no_damage(bucket):
    run(bucket.url, 1, 2)
    bucket.proxy.fault = lambda line: (
        "forbid" if "step-000002" in line and "distcp" in line else None
    )
    with pytest.raises(CheckpointError, match=r"waited .* to read .*step-000002"):
        run(bucket.url, timeout="2s")


@system
@pytest.mark.parametrize(
    ("folder", "fault", "words"),
    [
        ("-typo/run", None, "cannot write .*bucket does not exist"),
        (
            "/run",
            lambda line: "forbid" if line.startswith("PUT") else None,
            "cannot write .*AccessD",
        ),
        ("/run", "refuse", r"to list |cannot list"),
    ],
    ids=["bucket", "permission", "endpoint"],
)
def test_a_store_that_cannot_be_used_is_found_at_once(bucket, folder, fault, words):
    bucket.proxy.fault = fault
    with pytest.raises(CheckpointError, match=f"({words}).*check the URL"):
        run(bucket.url + folder)
    assert not bucket.files.exists(f"{bucket.name}-typo")


@system
@pytest.mark.skipif(not (SERVERS / "minio").exists(), reason="it needs MinIO to enforce a policy")
def test_so_is_a_store_that_would_keep_every_checkpoint(bucket, monkeypatch):
    allowed = {"Effect": "Allow", "Principal": "*", "Resource": f"arn:aws:s3:::{bucket.name}*"}
    allowed["Action"] = ["s3:ListBucket", "s3:GetObject", "s3:PutObject"]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
    bucket.files.call_s3("put_bucket_policy", Bucket=bucket.name, Policy=policy)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True})
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"cannot delete .*Denied.*check the URL"):
            run(f"{bucket.url}/run")


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://", "cannot name a folder"),
        ("s3://bucket/run[1]", "cannot name a folder"),
        ("s3://key:hunter2@bucket/run", "would get into logs"),
        ("az://box/run?sig=hunter2", "would get into logs"),
        (Path("s3://bucket/run"), "has lost a slash"),
        ("s4://bucket/run", "Protocol not known"),
    ],
)
def test_a_wrong_url_is_named_without_its_secrets(url, words):
    with pytest.raises(UsageError, match=words) as refusal:
        list_checkpoints(url)
    assert "hunter2" not in str(refusal.value)


def test_a_missing_extra_is_named(work):
    work.write("hide/gcsfs.py", "raise ImportError")
    work.script("mark('started')")
    words = "--auto-resume", "--checkpoint-dir=gs://bucket/run", "train.py"
    output = work.launch(*words, env={"PYTHONPATH": "hide"}).expect(2)
    assert output == "resil: gs:// needs an extra: pip install 'resil[gcs]'\n"
    assert not (work / "started").exists()


def test_two_checkpointers_cannot_share_a_url(tmp_path):
    url = f"local://{tmp_path}"
    with Checkpointer(url, {"a": {}}), pytest.raises(ResilError, match="is open in another"):
        run(url)


def test_saves_go_on_if_the_oldest_object_has_expired(tmp_path):
    job = Job(f"local://{tmp_path}")
    with job.checkpoints:
        job.restore()
        (tmp_path / ".lock").unlink()
        job.save(1)
    assert run(f"local://{tmp_path}") == 1


@system
def test_a_file_is_read_though_an_earlier_listing_lacked_it(bucket):
    folder = location(f"{bucket.url}/run")
    write_whole(folder / "ours", b"1")
    assert names_in(folder) == ["ours"]
    bucket.files.pipe_file(f"{bucket.name}/run/theirs", b"2")
    assert (folder / "theirs").read_bytes() == b"2"


@system
@pytest.mark.skipif(not (SERVERS / "minio").exists(), reason="moto takes any credentials")
def test_renewed_credentials_are_read(bucket, tmp_path, monkeypatch):
    def give(secret):
        file.write_text(f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={secret}\n")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    give("expired")
    with pytest.raises(requests.StoreError):
        write_whole(location(bucket.url) / "file", b"1")
    give(SECRET)
    write_whole(location(bucket.url) / "file", b"1")
    assert bucket.objects() == ["file"]


@pytest.mark.parametrize(("variable", "anon"), [("UNRELATED", False), ("AZURE_STORAGE_ANON", None)])
def test_adlfs_is_anonymous_only_if_the_user_says_so(monkeypatch, variable, anon):
    monkeypatch.setenv(variable, "true")
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url, **options: [options])
    assert Connection("az://runs").run(lambda options: options.get("anon")) is anon


def test_an_error_says_that_gcsfs_has_found_no_credentials(monkeypatch):
    def refuse(path):
        raise OSError("Forbidden")

    anonymous = SimpleNamespace(credentials=SimpleNamespace(method="anon"), cat_file=refuse)
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url, **options: [anonymous])
    with pytest.raises(requests.StoreError, match="Forbidden; gcsfs has found no credentials"):
        location("gs://with-no-credentials/file").read_bytes()
