import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from resil.core import all_gather_item, get_device, signature


def test_with_no_process_group():
    assert all_gather_item(7, torch.int32) == [7]
    assert get_device() == torch.device("cpu")


def test_real_groups(work):
    work.script(
        """
        import torch, torch.distributed as dist
        from resil.core import all_gather_item, get_device
        for number, backend in enumerate(["gloo", None, "cpu:gloo"]):
            meeting = f"file://{os.getcwd()}/{number}"
            dist.init_process_group(backend, meeting, rank=rank(), world_size=3)
            if backend or not torch.cuda.is_available():
                assert get_device(rank()) == torch.device("cpu")
                assert all_gather_item(rank() / 2, torch.float32, async_op=True) == [0, 0.5, 1]
                assert all_gather_item(rank() == 1, torch.bool) == [False, True, False]
            pair = dist.new_group([0, 2], backend="gloo")
            if rank() != 1:
                assert all_gather_item(2**40 + rank(), torch.int64, pair) == [2**40, 2**40 + 2]
            dist.barrier()
            dist.destroy_process_group()
        """
    )
    work.launch("--nproc-per-node=3", "train.py").expect(0)


@pytest.fixture
def fake_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield
    dist.destroy_process_group()


def test_another_backend_is_named(fake_group):
    with pytest.raises(RuntimeError, match="backend fake is not supported"):
        get_device()


@pytest.mark.parametrize(
    ("config", "local_rank", "device"),
    [("cuda:nccl", None, "cuda"), ("cuda:nccl", 3, "cuda:3"), ("cpu:gloo,cuda:nccl", 3, "cpu")],
)
def test_nccl(fake_group, monkeypatch, config, local_rank, device):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)  # stands in for a GPU
    assert get_device(local_rank) == torch.device(device)


@pytest.mark.parametrize("package", ["resil.core", "resil.signals", "resil.timers"])
def test_importing_does_not_import_torch(package):
    check = f"import sys, {package}; sys.exit('torch' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", check]) == 0


def test_signatures():
    plain = signature("train.py", ["--lr", "1"])
    assert plain == signature(os.path.abspath("x/../train.py"), ["--lr=1"])
    others = [["--lr", "2"], ["1", "--lr"], ["--lr 1"], ["--", "--lr=1"], ["--", "--lr", "1"], []]
    assert len({plain, *(signature("train.py", args) for args in others)}) == len(others) + 1
    assert signature("/a/train.py", ["--lr", "1"]) == "6f0eb0d3249f"  # stored runs depend on it
