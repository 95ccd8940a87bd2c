"""Resumes after something has changed: the number of ranks, a config file, or the launcher."""

import json
import shutil
import textwrap
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[1] / "samples"
FEWER = """
    import torch, torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler
    from torchdata.stateful_dataloader import StatefulDataLoader
    from resil.checkpoint import Checkpointer, Epochs
    dist.init_process_group("gloo")
    world, samples = dist.get_world_size(), range(240)
    def batched(kind, sampler):
        return kind(samples, 4 // world, sampler=sampler, shuffle=not sampler)
    loaders = {
        "plain": batched(DataLoader, DistributedSampler(samples)),
        "torchdata": batched(StatefulDataLoader, DistributedSampler(samples)),
        "either": batched(DataLoader, DistributedSampler(samples) if world > 1 else None),
    }
    if "unknown" in sys.argv:
        loaders = {"unknown": batched(DataLoader, samples[rank() :: world])}
    for name, loader in loaders.items():
        with Checkpointer(name, {"data": (epochs := Epochs(loader, 2))}) as checkpoints:
            first = checkpoints.restore() + 1
            for step, batch in enumerate(epochs.batches(), first):
                print([step, *batch.tolist()], file=open(f"{name}.txt", "a"), flush=True)
                if str(step) in sys.argv:
                    checkpoints.save(step)
                    break
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    "starts",
    [
        [(2, 46), (1, 0)],
        [(1, 10), (2, 20), (2, 30), (1, 60), (2, 0)],
    ],
)
@pytest.mark.thorough
def test_an_epoch_goes_on_with_the_samples_that_are_left(work, starts):
    work.script(FEWER)
    for ranks, stop in starts:
        work.launch(f"--nproc-per-node={ranks}", "train.py", stop).expect(0)
    for name in ("plain", "torchdata", "either"):
        rows = list(map(json.loads, (work / f"{name}.txt").read_text().splitlines()))
        for steps in (range(1, 61), range(61, 121)):
            seen = [sample for step, *batch in rows if step in steps for sample in batch]
            assert sorted(seen) == list(range(240)), name
        assert max(rows)[0] == 120


def test_a_loader_that_cannot_divide_its_rest_anew_is_refused(work):
    work.script(FEWER)
    work.launch("--nproc-per-node=2", "train.py", "unknown", 10).expect(0)
    assert "cannot divide the rest of its epoch" in work.launch("train.py", "unknown").expect(2)
    work.launch("--resume-anyway", "train.py", "unknown").expect(0)


def test_it_is_not_after_its_last_batch(work):
    work.script(FEWER)
    work.launch("--nproc-per-node=2", "train.py", "unknown", 60).expect(0)
    work.launch("train.py", "unknown").expect(0)
    assert max(map(json.loads, (work / "unknown.txt").read_text().splitlines()))[0] == 120


@pytest.mark.parametrize(("seed", "orders"), [("rank()", 2), ("0", 1)])
def test_a_new_rank_shares_a_loaders_generator_only_if_the_script_has_it_so(work, seed, orders):
    work.script(f"""
        import torch
        from resil.checkpoint import Checkpointer
        torch.distributed.init_process_group("gloo")
        generator = torch.Generator().manual_seed({seed})
        loader = torch.utils.data.DataLoader(range(20), 20, shuffle=True, generator=generator)
        with Checkpointer("ckpt", dict(data=loader)) as checkpoints:
            step = checkpoints.restore()
            mark(f"order-{{rank()}}", list(loader))
            checkpoints.save(step + 1)
        torch.distributed.destroy_process_group()
    """)
    for ranks in (1, 2):
        work.launch(f"--nproc-per-node={ranks}", "train.py").expect(0)
    assert len({(work / f"order-{rank}").read_text() for rank in range(2)}) == orders


def test_so_it_is_with_the_scripts_generators_under_auto_resume(work):
    work.script("""
        import json, random, torch
        torch.distributed.init_process_group("gloo")
        own, shared = random.Random(rank()), random.Random(7)
        weight = torch.zeros((), requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        for step in range(9):
            mark(f"draws-{rank()}", json.dumps([own.random(), shared.random()]))
            weight.sin().backward()
            optimizer.step()
            if step == 2 and torch.distributed.get_world_size() == 1:
                signal.raise_signal(signal.SIGTERM)
        torch.distributed.destroy_process_group()
    """)
    work.launch("--auto-resume", "train.py").expect(75)
    work.launch("--auto-resume", "--resume-anyway", "--nproc-per-node=2", "train.py").expect(0)
    first, new = (json.loads((work / f"draws-{rank}").read_text()) for rank in range(2))
    assert first[0] != new[0]
    assert first[1] == new[1]


@pytest.mark.parametrize(("sampler", "is_named"), [("None", False), ("[*range(9)]", True)])
def test_an_elastic_job_hears_of_that_beforehand(work, sampler, is_named):
    work.script(f"""
        import torch
        weight = torch.zeros((), requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        for batch in torch.utils.data.DataLoader(range(9), sampler={sampler}):
            (weight * batch).sum().backward()
            optimizer.step()
    """)
    output = work.launch("--auto-resume", "--elastic-level=1", "train.py").expect(0)
    assert ("on another number of ranks will be refused" in output) == is_named


MODEL = """
    import lightning, os, signal, torch
    class Model(lightning.LightningModule):
        def __init__(self, rate: float = 1.0, margin: float = 0.0):
            super().__init__()
            self.save_hyperparameters()
            self.weight = torch.nn.Parameter(torch.zeros(()))
        def train_dataloader(self):
            return torch.utils.data.DataLoader(range(9))
        def training_step(self, batch):
            if self.global_step == int(os.environ.get("NOTICE_AT", -1)):
                signal.raise_signal(signal.SIGTERM)
            return self.weight * 1
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.hparams.rate)
        def on_train_end(self):
            print("finished with", self.weight.item())
"""


@pytest.mark.thorough
def test_an_edited_hydra_config_is_named(work):
    work.write("model.py", textwrap.dedent(MODEL))
    work.script("""
        import hydra, lightning, model
        from resil.signals.lightning import PreemptionCallback
        @hydra.main(".", "config", version_base="1.1")
        def main(config):
            trainer = lightning.Trainer(max_steps=6, callbacks=[PreemptionCallback()])
            trainer.fit(model.Model(**config))
        main()
    """)

    def start(rate, margin, status, notice_at=-1):
        work.write("config.yaml", f"rate: {rate}\nmargin: {margin}\n")
        return work.python("train.py", env={"NOTICE_AT": str(notice_at)}).expect(status)

    start(1.0, 0.0, 75, notice_at=2)
    assert "lr was 1.0 and is 0.5 now" in start(0.5, 0.0, 1)
    output = start(1.0, 0.1, 0)
    assert "model.margin was 0.0 and is 0.1 now); it goes on" in output
    assert "finished with -6.0" in output
    assert "undo that to go on, or to start afresh" in start(1.0, 0.2, 1)


@pytest.mark.thorough
def test_lightning_cli_keeps_its_state_where_it_was_started_and_restarts(work):
    work.write("model.py", textwrap.dedent(MODEL))
    work.script("""
        import model
        from lightning.pytorch.cli import LightningCLI
        LightningCLI(model.Model)
    """)
    (work / "configs").mkdir()
    work.write(
        "configs/x.yaml",
        "trainer: {max_steps: 6, callbacks: [resil.signals.lightning.PreemptionCallback], "
        "logger: {class_path: CSVLogger, init_args: {save_dir: logs, version: fixed}}}",
    )
    command = "train.py", "fit", "--config", "configs/x.yaml"
    work.python(*command, env={"NOTICE_AT": "2"}).expect(75)
    assert "finished with -6.0" in work.python(*command).expect(0)
    assert [each.parent for each in work.path.rglob(".resil")] == [work.path]


def test_accelerates_options_get_a_hint(work):
    assert "as --nproc-per-node" in work.launch("--num_processes=2", "train.py").expect(2)


@pytest.mark.thorough
def test_accelerates_config_file_is_pointed_out_until_its_variable_is_set(work):
    (work / "accelerate").mkdir()
    work.write("accelerate/default_config.yaml", "mixed_precision: bf16")
    work.script("import accelerate\nprint('in', accelerate.Accelerator().mixed_precision)")
    env = {"HF_HOME": str(work.path)}
    assert "set ACCELERATE_MIXED_PRECISION=bf16" in work.launch("train.py", env=env).expect(0)
    output = work.launch("train.py", env=env | {"ACCELERATE_MIXED_PRECISION": "bf16"}).expect(0)
    assert "in bf16" in output
    assert "accelerate launch" not in output


@pytest.mark.thorough
def test_a_loader_of_version_1_goes_on_in_its_epoch(work):
    shutil.copytree(SAMPLES / "checkpoint-v1", work / "ckpt")
    work.script("""
        import torch
        from torchdata.stateful_dataloader import StatefulDataLoader
        from resil.checkpoint import Checkpointer, Epochs
        torch.distributed.init_process_group("gloo")
        def loader():
            torch.manual_seed(rank())
            torch.nn.Linear(2, 2)  # make.py builds its model first.
            return StatefulDataLoader(torch.arange(40.0).view(20, 2), 4, shuffle=True)
        expected = [batch.tolist() for batch in Epochs(loader(), 2).batches()]
        with Checkpointer("ckpt", {"data": (data := Epochs(loader(), 2))}) as checkpoints:
            assert checkpoints.restore() == 3
            assert [batch.tolist() for batch in data.batches()] == expected[3:]
        torch.distributed.destroy_process_group()
    """)
    work.launch("--nproc-per-node=2", "train.py").expect(0)


@pytest.mark.thorough
def test_lightning_on_fewer_ranks_goes_on_with_the_samples_that_are_left(work):
    work.script("""
        import lightning, torch
        from resil.signals.lightning import PreemptionCallback
        world = int(os.environ["WORLD_SIZE"])
        class Model(lightning.LightningModule):
            def training_step(self, batch):
                print(*batch.tolist(), file=open("seen", "a"), flush=True)
                if self.global_step == 44 and world == 2:
                    signal.raise_signal(signal.SIGTERM)
                return self.weight * 1
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
        model = Model()
        model.weight = torch.nn.Parameter(torch.zeros(()))
        trainer = lightning.Trainer(
            max_epochs=1, accelerator="cpu", devices=world, callbacks=[PreemptionCallback()]
        )
        trainer.fit(model, torch.utils.data.DataLoader(range(240), 4 // world, shuffle=True))
        print("finished at step", trainer.global_step)
    """)
    work.launch("--nproc-per-node=2", "train.py").expect(75)
    assert "finished at step 60" in work.launch("train.py").expect(0)
    assert sorted(map(int, (work / "seen").read_text().split())) == list(range(240))


@pytest.mark.thorough
def test_sharded_models_with_adapters_and_an_average_move_to_other_ranks(work):
    work.script("""
        import zlib, peft, torch, torch.distributed as dist
        from torch import nn
        from torch.distributed.fsdp import fully_shard
        from resil.checkpoint import Checkpointer
        dist.init_process_group("gloo")
        world = dist.get_world_size()
        mesh = dist.device_mesh.init_device_mesh("cpu", (world,))
        torch.manual_seed(world)
        def tied():
            model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
            model[1].weight = model[0].weight
            return model
        lora = peft.LoraConfig(r=2, target_modules=["0"])
        adapted = peft.get_peft_model(nn.Sequential(nn.Linear(5, 5)), lora, adapter_name="mine")
        models = [fully_shard(each, mesh=mesh) for each in (adapted, tied(), tied())]
        trained = ([p for p in each.parameters() if p.requires_grad] for each in models[:2])
        optimizers = [torch.optim.AdamW(each) for each in trained]
        models[2].requires_grad_(False)
        def say(word, step):
            tensors = [p for each in models for p in each.parameters()]
            tensors += [s["exp_avg"] for each in optimizers for s in each.state.values()]
            digest = zlib.crc32(repr([each.full_tensor().tolist() for each in tensors]).encode())
            rank() or print(step, digest, file=open(word, "a"))
        with Checkpointer("ckpt", {"models": models, "optimizers": optimizers}) as checkpoints:
            if step := checkpoints.restore():
                say("restored", step)
            models[1](models[0](torch.randn(2, 5))).sum().backward()
            for each in optimizers:
                each.step()
            with torch.no_grad():
                for average, live in zip(models[2].parameters(), models[1].parameters()):
                    average.lerp_(live, 0.1)
            checkpoints.save(step + 1)
            say("saved", step + 1)
        dist.destroy_process_group()
    """)
    for ranks in (2, 3, 1):
        work.launch(f"--nproc-per-node={ranks}", "train.py").expect(0)
    saved, restored = ((work / name).read_text().splitlines() for name in ("saved", "restored"))
    assert (restored, len(saved)) == (saved[:2], 3)
