"""How a refusal of inexact data reaches the user, and the way to go on regardless."""

import re

import pytest

from trainees import saved_steps

DRAWING = """
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 20
        def __getitem__(self, index):
            return torch.rand(1)
    torch.manual_seed(0)
    loader = StatefulDataLoader(Noisy(), num_workers=1)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
"""
WITH_A_CHECKPOINTER = """
    from resil.checkpoint import Checkpointer
    with Checkpointer("ckpt", {"data": loader}) as checkpoints:
        for step, batch in enumerate(loader, checkpoints.restore() + 1):
            checkpoints.save(step)
            if step == 3:
                break
"""


def test_a_plain_script_is_refused_in_its_first_steps_and_at_its_resume(work):
    work.script(DRAWING + WITH_A_CHECKPOINTER)
    output = work.python("train.py").expect(2)
    assert "the loader 'data' is a StatefulDataLoader whose workers draw" in output
    assert "Use a plain DataLoader. RESIL_RESUME_ANYWAY=1 goes on regardless" in output
    assert "Traceback" not in output
    work.python("train.py", env={"RESIL_RESUME_ANYWAY": "1"}).expect(0)

    output = work.launch("train.py").expect(2)
    assert "will not resume: the loader 'data'" in output
    assert "--resume-anyway goes on regardless" in output
    assert "Traceback" not in output
    assert saved_steps(work, "ckpt") == [1, 2, 3]
    assert "Going on, as --resume-anyway says" in work.launch("--resume-anyway", "train.py").expect(
        0
    )


def test_auto_resume_names_it_and_refuses_only_the_resume(work):
    work.script("""
        import torch
        rows = torch.utils.data.Subset(torch.ones(4, 1), [0, 1, 2, 3])
        loader = torch.utils.data.DataLoader(rows, num_workers=1, persistent_workers=True)
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for epoch in range(5):
            for batch in loader:
                model(batch).sum().backward()
                optimizer.step()
            rows.indices[0] = epoch % 3 + 1
            if epoch == 3 and not os.path.exists("killed"):
                mark("killed")
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    output = work.launch("--auto-resume", "--overhead=1", "train.py").expect(2)
    named = output.index("a resume will be refused, as the loader of Subset")
    assert named < output.index("SIGKILL") < output.index("will not resume: the loader of Subset")
    assert "Traceback" not in output
    work.launch("--auto-resume", "--resume-anyway", "train.py").expect(0)


def test_auto_resume_refuses_an_order_that_does_not_come_again(work):
    work.script("""
        import random, torch
        class Unseeded:
            def __iter__(self):
                return iter(random.SystemRandom().sample(range(1000), 40))
        loader = torch.utils.data.DataLoader(torch.ones(1000, 1), 4, sampler=Unseeded())
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for step, batch in enumerate(loader):
            model(batch).sum().backward()
            optimizer.step()
            if step == 5:
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    output = work.launch("--auto-resume", "--overhead=1", "train.py").expect(2)
    assert "will not resume: the loader of Tensor has a sampler that gives another" in output
    assert "Traceback" not in output


@pytest.mark.thorough
@pytest.mark.parametrize(
    "batches",
    [
        "DataLoader(Epochal(), 2, num_workers=2, persistent_workers=True)",
        "DataLoader(Counting(), 2, num_workers=2, in_order=False)",
        "DataLoader(a_set := Scaled(), 2, num_workers=1, persistent_workers=True)",
        "StatefulDataLoader(Counting(), 2, num_workers=1)",
    ],
)
def test_auto_resume_does_not_refuse_what_it_can_resume(work, batches):
    work.script(f"""
        import random, torch
        from torch.utils.data import DataLoader, IterableDataset
        from torchdata.stateful_dataloader import StatefulDataLoader
        class Epochal(IterableDataset):
            epoch = -1
            def __iter__(self):
                self.epoch += 1
                yield from torch.tensor(random.Random(self.epoch).sample(range(99), 8)).float()
        class Counting:
            calls = 0
            def __len__(self):
                return 16
            def __getitem__(self, index):
                self.calls += 1
                return self.calls + torch.rand(())
        class Scaled(Counting):
            scale = 1.0
            def __getitem__(self, index):
                return torch.tensor(index * self.scale)
        torch.manual_seed(0)
        loader, model = {batches}, torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
        for epoch in range(3):
            for index, batch in enumerate(loader):
                optimizer.zero_grad()
                model(batch).sum().backward()
                optimizer.step()
                if (epoch, index) == (1, 4) and not os.path.exists("killed"):
                    mark("killed")
                    os.kill(os.getpid(), signal.SIGKILL)
            loader.dataset.scale = epoch + 2.0
        print("weights", model.weight.tolist())
    """)
    words = ("--auto-resume", "--overhead=1", "train.py")
    resumed, whole = (work.launch(*more, *words).expect(0) for more in ((), ["--fresh"]))
    assert "resuming after" in resumed
    assert "refused" not in resumed
    assert re.findall("weights .*", resumed) == re.findall("weights .*", whole) != []


@pytest.mark.thorough
def test_a_callback_refuses_in_the_first_steps_too(work):
    work.script(
        DRAWING
        + """
    import lightning
    from resil.signals.lightning import PreemptionCallback
    class Model(lightning.LightningModule):
        def training_step(self, batch):
            return model(batch).sum()
        def configure_optimizers(self):
            return optimizer
    lightning.Trainer(max_epochs=1, callbacks=[PreemptionCallback()]).fit(Model(), loader)
    """
    )
    assert "whose workers draw random numbers" in work.python("train.py").expect(2)
