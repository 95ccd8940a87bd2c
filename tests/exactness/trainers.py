"""Stacks whose framework runs the loop, with one of resil's callbacks."""

import importlib

import rig
import torch


def lightning(with_resil, kind, callback="", package="lightning.pytorch"):
    pl = importlib.import_module(package)

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = rig.network()

        def training_step(self, batch, index):
            rig.record(self.current_epoch * rig.BATCHES + index, batch, self.optimizers())
            return self.head(self.backbone(batch)).square().mean()

        def validation_step(self, batch):
            rig.reach(f"validation-{self.current_epoch}")

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 0.01)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    class Swap(pl.Callback):
        def on_validation_start(self, trainer, module):
            self.kept = [each.detach().clone() for each in module.parameters()]
            for each in module.parameters():
                each.data.mul_(0.5)

        def on_validation_end(self, trainer, module):
            for each, kept in zip(module.parameters(), self.kept, strict=True):
                each.data.copy_(kept)

    callbacks = {
        "": list,
        "swap": lambda: [Swap()],
        "fine-tuning": lambda: [pl.callbacks.BackboneFinetuning(1, lambda epoch: 1.5)],
        "average": lambda: [pl.callbacks.WeightAveraging()],
        "swa": lambda: [pl.callbacks.StochasticWeightAveraging(0.001, 1, 2)],
        "reload": list,
    }[callback]()
    if with_resil:
        from resil.signals.lightning import PreemptionCallback

        callbacks.append(
            PreemptionCallback(dirpath=rig.store() or "runs", save_every=rig.store() and 0.05)
        )
    trainer = pl.Trainer(
        max_epochs=rig.EPOCHS,
        accumulate_grad_batches=rig.ACCUMULATED,
        callbacks=[*callbacks, pl.callbacks.ModelCheckpoint("saves", every_n_train_steps=2)],
        reload_dataloaders_every_n_epochs=2 * (callback == "reload"),
        accelerator="cpu",
        devices=rig.WORLD,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    workers = {"num_workers": 1, "persistent_workers": True} if kind == "persistent" else {}
    validation = torch.utils.data.DataLoader(range(3 * rig.WORLD), **workers)
    trainer.fit(model := Model(), rig.loader(kind), validation)
    rig.finish(model)


class Tokens(rig.Augmented):
    def __getitem__(self, index):
        tokens = (super().__getitem__(index) * 10).long() % 16
        return {"input_ids": tokens, "labels": tokens}


def transformers(with_resil, variant=""):
    import transformers as hf

    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 16, "n_positions": 4}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    if variant == "adapter":
        import peft

        config = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config, adapter_name="mine")
    kind, settings, data, more = hf.Trainer, hf.TrainingArguments, Tokens(), {}
    if variant == "trl":
        import datasets
        import tokenizers
        import trl

        kind, settings = trl.SFTTrainer, trl.SFTConfig
        data = datasets.Dataset.from_dict({"input_ids": torch.randint(16, (len(data), 4)).tolist()})
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, "<end>"))
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
        more = {"processing_class": tokenizer}

    class Recording(kind):
        def training_step(self, model, inputs, *args):
            is_second = self.accelerator.sync_gradients
            number = self.state.global_step * rig.ACCUMULATED + is_second
            rig.record(number, inputs["input_ids"], self.optimizer)
            return super().training_step(model, inputs, *args)

        def prediction_step(self, *args, **kwargs):
            rig.reach(f"validation-{int(self.state.epoch) - 1}")
            return super().prediction_step(*args, **kwargs)

    arguments = settings(
        "out",
        max_steps=rig.EPOCHS * rig.BATCHES // rig.ACCUMULATED,
        per_device_train_batch_size=rig.SIZE,
        gradient_accumulation_steps=rig.ACCUMULATED,
        learning_rate=0.01,
        lr_scheduler_type="constant" if variant == "" else "linear",
        eval_strategy="epoch",
        save_steps=2,
        save_only_model=variant == "weights-only",
        dataloader_num_workers=2 * (variant == "workers"),
        dataloader_persistent_workers=variant == "workers",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
        report_to=[],
    )
    checkpoint = None
    if with_resil:
        from resil.signals.transformers import PreemptionCallback, last_checkpoint

        more["callbacks"] = [PreemptionCallback(dirpath=rig.store())]
        checkpoint = last_checkpoint("out")
    trainer = Recording(model, arguments, train_dataset=data, eval_dataset=data, **more)
    trainer.train(resume_from_checkpoint=checkpoint)
    rig.finish(model)
