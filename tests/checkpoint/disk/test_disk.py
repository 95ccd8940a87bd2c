"""Checkpoints on disk: atomic, checked, pruned with care, and safe to load."""

import json
import os
import pickle
import runpy
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from harness import BIN
from resil.checkpoint import Checkpointer, CheckpointError, list_checkpoints
from resil.checkpoint._disk.on_disk import DiskDirectory
from resil.checkpoint._disk.stored import Checksum
from resil.core.system.files import take_lock

SAMPLE = Path(__file__).parents[2] / "samples" / "checkpoint-v1"


def save(folder, *steps, keep=9):
    value = torch.zeros(100)
    with Checkpointer(folder, {"value": value}, keep=keep) as checkpoints:
        checkpoints.restore()
        for step in steps:
            value.fill_(step)
            checkpoints.save(step)


def restore(folder):
    value = torch.zeros(100)
    with Checkpointer(folder, {"value": value}) as checkpoints:
        step = checkpoints.restore()
    assert value.tolist() == [step] * 100
    return step


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".lock")


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


DAMAGES = {
    "flipped": flip_a_bit,
    "removed": Path.unlink,
    "cut": lambda file: os.truncate(file, 20),
}


@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", "resil.json"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_is_named_and_passed_over(tmp_path, caplog, file, damage):
    save(tmp_path, 1, 2)
    DAMAGES[damage](tmp_path / "step-000002" / file)
    assert restore(tmp_path) == 1
    assert "passing over step 2" in caplog.text
    assert f"step-000002/{file}" in caplog.text


def test_with_none_readable_it_never_starts_from_zero(tmp_path):
    save(tmp_path, 1)
    flip_a_bit(tmp_path / "step-000001" / ".metadata")
    with pytest.raises(CheckpointError, match=r"no checkpoint .* can be read.*move .* away"):
        restore(tmp_path)


def test_nor_by_saving_without_a_restore(tmp_path):
    save(tmp_path, 500)
    with (
        pytest.raises(CheckpointError, match=r"call restore\(\) first"),
        Checkpointer(tmp_path, {"value": torch.zeros(1)}, keep=1) as checkpoints,
    ):
        checkpoints.save(600)
    assert restore(tmp_path) == 500


def test_a_newer_format_is_not_taken_for_damage(tmp_path):
    save(tmp_path, 1, 2)
    (tmp_path / "step-000002" / "resil.json").write_text('{"version": 3}')
    with pytest.raises(CheckpointError, match="newer resil"):
        restore(tmp_path)


def test_the_newest_few_are_kept_and_damaged_ones_do_not_count(tmp_path):
    save(tmp_path, 1, 2, 3, 4, 9, keep=3)
    assert names(tmp_path) == ["step-000003", "step-000004", "step-000009"]
    for step in (4, 9):
        flip_a_bit(tmp_path / f"step-00000{step}" / "__0_0.distcp")
    save(tmp_path, 5, keep=2)
    assert names(tmp_path) == ["step-000003", "step-000004", "step-000005", "step-000009"]
    save(tmp_path, 9, keep=2)
    assert names(tmp_path) == ["step-000005", "step-000009.1"]
    assert restore(tmp_path) == 9


def test_what_is_not_ours_is_never_deleted(tmp_path):
    save(tmp_path, 2, 3)
    (tmp_path / "step-000002" / "notes.txt").write_text("the best one")
    (tmp_path / "step-000001").mkdir()
    (tmp_path / "step-000001" / "__0_0.distcp").write_text("from another tool")
    (tmp_path / "best.pt").touch()
    save(tmp_path, 4, 5, keep=1)
    assert names(tmp_path) == ["best.pt", "step-000001", "step-000002", "step-000005"]
    assert not list_checkpoints(tmp_path)[1].damage(verify=True)


def test_a_save_needs_no_temp_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", "/proc/none")
    monkeypatch.setattr(tempfile, "tempdir", "/proc/none")
    save(tmp_path, 1)
    assert restore(tmp_path) == 1


@pytest.mark.parametrize("is_stuck", [False, True], ids=["slow", "stuck"])
def test_the_exit_waits_for_an_unclosed_save_but_not_for_ever(work, is_stuck):
    work.script(f"""
        import threading, torch
        from resil.checkpoint import Checkpointer
        checkpoints = Checkpointer("out", {{"w": torch.ones(2)}}, timeout={0.5 if is_stuck else 99})
        checkpoints.restore()

        def fsync(fd):
            while {is_stuck} or not threading._SHUTTING_DOWN:
                time.sleep(0.01)

        os.fsync = fsync
        checkpoints.save(1)
    """)
    output = work.python("train.py").expect(0)
    assert ("(timeout=) for a save to be written to out" in output) == is_stuck
    assert len(list_checkpoints(work / "out")) == (not is_stuck)


def test_a_dead_nodes_lock_is_waited_out(work):
    """Like an NFS server, this process keeps a lock and shows no sign of life."""
    work.script("""
        from resil.checkpoint._disk.on_disk import DiskDirectory
        DiskDirectory(Path("ckpt")).lock()
    """)
    with work.write("ckpt/.lock", "").open("a") as lock:
        assert take_lock(lock.fileno())
        job = work.python("train.py")
        job.await_output("shows no sign of life; waiting up to")
    job.expect(0)


def test_two_jobs_cannot_write_one_directory(work):
    work.script("""
        from resil.checkpoint._disk.on_disk import DiskDirectory
        DiskDirectory(Path("ckpt")).lock()
        ready()
        idle()
    """)
    other = work.python("train.py")
    other.await_ready(1)
    with pytest.raises(CheckpointError, match="another job is writing"):
        save(work / "ckpt", 1)
    other.process.kill()
    other.wait()
    with Checkpointer(work / "ckpt", {"a": {}}), pytest.raises(CheckpointError, match="is open"):
        save(work / "ckpt", 1)
    save(work / "ckpt", 1)


@pytest.mark.thorough
def test_a_save_that_is_killed_at_any_file_operation_leaves_a_whole_checkpoint(work):
    work.script("""
        import itertools, shutil, torch
        from resil.checkpoint import Checkpointer, list_checkpoints

        OPERATIONS = {"open", "write", "flush", "close", "fsync", "mkdir", "rename", "replace",
                      "unlink", "remove", "rmdir", "dump", "__exit__"}

        def save(step, value, die_at=None):
            calls = itertools.count()
            def spy(frame, event, function):
                if event == "c_call" and function.__name__ in OPERATIONS and next(calls) == die_at:
                    os.kill(os.getpid(), signal.SIGKILL)
            tensor = torch.zeros(3)
            with Checkpointer("ckpt", {"value": tensor}, keep=1) as checkpoints:
                found = checkpoints.restore(), tensor[0].item()
                tensor.fill_(value)
                __import__("threading").setprofile(spy)
                checkpoints.save(step)
            return found

        torch.set_num_threads(1)
        __import__("gc").freeze()
        save(5, 1.0)
        os.rename("ckpt", "before")
        for step in (5, 10):  # over the same step, and over an older one
            seen = []
            for die_at in itertools.count():
                shutil.rmtree("ckpt", ignore_errors=True)
                shutil.copytree("before", "ckpt")
                if not (child := os.fork()):
                    save(step, 2.0, die_at)
                    os._exit(0)
                status = os.waitpid(child, 0)[1]
                assert not any(each.damage(verify=True) for each in list_checkpoints("ckpt"))
                seen.append(save(10, 3.0))
                assert len(os.listdir("ckpt")) == 2, os.listdir("ckpt")  # the debris is gone
                if status == 0:
                    break
            assert seen == sorted(seen) and set(seen) == {(5, 1.0), (step, 2.0)}, seen
            print("operations:", die_at)
    """)
    output = work.python("train.py").expect(0)
    counts = [int(line.split()[1]) for line in output.splitlines() if "operations:" in line]
    assert len(counts) == 2
    assert min(counts) > 30


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def reseal(folder):
    manifest = json.loads((folder / "resil.json").read_text())
    manifest["files"] = {name: Checksum.of(folder / name)._asdict() for name in manifest["files"]}
    (folder / "resil.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("inside", ["metadata", "a tensor", "a plain value"])
def test_loading_runs_no_code(tmp_path, inside):
    save(tmp_path / "ckpt", 1)
    folder, proof = tmp_path / "ckpt" / "step-000001", tmp_path / "ran"
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    index, place = next(pair for pair in metadata.storage_data.items() if pair[0].fqn == "value")
    with (folder / "__0_0.distcp").open("ab") as file:
        place.offset = file.tell()
        torch.save(Payload(proof), file)
        place.length = file.tell() - place.offset
    if inside == "a plain value":
        metadata.state_dict_metadata["value"] = dcp.BytesStorageMetadata()
        metadata.storage_data[type(index)("value")] = place
    (folder / ".metadata").write_bytes(
        pickle.dumps(Payload(proof) if inside == "metadata" else metadata)
    )
    reseal(folder)
    with pytest.raises(CheckpointError, match="can be read"):
        restore(tmp_path / "ckpt")
    assert not proof.exists()


def trained():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.rand(()).item())
    model(torch.randn(4, 2)).square().sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "notes": {"epoch": torch.seed() % 1000}}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_stock_torch_reads_it(tmp_path):
    ours, other = trained(), trained()
    with Checkpointer(tmp_path, ours) as checkpoints:
        checkpoints.save(1)

    def as_stock(state):
        optimizer = get_optimizer_state_dict(state["model"], state["optimizer"])
        return {
            "model": state["model"].state_dict(),
            "optimizer": optimizer,
            "notes": state["notes"],
        }

    loaded = as_stock(other)
    dcp.load(loaded, checkpoint_id=tmp_path / "step-000001")
    assert repr(loaded) == repr(as_stock(ours))
    dcp_to_torch_save(tmp_path / "step-000001", tmp_path / "all.pt")
    other["model"].load_state_dict(torch.load(tmp_path / "all.pt")["model"])


def test_the_stored_sample_of_version_1_opens(tmp_path):
    """Two ranks wrote it, with make.py beside it."""
    shutil.copytree(SAMPLE, tmp_path / "ckpt")
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "notes": {}}
    with Checkpointer(tmp_path / "ckpt", state) as checkpoints:
        assert checkpoints.restore() == 3
    expected = state["notes"]
    assert model[0].weight.tolist() == expected["weight"]
    assert model[1].running_mean.tolist() == expected["mean"]
    assert state["optimizer"].state[model[0].bias]["step"] == 3
    assert torch.rand(()).item() == expected["next draw"]


def test_the_stored_sample_of_version_2_opens(tmp_path):
    shutil.copytree(SAMPLE.with_name("checkpoint-v2"), tmp_path / "ckpt")
    state = runpy.run_path(tmp_path / "ckpt" / "make.py")["build"]()
    with Checkpointer(tmp_path / "ckpt", state) as checkpoints:
        assert checkpoints.restore() == 3
    assert [batch.tolist() for batch in state["data"].batches()] == state["notes"]["rest"]
    assert state["optimizer"].param_groups[1]["lr"] == 0.5
    assert [each.training for each in state["model"]] == [True, False]
    assert (state["notes"][1], state["notes"]["1"]) == (1, 0)


def test_the_command_lists_verifies_and_exports(work):
    def command(*args, status):
        return work.start(BIN / "resil", "checkpoints", *args).expect(status)

    state = trained()
    with Checkpointer(work / "ckpt", state) as checkpoints:
        checkpoints.save(1)
        checkpoints.save(2)
    flip_a_bit(work / "ckpt" / "step-000002" / "__0_0.distcp")
    header, *rows = command("ckpt", status=0).splitlines()
    assert header.split() == ["STEP", "SIZE", "AGE", "RANKS", "HEALTH"]
    assert [(row.split()[0], row.split()[-1]) for row in rows] == [
        ("1", "complete"),
        ("2", "complete"),
    ]
    assert "__0_0.distcp fails its checksum" in command("ckpt", "--verify", status=1)
    assert "wrote step 1" in command("ckpt", "--export", "one.pt", status=0)
    exported, other = torch.load(work / "one.pt"), trained()
    for name in ("model", "optimizer"):
        other[name].load_state_dict(exported[name])
        assert repr(other[name].state_dict()) == repr(state[name].state_dict())
    assert "name a Checkpointer's directory" in command("nowhere", status=2)
    assert "choose from 1, 2" in command("ckpt", "--step", "5", status=2)


def test_reading_the_directory_does_not_drop_its_lock(work):
    work.write(
        "second.py",
        "from resil.checkpoint._disk.on_disk import *\nDiskDirectory(Path('ckpt')).lock()",
    )
    with Checkpointer(work / "ckpt", {"x": torch.ones(1)}):
        (work / "ckpt/.lock").read_bytes()
        assert "another job is writing" in work.python("second.py").expect(1)


def test_no_checkpoint_is_deleted_for_one_that_does_not_read_back(tmp_path, monkeypatch):
    save(tmp_path, 1)
    commit = DiskDirectory.commit

    def commit_on_a_bad_disk(*args):
        flip_a_bit((path := commit(*args)) / "__0_0.distcp")
        return path

    monkeypatch.setattr(DiskDirectory, "commit", commit_on_a_bad_disk)
    with pytest.raises(CheckpointError, match="does not read back"):
        save(tmp_path, 2, keep=1)
    assert restore(tmp_path) == 1


def test_a_manifest_whose_version_has_a_flipped_bit_is_only_damaged(tmp_path):
    save(tmp_path, 1, 2)
    manifest = tmp_path / "step-000002/resil.json"
    manifest.write_text(manifest.read_text().replace('"version": 2', '"version": 3'))
    assert restore(tmp_path) == 1


def test_a_large_save_lets_go_of_the_page_cache_as_it_is_written(tmp_path, monkeypatch):
    advised = []
    monkeypatch.setattr(os, "posix_fadvise", lambda fd, *_: advised.append(os.fstat(fd).st_size))
    value = torch.arange(20 << 20, dtype=torch.int32)
    with Checkpointer(tmp_path, {"value": value}) as checkpoints:
        checkpoints.save(1)
    assert [size >> 20 for size in advised] == [32, 64]
    restored = torch.zeros_like(value)
    with Checkpointer(tmp_path, {"value": restored}) as checkpoints:
        checkpoints.restore()
    assert restored.equal(value)
