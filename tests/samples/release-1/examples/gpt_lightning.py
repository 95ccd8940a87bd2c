"""The Lightning twin of gpt.py. The callback is all that it needs to stop and to resume.

resil launch --nproc-per-node 2 --max-restarts 3 docs/examples/gpt_lightning.py [--text FILE]
"""

import argparse
import os
from pathlib import Path

import lightning
import torch
from gpt_model import BATCH, GPT, Corpus
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from resil.signals.lightning import PreemptionCallback


class LitGPT(lightning.LightningModule):
    def __init__(self, alphabet_size):
        super().__init__()
        self.gpt = GPT(alphabet_size)

    def training_step(self, windows):
        loss = self.gpt(windows)
        if (self.global_step + 1) % 25 == 0:
            self.print(f"step {self.global_step + 1:4d}  loss {loss.item():.3f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main():
    parser = argparse.ArgumentParser(description="Train a small character-level GPT.")
    parser.add_argument("--text", type=Path, help="default: the text of Python's own help topics")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for checkpoints")
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()

    lightning.seed_everything(0)
    corpus = Corpus.load(args.text)
    trainer = lightning.Trainer(
        callbacks=[PreemptionCallback(), ModelCheckpoint(args.out, every_n_train_steps=10)],
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        max_steps=args.steps,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(LitGPT(len(corpus.alphabet)), DataLoader(corpus.windows(), batch_size=BATCH))


if __name__ == "__main__":
    main()
