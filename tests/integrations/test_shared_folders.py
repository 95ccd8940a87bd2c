"""Runs under --auto-resume whose frameworks write their checkpoints in the same folder."""

import sys

import pytest

COMMON = """
    import zlib, torch
    name, first_start = sys.argv[1], not os.path.exists(f"steps-{sys.argv[1]}")
    def on_step(step):
        print(step, file=open(f"steps-{name}", "a"))
        if (name, step, first_start) == ("stopped", 5, True):
            signal.raise_signal(signal.SIGTERM)
    def finish(model):
        values = [weight.tolist() for weight in model.parameters()]
        mark(f"result-{name}", zlib.crc32(repr(values).encode()))
    torch.manual_seed(0)
"""
TRANSFORMERS = """
    import transformers as hf
    class Steps(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            on_step(state.global_step)
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (96, 4))]
    args = hf.TrainingArguments(
        "out", max_steps=12, save_steps=2, save_total_limit=2, use_cpu=True, report_to=[],
        disable_tqdm=True, learning_rate=float(Path("rate").read_text()),
    )
    hf.Trainer(model, args, train_dataset=data, callbacks=[Steps()]).train()
    finish(model)
"""
LIGHTNING = """
    import lightning
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(4, 1)
        def training_step(self, batch):
            on_step(self.global_step)
            return self.net(batch).square().mean()
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), float(Path("rate").read_text()))
    saver = lightning.pytorch.callbacks.ModelCheckpoint("out", every_n_train_steps=2)
    trainer = lightning.Trainer(
        max_steps=12, callbacks=[saver], accelerator="cpu", logger=False, enable_progress_bar=False
    )
    trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.randn(96, 4), 8, shuffle=True))
    finish(model)
"""
FRAMEWORKS = pytest.mark.parametrize(
    "framework", [LIGHTNING, TRANSFORMERS], ids=["lightning", "transformers"]
)


def steps(folder, name):
    return [int(step) for step in (folder / f"steps-{name}").read_text().split()]


@pytest.mark.thorough
def test_a_trainer_resumes_after_another_has_used_its_output_folder(work):
    work.script(COMMON + TRANSFORMERS)
    work.write("rate", "0.01")
    work.launch("--auto-resume", "train.py", "stopped").expect(75)
    output = work.launch("--auto-resume", "train.py", "other").expect(0)
    work.launch("--auto-resume", "train.py", "stopped").expect(0)
    assert steps(work, "stopped") == steps(work, "other") == list(range(12))
    assert (work / "result-stopped").read_text() == (work / "result-other").read_text()
    assert "this run's checkpoints go to out/_run-" in output
    assert len(list(work.path.glob("out/checkpoint-*"))) == 2
    assert len(list(work.path.glob("out/_run-*/checkpoint-*"))) == 2


@pytest.mark.thorough
@FRAMEWORKS
def test_an_edited_rate_is_refused(work, framework):
    work.script(COMMON + framework)
    work.write("rate", "0.01")
    work.launch("--auto-resume", "train.py", "stopped").expect(75)
    work.write("rate", "0.02")
    output = work.launch("--auto-resume", "train.py", "stopped").expect(2)
    assert "lr was 0.01 and is 0.02 now" in output
    assert "restart 1" not in output


@pytest.mark.thorough
@FRAMEWORKS
def test_a_run_resumes_after_its_project_has_moved(work, framework):
    def launch(folder):
        words = "-m", "resil.cli", "launch", "--auto-resume", "train.py", "stopped"
        return work.start("env", "-C", folder, sys.executable, *words)

    before, after = work.write("before/rate", "0.01").parent, work / "after"
    for file in (work.script(COMMON + framework), work / "kit.py"):
        file.rename(before / file.name)
    launch(before).expect(75)
    before.rename(after)
    launch(after).expect(0)
    assert steps(after, "stopped") == list(range(12))
    assert not before.exists()
    assert len(list(after.glob("out/*.ckpt"))) == (framework == LIGHTNING)
