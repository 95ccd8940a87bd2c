"""A resume keeps the state of DDP's communication hooks."""

import re

import pytest

from trainees import TWO

SET_UP = """
    import torch, torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
    dist.init_process_group("gloo")

    def build(kind):
        torch.manual_seed(0)
        layers = (torch.nn.Linear(16, 16) for _ in range(2))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        if kind == "power":
            state = power.PowerSGDState(None, start_powerSGD_iter=3)
            model.register_comm_hook(state, power.powerSGD_hook)
        else:
            state = local.PostLocalSGDState(None, None, 3, post_local_gradient_allreduce=False)
            model.register_comm_hook(state, local.post_localSGD_hook)
        torch.manual_seed(rank())
        return model, torch.optim.SGD(model.parameters(), 0.01)

    def bits(model):
        return torch.cat([p.detach().flatten() for p in model.parameters()]).view(torch.int32)
"""


def test_with_a_checkpointer(work):
    work.script(
        SET_UP
        + """
    from resil.checkpoint import Checkpointer
    def train(kind, folder, stop):
        model, optimizer = build(kind)
        with Checkpointer(folder, {"model": model, "optimizer": optimizer}) as checkpoints:
            for step in range(checkpoints.restore(), stop):
                optimizer.zero_grad()
                model(torch.randn(4, 16)).square().mean().backward()
                optimizer.step()
            checkpoints.save(stop)
        return bits(model)

    for kind in ("power", "local"):
        *_, resumed = [train(kind, kind, stop) for stop in (1, 2, 5, 8)]
        assert torch.equal(resumed, train(kind, f"whole-{kind}", 8)), kind
    dist.destroy_process_group()
    """
    )
    work.launch(TWO, "--max-restarts=0", "train.py").expect(0)


@pytest.mark.thorough
def test_with_auto_resume(work):
    work.script(
        SET_UP
        + """
    model, optimizer = build("power")
    for step in range(12):
        optimizer.zero_grad()
        model(torch.randn(4, 16)).square().mean().backward()
        optimizer.step()
        if step == 7 and rank() and not os.path.exists("killed"):
            mark("killed")
            os.kill(os.getpid(), signal.SIGKILL)
    print(f"bits {bits(model).long().sum()}.")
    dist.destroy_process_group()
    """
    )
    resumed = work.launch(TWO, "--auto-resume", "--overhead=1", "train.py").expect(0)
    plain = work.launch(TWO, "train.py").expect(0)
    assert "resuming after" in resumed
    assert re.findall(r"bits \S+\.", resumed) == re.findall(r"bits \S+\.", plain) != []


def test_a_hook_that_comes_after_the_checkpointer_is_refused(work):
    work.script(
        SET_UP
        + """
    from resil.checkpoint import Checkpointer
    bare = torch.nn.Linear(16, 16)
    with Checkpointer("ckpt", {"model": bare}) as checkpoints:
        checkpoints.restore()
        model = torch.nn.parallel.DistributedDataParallel(bare)
        model.register_comm_hook(power.PowerSGDState(None), power.powerSGD_hook)
        model(torch.randn(4, 16)).sum().backward()
        torch.optim.SGD(bare.parameters()).step()
        checkpoints.snapshot(1)
    """
    )
    assert "Make it before the Checkpointer" in work.launch(TWO, "train.py").expect(2)
