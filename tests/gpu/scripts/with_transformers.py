"""transformers' Trainer, in bfloat16."""

import rig
import torch
import transformers as hf


class Faults(hf.TrainerCallback):
    def on_optimizer_step(self, *args, **kwargs):
        rig.end_step()


rig.begin()
config = hf.GPT2Config(n_layer=1, n_head=1, n_embd=64, vocab_size=16, n_positions=4)
model = hf.GPT2LMHeadModel(config)
data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (80, 4))]
device = {"bf16": True} if rig.HAS_GPU else {"use_cpu": True}
arguments = hf.TrainingArguments(
    "out", num_train_epochs=4, report_to=[], disable_tqdm=True, **device
)
hf.Trainer(model, arguments, train_dataset=data, callbacks=[Faults()]).train()
rig.report(model)
