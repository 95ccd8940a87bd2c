"""The framework callbacks under `resil launch`, where snapshots protect them from a crash."""

import pytest

from trainees import restores

COMMON = """
    import zlib, torch
    options = dict(word.split("=") for word in sys.argv[1:])
    def strike(step, moment):
        for fault in os.environ.get("FAULTS", "").split():
            kind, when, at = fault.split(":")
            is_due = (when, int(at), rank()) == (moment, step, int(os.environ["WORLD_SIZE"]) - 1)
            if is_due and not os.path.exists(fault):
                mark(fault)
                if kind == "nan":
                    return float("nan")
                assert kind == "kill"
                os.kill(os.getpid(), signal.SIGKILL)
        return 1
    def finish(model):
        values = [each.tolist() for each in model.parameters()]
        mark(f"result-{options['out']}", zlib.crc32(repr(values).encode()))
"""
LIGHTNING = """
    import lightning
    from torchdata.stateful_dataloader import StatefulDataLoader
    from resil.signals.lightning import PreemptionCallback
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layers = torch.nn.Linear(4, 300), torch.nn.Dropout(), torch.nn.Linear(300, 200)
            self.net = torch.nn.Sequential(*layers)
        def training_step(self, batch):
            loss = self.net(batch).square().mean() * strike(self.global_step + 1, "forward")
            self.log("loss", loss)
            return loss
        def validation_step(self, batch):
            self.log("val", self.net(batch).mean())
        def on_train_batch_end(self, *_):
            strike(self.global_step, "update")
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
    torch.manual_seed(0)
    model, data = Model(), torch.randn(20 * int(os.environ["WORLD_SIZE"]), 4)
    sampler = torch.utils.data.DistributedSampler(data, int(os.environ["WORLD_SIZE"]), rank())
    callback = PreemptionCallback(overhead=1)
    trainer = lightning.Trainer(
        max_epochs=3, callbacks=[callback], logger=False, enable_checkpointing=False,
        enable_progress_bar=False, enable_model_summary=False, accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
    )
    validation = torch.utils.data.DataLoader(data, 10)
    trainer.fit(model, StatefulDataLoader(data, 4, sampler=sampler), validation)
    finish(model)
"""
TRANSFORMERS = """
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer
    from transformers import TrainerCallback, TrainingArguments
    from resil.signals.transformers import PreemptionCallback, last_checkpoint
    class Faults(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            self.factor = strike(state.global_step + 1, "forward")
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            model.lm_head.weight.grad *= self.factor
        def on_optimizer_step(self, args, state, control, **kwargs):
            strike(state.global_step + 1, "update")
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=64, vocab_size=16))
    rows = torch.randint(16, (20 * int(os.environ["WORLD_SIZE"]), 4))
    data = [{"input_ids": row, "labels": row} for row in rows]
    args = TrainingArguments(
        options["out"], max_steps=15, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        save_steps=4, eval_strategy="epoch", use_cpu=True, disable_tqdm=True, report_to=[],
        learning_rate=0.01, logging_steps=1, save_total_limit=1,
    )
    callbacks = [PreemptionCallback(overhead=1), Faults()]
    trainer = Trainer(model, args, train_dataset=data, eval_dataset=data, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=last_checkpoint(args.output_dir))
    assert [each["step"] for each in trainer.state.log_history if "loss" in each][-1] == 15
    finish(model)
"""
FAULTS = "kill:forward:3 kill:forward:6 kill:update:7 nan:forward:10 kill:forward:14"


@pytest.mark.thorough
@pytest.mark.parametrize("framework", [LIGHTNING, TRANSFORMERS], ids=["lightning", "transformers"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_crashes_cost_a_step_and_the_last_one_leaves_a_checkpoint(work, framework, ranks):
    work.script(COMMON + framework)
    options = f"--nproc-per-node={ranks}", "--max-restarts=3", "--nonfinite=rollback"
    work.launch(*options, "train.py", "out=unbroken").expect(0)
    command = *options, "train.py", "out=broken"
    output = work.launch(*command, env={"FAULTS": FAULTS}).expect(137)
    assert "saved the snapshot of step 13" in output
    work.launch(*command).expect(0)
    steps = [step for _, step in restores(work) if step]
    assert (steps[:2], steps[-1]) == ([2, 5], 13)
    assert steps[2] in (6, 7)
    assert [event["step"] for event in work.events("rollback")] == [10]
    assert (work / "result-broken").read_text() == (work / "result-unbroken").read_text()
