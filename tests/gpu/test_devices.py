"""What only a real GPU shows."""

import re

import pytest
import torch

from gpu.running import launch, needs_a_gpu, without_resil
from harness import BIN
from resil.checkpoint.internal import State, global_states, pack, set_global_states, unpack
from resume.running import results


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


@needs_a_gpu
def test_a_step_whose_collective_was_aborted_is_not_kept(work):
    work.script("""
        import datetime, rig, torch, torch.distributed as dist
        device = rig.begin()
        rig.join_ranks()
        model = torch.nn.parallel.DistributedDataParallel(rig.network().to(device))
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(12):
            optimizer.zero_grad()
            loss = rig.error(model, torch.randn(16, 4, device=device))
            if (step, attempt(), sys.argv[1:]) == (6, 0, ["late"]):
                torch.cuda.synchronize()
                dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
                time.sleep(4 * rank())
            loss.backward()
            optimizer.step()
        rig.report(model)
    """)
    plain = without_resil(work, 2, "train.py")
    words = "--auto-resume", "--overhead=1", "--nproc-per-node=2", "train.py", "late"
    # In this mode torch aborts the collective, and lets the process go on.
    output = launch(work, *words, env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}).expect(0)
    assert results(output) == results(plain) != [], output
    assert "so the latest step is not kept" in output


@needs_a_gpu
def test_a_resnet_on_tuned_kernels_in_bfloat16_is_verified(work):
    pytest.importorskip("torchvision")
    work.script("""
        import rig, torch, torchvision
        device = rig.begin(is_deterministic=False)
        torch.backends.cudnn.benchmark = attempt() % 2 == 0
        model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        for step in range(24):
            images = torch.randn(32, 3, 96, 96, device=device)
            labels = torch.randint(1000, [32], device=device)
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rig.end_step()
    """)
    output = launch(work, "--auto-resume", "train.py", faults="kill:6 kill:12").expect(0)
    assert output.count("verified by replaying") == 2


@needs_a_gpu
def test_the_random_state_of_cudnn_comes_back_and_reading_it_changes_nothing():
    layer, inputs = torch.nn.GRU(4, 8, 2, dropout=0.5).cuda(), torch.ones(5, 3, 4, device="cuda")
    State({"layer": layer}, ())

    def draw():
        return layer(inputs)[0].sum().item(), torch.rand(1, device="cuda").item()

    torch.manual_seed(0)
    plain = [draw() for _ in range(3)]
    torch.manual_seed(0)
    states, draws = zip(*((global_states(), draw()) for _ in range(3)), strict=True)
    assert list(draws) == plain
    for state, expected in reversed(list(zip(states, plain, strict=True))):
        set_global_states(unpack(pack(state)))
        assert draw() == expected
