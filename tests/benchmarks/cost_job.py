"""Train a model for ever, and log when each step's own work begins and ends.

Usage: cost_job.py small|gpt2 plain|lightning|transformers [ravex | torch.save STEPS_BETWEEN_SAVES]
"""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from resil.core.ipc.link import launcher_link

sys.path.insert(0, str(Path(__file__).parents[2] / "docs" / "examples"))
MODEL, LOOP, *SAVING = sys.argv[1:]


class Gpt2(torch.nn.Module):
    def __init__(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        self.inner = GPT2LMHeadModel(GPT2Config(n_layer=6))

    def forward(self, tokens):
        return self.inner(tokens, labels=tokens).loss


def build():
    """Return the model, its data and the size of a batch."""
    torch.manual_seed(0)
    if MODEL == "gpt2":
        return Gpt2(), torch.randint(50_000, (10_000, 64)), 1
    from gpt_model import BATCH, GPT, Corpus

    corpus = Corpus.load(None)
    return GPT(len(corpus.alphabet)), corpus.windows(), BATCH


def log_step(began):
    ended, link = time.monotonic(), launcher_link()
    snapshots = link.counters.snapshots[0] if link else 0
    os.write(LOG, f"{os.getpid()} {began} {ended} {snapshots}\n".encode())


def join_ranks():
    store, rank, ranks = next(dist.rendezvous("env://"))
    # torchrun keeps its store across restarts, and gloo would find the dead ranks' addresses there.
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)


def train_plainly():
    model, data, batch_size = build()
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    loader = DataLoader(data, batch_size, sampler=DistributedSampler(data))
    save_every = int(SAVING[1]) if SAVING[:1] == ["torch.save"] else 0
    if save_every and os.path.exists("last.pt"):
        saved = torch.load("last.pt", mmap=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    step = 0
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            began = time.monotonic()
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
            log_step(began)
            step += 1
            if save_every and step % save_every == 0 and dist.get_rank() == 0:
                torch.save(
                    {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "new"
                )
                os.replace("new", "last.pt")


def train_with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            self.began = time.monotonic()
            return self.model(batch)

        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            log_step(self.began)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-4)

    model, data, batch_size = build()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=-1, **quiet
    )
    trainer.fit(Module(), DataLoader(data, batch_size, shuffle=True))


def train_with_transformers():
    import transformers

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, row):
            return {"loss": self.model(row)}

    class Log(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            self.began = time.monotonic()

        def on_optimizer_step(self, *args, **kwargs):
            log_step(self.began)

    model, data, batch_size = build()
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=10**8,
        per_device_train_batch_size=batch_size,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    rows = [{"row": row} for row in data]
    transformers.Trainer(Module(), arguments, train_dataset=rows, callbacks=[Log()]).train()


LOG = os.open(f"steps-{os.environ['RANK']}", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
if LOOP == "lightning":
    train_with_lightning()
elif LOOP == "transformers":
    train_with_transformers()
elif SAVING[:1] == ["ravex"]:
    import ravex

    join_ranks()
    ravex.train_loop()(train_plainly)()
else:
    join_ranks()
    train_plainly()
