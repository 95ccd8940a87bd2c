"""Lightning's Trainer, in 16 bits with a scaler."""

import lightning
import rig
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = rig.network()
        self.recurrent = torch.nn.GRU(4, 4, num_layers=2, dropout=0.5)

    def training_step(self, batch):
        loss = rig.error(self.network, self.recurrent(batch)[0])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("error", rig.error(self.network, batch))

    def on_train_batch_end(self, *details):
        rig.end_step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


rig.begin()
precision = "16-mixed" if rig.HAS_GPU else "32"
trainer = lightning.Trainer(
    max_epochs=4, devices=1, precision=precision, logger=False, enable_progress_bar=False
)
loader = torch.utils.data.DataLoader(torch.randn(160, 4), 16, shuffle=True)
trainer.fit(model := Model(), loader, torch.utils.data.DataLoader(torch.randn(32, 4), 16))
rig.report(model, trainer.callback_metrics["loss_epoch"])
