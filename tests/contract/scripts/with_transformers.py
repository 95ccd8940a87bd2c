import sys

import common
from torch import nn
from transformers import Trainer, TrainingArguments

from resil.signals.transformers import PreemptionCallback, last_checkpoint


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = common.network()

    def forward(self, row):
        return {"loss": self.network(row).square().mean()}


data, model = [{"row": row} for row in common.rows()], Model()
arguments = TrainingArguments(
    "out",
    max_steps=common.STEPS,
    per_device_train_batch_size=common.BATCH,
    learning_rate=common.rate(),
    lr_scheduler_type="constant",
    save_strategy="no",
    use_cpu=True,
    disable_tqdm=True,
    report_to=[],
)
has_callback = "callback" in sys.argv
callbacks = [PreemptionCallback()] if has_callback else []
trainer = Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
trainer.train(resume_from_checkpoint=last_checkpoint("out") if has_callback else None)
common.report(model)
