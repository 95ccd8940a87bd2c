"""The limits outside the loaders: each one gets one warning at the resume."""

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


def test_a_lightning_checkpoint_in_accumulation_with_a_batch_fetched_ahead(work):
    work.script("""
        import lightning, torch
        from torchdata.stateful_dataloader import StatefulDataLoader
        from resil.signals.lightning import PreemptionCallback
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(9))
        class Model(lightning.LightningModule):
            def training_step(self, batch):
                if batch == 4 and not os.path.exists("killed"):
                    mark("killed")
                    os.kill(os.getpid(), signal.SIGKILL)
                return self.weight * 1
            def validation_step(self, batch):
                pass
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
        model = Model()
        model.weight = torch.nn.Parameter(torch.zeros(()))
        lightning.Trainer(
            max_epochs=1, accumulate_grad_batches=2, val_check_interval=3,
            callbacks=[PreemptionCallback()],
        ).fit(model, StatefulDataLoader(Stream()), torch.utils.data.DataLoader([0]))
    """)
    work.python("train.py").expect(-9)
    output = work.python("train.py").expect(0)
    assert output.count("lacks some gradients") == output.count("that batch is skipped") == 1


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
    outputs = (work.python("train.py", env={"EPOCHS": n}).expect(0) for n in "12")
    assert [each.count("ModelPruning does not save its masks") for each in outputs] == [0, 1]
