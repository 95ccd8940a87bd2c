"""The paths that need a GPU. Those with NCCL need two."""

import pytest
import torch

from harness import BIN
from resume.running import results, resumable, start

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="torch sees no GPU")]
needs_two = pytest.mark.skipif(GPUS < 2, reason="NCCL needs a GPU for each rank")

# It never calls `set_device`.
TRAINING = """
import torch, torch.distributed as dist, toy
from torch import nn
device, width = torch.device("cuda", int(os.environ["LOCAL_RANK"])), int(sys.argv[1])
dist.init_process_group("nccl")
toy.seed(rank())
layers = nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, width)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
optimizer = torch.optim.Adam(model.parameters())
for step in range(20):
    toy.update(model, optimizer, torch.randn(8, 4, device=device), 1)
toy.report(model)
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("ranks", "width"), [(1, 8), (1, 2000), pytest.param(2, 2000, marks=needs_two)]
)
def test_faults_and_a_notice_leave_the_same_bits(work, ranks, width):
    work.script(TRAINING)
    words, faults = [f"--nproc-per-node={ranks}", "train.py", width], "kill:5 raise:4 notice:4"
    unbroken = results(start(work, *words).expect(0))
    assert "training will wait" not in resumable(work, *words, faults=faults).expect(75)
    assert results(resumable(work, *words, faults=faults).expect(0)) == unbroken != []


def test_the_replays_of_a_graph_are_steps(work):
    work.script("""
        import torch
        weight = torch.ones(2, device="cuda", requires_grad=True)
        weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight])
        optimizer.step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
        for _ in range(5):
            graph.replay()
    """)
    work.launch("train.py").expect(0)
    assert work.events("exit")[0]["steps"] == 6


def test_torch_and_nvml_know_a_gpu_by_the_same_uuid():
    import pynvml

    from resil.core.system.gpu import own_gpu_uuid

    torch.ones(1, device="cuda")
    pynvml.nvmlInit()
    assert pynvml.nvmlDeviceGetHandleByUUID(own_gpu_uuid())


@needs_two
def test_the_rank_that_is_behind_in_nccl_is_named(work):
    work.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        dist.all_reduce(weight := torch.ones(2, device=rank()))
        torch.optim.SGD([weight]).step()
        rank() or dist.all_reduce(weight)
        idle()
    """)
    output = work.launch("--nproc-per-node=2", "--hang-timeout=5s", "train.py").expect(137)
    assert "of nccl group 0, which rank 1 has not reached" in output


def test_the_doctor_finds_no_problem(work):
    assert "on NCCL lost" in work.start(BIN / "resil", "doctor").expect(0)
