"""Mounts that lack renames, links or shared locks. Two mounts of one folder are two nodes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from bucket_mount import mounted
from cluster import Cluster, expect_all, free_port
from gpu.running import SCRIPTS, launch
from harness import BIN, wait_until
from resil.checkpoint import Checkpointer, CheckpointError, list_checkpoints
from resil.core.records.checks import DamagedRecordError
from resil.core.storage.resumable import read_record, record_text
from resil.core.storage.stores import read_whole, write_whole
from resil.core.system import mounts
from resume.running import CORPUS, results, resumable, start, steps_made


@pytest.fixture
def mount(tmp_path):
    if not os.access("/dev/fuse", os.W_OK):
        pytest.skip("this system has no FUSE")
    with ExitStack() as undo:
        yield lambda name, kind: undo.enter_context(
            mounted(tmp_path / "all", tmp_path / name, kind)
        )
    mounts._mount_of.cache_clear()  # The next mount may get the same number.
    mounts._is_bucket.clear()


@pytest.mark.parametrize(
    ("line", "has_local_locks"),
    [
        ("nfs4 server:/home rw,vers=4.2,hard,local_lock=none", False),
        ("nfs server:/home rw,vers=3,local_lock=flock", False),
        ("nfs server:/home rw,vers=3,nolock,local_lock=all", True),
        ("nfs4 server:/home rw,local_lock=posix,addr=10.0.0.1", True),
        ("lustre 10.0.0.1@tcp:/scratch rw,flock", False),
        ("lustre 10.0.0.1@tcp:/scratch rw,localflock,lazystatfs", True),
        ("fuse blobfuse2 rw,user_id=0", True),
        ("ext4 /dev/fused rw", False),
    ],
)
def test_the_options_of_a_mount_show_local_locks(monkeypatch, line, has_local_locks):
    monkeypatch.setattr(mounts, "_mount_of", lambda device: line)
    monkeypatch.setattr(mounts, "_is_bucket", {})
    assert mounts.has_local_locks(Path("not/yet")) == has_local_locks
    assert mounts.is_in_a_bucket(Path("not/yet")) == ("blobfuse" in line)


@pytest.mark.system
def test_checkpoints_commit_and_are_pruned_with_no_rename(mount):
    folder, weight = mount("here", "bucket") / "run", torch.zeros(1000)
    with Checkpointer(folder, {"weight": weight}, keep=2) as checkpoints:
        for step in (1, 2, 3):
            weight.fill_(step)
            checkpoints.save(step)
    assert [checkpoint.step for checkpoint in list_checkpoints(folder)] == [2, 3]

    (list_checkpoints(folder)[-1].path / "resil.json").unlink()  # This save was cut off.
    with Checkpointer(folder, {"weight": weight}, keep=2) as checkpoints:
        assert checkpoints.restore() == weight[0] == 2
        checkpoints.save(4)
    assert len(list(folder.glob("step-*"))) == 2


@pytest.mark.system
def test_a_later_job_takes_a_bucket_over(mount):
    state = {"weight": torch.zeros(1)}
    with Checkpointer(mount("here", "bucket") / "run", state) as first:
        first.save(1)
        first.wait()
        with Checkpointer(mount("there", "bucket") / "run", state) as second:
            second.save(second.restore() + 1)
        first.save(7)
        with pytest.raises(CheckpointError, match="a later job has taken over"):
            first.wait()


@pytest.mark.system
def test_a_job_on_another_node_is_kept_out_until_it_has_died(mount, work):
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        with Checkpointer(sys.argv[1], {"weight": torch.zeros(1)}) as checkpoints:
            mark("open")
            sys.argv[2:] and idle()
    """)
    here, there = mount("here", "nolock"), mount("there", "nolock")
    first = work.python("train.py", here / "run", "stay")
    first.await_mark("open")
    assert "another job is writing" in work.python("train.py", there / "run").expect(1)
    first.signal(signal.SIGKILL)
    first.wait()
    work.python("train.py", there / "run").expect(0)
    assert os.listdir(there / "run") == [".lock"]


@pytest.mark.system
def test_a_job_that_was_only_suspended_meanwhile_saves_no_more(mount, work):
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        with Checkpointer(sys.argv[1], {"weight": torch.zeros(1)}) as checkpoints:
            mark("open")
            sys.argv[2:] and await_mark("go-on")
            checkpoints.save(checkpoints.restore() + 1)
    """)
    first = work.python("train.py", mount("here", "nolock") / "run", "wait")
    first.await_mark("open")
    first.signal(signal.SIGSTOP)
    work.python("train.py", mount("there", "nolock") / "run").expect(0)
    first.signal(signal.SIGCONT)
    work.write("go-on", "")
    assert "a later job has taken over" in first.expect(1)


@pytest.mark.system
@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_trainer_keeps_its_state_in_a_bucket(mount, work, framework):
    words = f"--checkpoint-dir={mount('here', 'bucket')}", SCRIPTS / f"with_{framework}.py"
    output = launch(work, "--auto-resume", *words, faults="notice:7").expect(75)
    output += launch(work, "--auto-resume", *words, faults="notice:7").expect(0)
    assert steps_made(work) <= 41, output
    assert "Errno" not in output


@pytest.mark.system
def test_a_record_that_another_rank_is_writing_is_read_whole(mount):
    file, same_file = (mount(name, "slow-bucket") / "record.json" for name in ("here", "there"))
    with ThreadPoolExecutor() as pool:
        pool.submit(write_whole, file, record_text({"seed": 7}))
        wait_until(same_file.exists, "the file")
        assert read_record(same_file)["seed"] == 7


@pytest.mark.system
def test_a_file_whose_writer_has_died_is_not_taken_for_its_contents(mount, monkeypatch):
    monkeypatch.setattr("resil.core.storage.stores._FILLING_S", 0.1)
    (note := mount("here", "bucket") / "note").write_bytes(b"")
    with pytest.raises(DamagedRecordError, match=r"waited .* for .*note to be written"):
        read_whole(note)


@pytest.mark.system
def test_a_run_in_a_bucket_ends_with_the_same_bits(mount, work):
    words = "--nproc-per-node=2", CORPUS / "ddp.py"
    plain, faults = start(work, *words).expect(0), "kill:4 notice:5 kill:4"
    here, there = (f"--checkpoint-dir={mount(name, 'bucket')}" for name in ("here", "there"))
    resumable(work, here, *words, faults=faults).expect(75)
    output = resumable(work, here, "--max-restarts=0", *words, faults=faults).expect(137)
    assert "saved the snapshot of step" in output
    output += resumable(work, there, *words, faults=faults).expect(0)
    assert output.count("; verified by replaying step") == 2
    assert results(output) == results(plain) != []


@pytest.mark.system
@pytest.mark.parametrize("kind", ["slow-bucket", "nolock"])
def test_two_nodes_take_one_run_up_and_save_their_last_snapshot(mount, work, kind):
    work.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(9):
            model(torch.randn(2)).sum().backward()
            optimizer.step()
            assert step < 6 or not rank()
    """)
    cluster, nodes = Cluster(work, "c10d", free_port()), []
    for rank in range(2):
        folder = mount(f"node-{rank}", kind)
        place = "--nnodes=2", f"--node-rank={rank}", f"--checkpoint-dir={folder}"
        nodes.append(cluster.node(*place, "--auto-resume", "--max-restarts=0"))
    assert "saved the snapshot of step" in "".join(expect_all(nodes, 1))
    assert len(list(folder.rglob("resil.json"))) == 1


@pytest.mark.system
@pytest.mark.parametrize("kind", ["bucket", "nolock"])
def test_the_doctor_says_what_a_mount_lacks(mount, work, kind):
    command = BIN / "resil", "doctor", "--quick", f"--checkpoint-dir={mount('here', kind)}"
    output = " ".join(work.start(*command, env={"PATH": str(BIN)}).expect(0).split())
    assert ("it is a mounted bucket" in output) == (kind == "bucket")
    assert ("a lock may keep out no other node" in output) == (kind == "nolock")
