"""The limits outside the loaders: what becomes exact, is refused or gets a warning."""

import pytest

pytestmark = pytest.mark.thorough


def test_a_static_graph_keeps_ddp_from_its_bucket_order_on_three_ranks(work):
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), static_graph=True)
        with Checkpointer("ckpt", dict(model=model)) as checkpoints:
            step = checkpoints.restore()
            model(torch.ones(2)).sum().backward()
            checkpoints.save(step + 1)
        torch.distributed.destroy_process_group()
    """)
    outputs = (work.launch("--nproc-per-node=3", "train.py").expect(0) for _ in range(2))
    assert [each.count("may round differently") for each in outputs] == [0, 1]


@pytest.mark.parametrize(
    ("accumulation", "loader"),
    [(2, "DataLoader"), (1, "StatefulDataLoader"), (2, "StatefulDataLoader")],
)
def test_a_lightning_checkpoint_in_accumulation_or_with_a_batch_fetched_ahead(
    work, accumulation, loader
):
    work.script(f"""
        import lightning, torch
        from torch.utils.data import DataLoader
        from torchdata.stateful_dataloader import StatefulDataLoader
        from resil.signals.lightning import PreemptionCallback
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return (index + torch.rand(()) / 2 for index in range(18))
        class Model(lightning.LightningModule):
            def training_step(self, batch):
                print("batch", int(batch), flush=True)
                if str(int(batch)) in sys.argv[1:] and not os.path.exists(f"killed{{int(batch)}}"):
                    mark(f"killed{{int(batch)}}")
                    os.kill(os.getpid(), signal.SIGKILL)
                return (self.weight * (batch + torch.rand(()))).sin().sum()
            def validation_step(self, batch):
                pass
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
        torch.manual_seed(0)
        model = Model()
        model.weight = torch.nn.Parameter(torch.zeros(()))
        lightning.Trainer(
            max_epochs=1, accumulate_grad_batches={accumulation}, val_check_interval=3,
            callbacks=[PreemptionCallback()], enable_progress_bar=False,
        ).fit(model, {loader}(Stream()), DataLoader([0]))
        print("weight", model.weight.item())
    """)
    unbroken = work.python("train.py").expect(0).partition("weight ")[2].split()[0]
    for _ in range(2):
        work.python("train.py", 10, 13).expect(-9)
    output = work.python("train.py", 10, 13).expect(0)
    assert f"weight {unbroken}" in output
    assert "batch 7\n" not in output


OWN_DATA = """
    import datasets, lightning, torch
    from resil.signals.lightning import PreemptionCallback
    class Batches:
        done = 0
        def __iter__(self):
            while self.done < 4:
                self.done += 1
                yield {"x": self.done + torch.rand(())}
            self.done = 0
        def state_dict(self):
            return {"done": self.done}
        def load_state_dict(self, state):
            self.done = state["done"]
    class Model(lightning.LightningModule):
        def training_step(self, batch):
            if str(self.global_step) == os.environ["STOP"]:
                signal.raise_signal(signal.SIGTERM)
            return (self.weight * (batch["x"] + torch.rand(()))).sin()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())
    torch.manual_seed(0)
    model = Model()
    model.weight = torch.nn.Parameter(torch.zeros(()))
    stream = datasets.Dataset.from_dict({"x": [1, 2, 3, 4]}).to_iterable_dataset()
    data = stream if "datasets" in sys.argv else Batches()
    trainer = lightning.Trainer(
        max_epochs=3, max_steps=int(os.environ.get("STEPS", -1)), enable_progress_bar=False,
        callbacks=[PreemptionCallback(dirpath=os.environ.get("RUN", "broken"))],
    )
    trainer.fit(model, data)
    mark("result", [trainer.global_step, model.weight.item()])
"""


@pytest.mark.parametrize("kind", ["own", "datasets"])
def test_lightning_with_data_that_keeps_its_own_state(work, kind):
    work.script(OWN_DATA)
    work.python("train.py", kind, env={"STOP": "", "RUN": "unbroken"}).expect(0)
    unbroken = (work / "result").read_text()
    for stop, status in (("3", 75), ("5", 75), ("", 0)):  # The first is at an epoch's end.
        work.python("train.py", kind, env={"STOP": stop}).expect(status)
    assert (work / "result").read_text() == unbroken


def test_a_fit_that_gets_more_steps_is_refused_if_it_had_cut_its_epoch(work):
    work.script(OWN_DATA)

    def run(steps, **env):
        return work.python("train.py", env={"STOP": "", "STEPS": str(steps), **env})

    for _ in range(2):
        run(2).expect(0)
    assert "would skip the rest" in run(6).expect(2)
    run(6, RESIL_RESUME_ANYWAY="1").expect(0)
    run(8).expect(0)  # Step 6 was the last of its epoch.


def test_lightnings_pruning(work):
    work.script("""
        import lightning, torch
        from resil.signals.lightning import PreemptionCallback
        class Model(lightning.LightningModule):
            def training_step(self, batch):
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
        model = Model()
        model.layer = torch.nn.Linear(4, 4)
        pruning = lightning.pytorch.callbacks.ModelPruning("l1_unstructured")
        trainer = lightning.Trainer(
            max_epochs=int(os.environ["EPOCHS"]), callbacks=[pruning, PreemptionCallback()]
        )
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(2, 4)))
    """)
    output = work.python("train.py", env={"EPOCHS": "1"}).expect(0)
    assert "a resume after the pruning will be refused" in output
    work.python("train.py", env={"EPOCHS": "1"}).expect(0)
    assert "pruned weights would grow" in work.python("train.py", env={"EPOCHS": "2"}).expect(2)
    work.python("train.py", env={"EPOCHS": "2", "RESIL_RESUME_ANYWAY": "1"}).expect(0)
