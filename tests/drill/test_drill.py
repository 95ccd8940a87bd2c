import json
import runpy
from pathlib import Path

import pytest

from harness import BIN, EXAMPLES, OnTerminal

SCRIPTS = runpy.run_path(Path(__file__).with_name("scripts.py"))
RIGHT, MISTAKES = SCRIPTS["RIGHT"], SCRIPTS["MISTAKES"]


def drill(work, *args, **kwargs):
    return work.start(BIN / "resil", "drill", *args, **kwargs)


def verdict(work, *args, status=0):
    return json.loads(drill(work, "--json", *args).expect(status).splitlines()[-1])


def results(report):
    return [fault["result"] for fault in report["faults"]]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_right_script_passes_every_fault(work):
    work.write("train.py", RIGHT)
    report = verdict(work, "train.py", "{run_dir}")
    assert results(report) == ["identical"] * 5
    for fault in report["faults"]:
        assert fault["recovered"]
        assert 10 < fault["step"] <= 20
        assert fault["seconds_lost"] > 0
    redone = {fault["fault"]: fault["steps_redone"] for fault in report["faults"]}
    assert redone["preempt"] == 0
    assert redone["kill"] == (report["faults"][0]["step"] - 1) % 3 + 1


@pytest.mark.slow
@pytest.mark.thorough
def test_each_classic_mistake_is_named(work):
    """They differ only once they resume, so they share their unbroken runs."""
    work.write("train.py", RIGHT)
    work.write("mistakes.json", json.dumps(MISTAKES))
    work.write(
        "drill.py",
        """
        import json
        from pathlib import Path
        from resil.drill._drill import Drill

        script = Path("train.py")
        right = script.read_text()
        job = Drill(command=["train.py", "{run_dir}"], faults=["kill"])
        job.measure_baseline()
        home = job.folder
        for name, (old, new, fault, cause) in json.loads(Path("mistakes.json").read_text()).items():
            assert old in right
            script.write_text(right.replace(old, new))
            job.folder = home / name
            result = job.run_fault(fault)
            assert not result.passed, name
            assert result.finding.cause.startswith(cause), (name, result)
            if name == "scheduler":
                assert result.finding.first_different_step in (17, 25)
            if name == "optimizer":
                assert result.finding.first_different_step == (result.plan.step - 1) // 3 * 3 + 1
        """,
    )
    work.python("drill.py").expect(0)


@pytest.mark.thorough
def test_a_script_that_is_not_deterministic_and_is_cut_short_before_it_saves(work):
    work.write("train.py", RIGHT.replace("torch.manual_seed(0)", "").replace("% 3 == 2", "== 25"))
    output = drill(work, "--faults=kill,preempt", "--steps=12", "train.py", "{run_dir}").expect(1)
    assert "The script is not deterministic" in output
    assert "nothing was saved by step" in output
    assert "consistent, where judged" in output
    assert "FAILED 1 of 2, over 12 steps" in output


@pytest.mark.slow
@pytest.mark.thorough
def test_the_checkpointer_is_redirected_and_three_ranks_resume_exactly(work):
    work.write(
        "train.py",
        """
        import torch
        from resil.checkpoint import Checkpointer

        torch.distributed.init_process_group("gloo")
        torch.manual_seed(torch.distributed.get_rank())
        layers = (torch.nn.Linear(31, 31) for _ in range(3))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        with Checkpointer("real", {"model": model, "optimizer": optimizer}) as checkpoints:
            for step in range(checkpoints.restore(), 10**6):
                optimizer.zero_grad()
                model(torch.randn(4, 31)).square().mean().backward()
                optimizer.step()
                checkpoints.snapshot(step + 1)
                checkpoints.save(step + 1)
        """,
    )
    report = verdict(work, "--nproc-per-node=3", "--faults=kill", "--steps=15", "train.py")
    assert results(report) == ["identical"]
    assert not (work / "real").exists()


@pytest.mark.thorough
def test_three_ranks_with_their_own_resume_code_only_round(work):
    work.script("""
        import torch
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        layers = (torch.nn.Linear(31, 31) for _ in range(3))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        optimizer, first = torch.optim.SGD(model.parameters(), 0.1), 0
        file = Path(os.environ["RESIL_RUN_DIR"], "last.pt")
        if file.exists():
            first, weights = torch.load(file)
            model.load_state_dict(weights)
        for step in range(first, 10**6):
            torch.manual_seed(3 * step + rank())
            optimizer.zero_grad()
            model(torch.randn(4, 31)).square().mean().backward()
            optimizer.step()
            if rank() == 0:
                torch.save((step + 1, model.state_dict()), f"{file}.new")
                os.replace(f"{file}.new", file)
    """)
    report = verdict(work, "--nproc-per-node=3", "--faults=kill", "--steps=15", "train.py")
    assert results(report) == ["rounding"]


@pytest.mark.thorough
def test_bad_numbers_a_notice_during_a_restart_and_a_lost_node(work):
    faults, script = "--faults=nan,notice-during-restart,node-lost", EXAMPLES / "gpt.py"
    report = verdict(work, "--nproc-per-node=2", faults, script, "--steps=24", "--save-every=20")
    assert results(report) == ["identical"] * 3
    # Nothing is on disk before step 20, so each has resumed from a snapshot.
    nan, notice, lost_node = report["faults"]
    assert nan["steps_redone"] <= 1
    assert notice["steps_redone"] == 1
    # The newest snapshot may still have been on its way to the other node.
    assert lost_node["steps_redone"] < lost_node["step"]


def test_a_fault_comes_just_after_a_snapshot_however_slow_the_pace(work):
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        weight = torch.zeros(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        state = {"weight": weight, "optimizer": optimizer}
        with Checkpointer("ckpt", state, overhead=1e-9) as checkpoints:
            for step in range(checkpoints.restore() + 1, 31):
                weight.grad = torch.ones(1)
                optimizer.step()
                checkpoints.snapshot(step)
    """)
    (fault,) = verdict(work, "--faults=kill", "train.py")["faults"]
    assert (fault["result"], fault["steps_redone"]) == ("identical", 1)


@pytest.mark.slow
@pytest.mark.thorough
def test_lightning(work):
    work.write(
        "train.py",
        """
        import os, lightning, torch
        from lightning.pytorch.callbacks import ModelCheckpoint
        from torchdata.stateful_dataloader import StatefulDataLoader
        from resil.signals.lightning import PreemptionCallback

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
            def training_step(self, batch):
                return self.net(batch).square().mean()

        assert os.environ["WANDB_MODE"] == "disabled"
        torch.manual_seed(0)
        callbacks = [PreemptionCallback(), ModelCheckpoint("real", every_n_train_steps=2)]
        trainer = lightning.Trainer(callbacks=callbacks, max_steps=18, logger=False)
        trainer.fit(Model(), StatefulDataLoader(torch.randn(100, 4), 2))
        """,
    )
    report = verdict(work, "--faults=preempt,kill-during-save", "train.py")
    assert results(report) == ["identical"] * 2
    assert not (work / "real").exists()
    assert not (work / ".resil/lightning").exists()


def test_it_asks_first_where_the_kernel_cannot_protect_the_users_files(work):
    work.write("train.py", RIGHT)
    older_kernel = "from resil.drill import _confinement as c; c.can_confine = lambda: False"
    words = "-c", f"{older_kernel}; import resil.cli.__main__", "drill", "--auto-resume", "train.py"
    assert "add --yes" in work.python(*words).expect(2)
    asking = work.python(*words, kind=OnTerminal)
    asking.await_output("[y/N]")
    asking.type("\n")
    asking.expect(2)
    assert not (work / ".resil").exists()


@pytest.mark.thorough
def test_trials_that_share_state_get_no_verdict(work):
    cache = work.write("cache/empty", "").parent
    work.write("train.py", RIGHT)
    output = drill(work, "--steps=9", "train.py", cache, env={"TORCH_HOME": str(cache)}).expect(2)
    assert "the trials share state" in output
    assert "FAULT" not in output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--faults=kil train.py", "not 'kil'"),
        ("--steps=2 train.py", "6 or more"),
        ("--nnodes=2 train.py", "no place in a drill"),
        ("--nproc-per-node=0 train.py", "must be from 1"),
        ("--step=9 train.py", "did you mean --steps?"),
        ("trian.py", "did you mean train.py?"),
    ],
)
def test_wrong_usage(work, args, message):
    work.write("train.py", RIGHT)
    output = drill(work, "--yes", *args.split()).expect(2)
    assert message in output
    assert len(output.splitlines()) == 1


GAN = """
import os, sys, torch

torch.manual_seed(0)
nets = [torch.nn.Linear(4, 4).bfloat16() for _ in range(2)]
optimizers = [torch.optim.Adam(net.parameters(), 0.01) for net in nets]
parts, path, start = [*nets, *optimizers], f"{sys.argv[1]}/last.pt", 0
if os.path.exists(path):
    start, states = torch.load(path)
    for part, state in zip(parts, states):
        part.load_state_dict(state)
for step in range(start, 30):
    for net, optimizer in list(zip(nets, optimizers))[step % 3 > 0 :]:
        optimizer.zero_grad()
        (net(torch.ones(4).bfloat16()) - 9).square().mean().mul(1 + step / 10).backward()
        optimizer.step()
        net.weight.data.clamp_(-0.2, 0.2)
    if step % 3 == 0:
        torch.save((step + 1, [part.state_dict() for part in parts]), path)
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_two_optimizers_at_two_paces_with_clamped_weights_in_bfloat16(work):
    work.write("train.py", GAN)
    work.write(
        "drill.py",
        """
        from pathlib import Path
        from resil.drill._drill import Drill

        script = Path("train.py")
        right = script.read_text()
        job = Drill(command=["train.py", "{run_dir}"])
        job.measure_baseline()
        home, found = job.folder, []
        for old, new in [
            ("", ""),
            ("1 + step", "1 + step / 10 - start"),
            ("zip(parts, states)", "list(zip(parts, states))[1::2]"),
        ]:
            script.write_text(right.replace(old, new))
            job.folder = home / str(len(found))
            found.append(job.run_fault("kill").finding)
        assert [finding.result for finding in found] == ["identical", "diverged", "diverged"], found
        assert "optimizer 1 of 2" in found[2].cause, found
        """,
    )
    work.python("drill.py").expect(0)
