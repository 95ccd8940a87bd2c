"""Lightning's Trainer runs the loop."""

import lightning
import torch
import toy


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = toy.network()

    def training_step(self, batch):
        return toy.error(self.network, *batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


toy.seed()
trainer = lightning.Trainer(
    max_epochs=5, accelerator="cpu", logger=False, enable_progress_bar=False
)
trainer.fit(model := Model(), torch.utils.data.DataLoader(toy.Noisy(), 8, shuffle=True))
toy.report(model)
