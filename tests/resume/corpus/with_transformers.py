"""transformers' Trainer runs the loop, beside a checkpoint that another run has left."""

import os

import torch
import toy
import transformers as hf

toy.seed()
os.makedirs("out/checkpoint-99", exist_ok=True)
model = hf.GPT2LMHeadModel(
    hf.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=4)
)
data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (48, 4))]
arguments = hf.TrainingArguments(
    "out", num_train_epochs=5, use_cpu=True, report_to=[], disable_tqdm=True
)
hf.Trainer(model, arguments, train_dataset=data).train()
toy.report(model)
