import os
import sys

import common
import lightning
import torch
from torch.utils.data import DataLoader

from resil.signals.lightning import PreemptionCallback


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = common.network()

    def training_step(self, batch):
        return self.network(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), rate)


rate, loader = common.rate(), DataLoader(common.rows(), common.BATCH, shuffle=True)
model = Model()
trainer = lightning.Trainer(
    max_epochs=common.STEPS // len(loader),
    callbacks=[PreemptionCallback(dirpath=os.environ.get("OWN_FOLDER"))]
    if "callback" in sys.argv
    else [],
    accelerator="cpu",
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(model, loader)
common.report(model)
