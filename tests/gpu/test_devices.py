"""What only a real GPU shows."""

import re

import pytest
import torch

from gpu.running import launch, needs_a_gpu
from harness import BIN


@needs_a_gpu
def test_torch_and_nvml_know_a_gpu_by_the_same_uuid():
    import pynvml

    from resil.core.system.gpu import own_gpu_uuid

    torch.ones(1, device="cuda")
    pynvml.nvmlInit()
    assert pynvml.nvmlDeviceGetHandleByUUID(own_gpu_uuid())


@needs_a_gpu
def test_the_rank_that_is_behind_in_nccl_is_named(work):
    work.script("""
        import rig, torch, torch.distributed as dist
        device = rig.begin()
        rig.join_ranks()
        dist.all_reduce(weight := torch.ones(2, device=device))
        torch.optim.SGD([weight]).step()
        rank() or dist.all_reduce(weight)
        idle()
    """)
    output = launch(work, "--nproc-per-node=2", "--hang-timeout=5s", "train.py").expect(137)
    assert "of nccl group 0, which rank 1 has not reached" in output


@needs_a_gpu
def test_the_doctor_finds_no_problem(work):
    assert "on NCCL lost" in work.start(BIN / "resil", "doctor").expect(0)


@needs_a_gpu
@pytest.mark.parametrize("fault", ["kill", "notice"])
def test_a_restore_needs_no_more_memory_than_a_step(work, fault):
    work.script("""
        import rig, torch
        device = rig.begin()
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(8))).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        memory = torch.zeros(1 << 16, 2048, device=device)
        for epoch in range(2):
            for step in range(8):
                model(torch.randn(4, 2048, device=device)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                memory[step] += 1
                rig.end_step()
        print("peak", torch.cuda.max_memory_allocated())
    """)
    plain = launch(work, "train.py").expect(0)
    words, faults = ["--auto-resume", "--overhead=1", "train.py"], f"{fault}:12"
    if fault == "notice":
        launch(work, *words, faults=faults).expect(75)
    output = launch(work, *words, faults=faults).expect(0)
    assert "resuming after step" in output
    step, restore = (int(re.search(r"peak (\d+)", text)[1]) for text in (plain, output))
    assert restore <= 1.01 * step


@needs_a_gpu
def test_an_error_of_a_kernel_is_the_scripts_wherever_it_surfaces(work):
    work.script("""
        import rig, torch
        device = rig.begin()
        model = rig.network().to(device)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(12):
            optimizer.zero_grad()
            rig.error(model, torch.randn(16, 4, device=device)).backward()
            optimizer.step()
            if (step, attempt()) == (6, 0):
                place = torch.full((1,), 9, device=device)
                torch.cuda._sleep(10**9)
                torch.ones(1, device=device)[place]
    """)
    output = launch(work, "--auto-resume", "--overhead=1", "train.py").expect(0)
    assert "device-side assert" in output
    assert "resuming after step" in output
    assert not work.events("unprotected"), output
