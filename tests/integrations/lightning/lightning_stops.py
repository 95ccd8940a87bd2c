"""Interrupt a Lightning fit at every point in turn, resume it, and compare with an unbroken one.

Run as a script, alone or on several ranks, so that one import serves hundreds of fits.
"""

import itertools
import logging
import os
import random
import signal
import sys
import warnings

import lightning
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from resil.integrations.lightning import _callback
from resil.signals.lightning import PreemptionCallback

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
CASES = {
    "plain": {},
    "accumulating": {"accumulate_grad_batches": 2, "val_check_interval": 3},
    "by_steps": {"max_epochs": -1, "max_steps": 12, "val_check_interval": 2},
    "no_validation": {"limit_val_batches": 0, "plugins": AsyncCheckpointIO},
    "stream": {"limit_val_batches": 0},
    "torchs_loader": {},
    "early_loader": {"max_epochs": 2, "limit_val_batches": 0},
    "scheduled": {"max_epochs": 2, "limit_val_batches": 0},
    "manual": {"max_epochs": 2, "limit_val_batches": 0},
}


class Crash(Exception):
    pass


class Stream(IterableDataset):
    """No length, and a state that differs between ranks."""

    start = position = 100 * RANK

    def __iter__(self):
        while self.position < self.start + 5:
            self.position += 1
            yield torch.tensor(float(self.position))
        self.position = self.start

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Steps(Logger):
    name, version = "steps", 0

    def __init__(self, trace):
        super().__init__()
        self.trace = trace

    def log_metrics(self, metrics, step=None):
        if "loss_step" in metrics:
            self.trace["logged"].append(step)

    def log_hyperparams(self, params):
        pass


class Model(lightning.LightningModule):
    def __init__(self, case, trace, at_point):
        super().__init__()
        self.case, self.trace, self.at_point = case, trace, at_point
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.automatic_optimization = case != "manual"
        self.register_buffer("hooks_run", torch.zeros(()))

    def train_dataloader(self):
        if self.case == "stream":
            return StatefulDataLoader(Stream())
        data = torch.arange(5.0 * WORLD)
        kind = DataLoader if self.case == "torchs_loader" else StatefulDataLoader
        if self.case == "early_loader":
            return DataLoader(data, shuffle=True)
        return kind(data, sampler=DistributedSampler(data, WORLD, RANK))

    def val_dataloader(self):
        return DataLoader(torch.arange(3.0 + RANK))  # uneven between ranks

    def training_step(self, batch, index):
        self.at_point()
        seen = batch.item()
        rate = self.optimizers().param_groups[0]["lr"]
        self.trace["batches"].append((self.current_epoch, self.global_step, index, seen, rate))
        self.log("loss", 1.0, on_step=True, on_epoch=True, batch_size=1)
        self.outputs.append(index)
        # Lightning starts an unsized loader's next pass at another moment after a resume.
        noise = 0 if self.case == "stream" else torch.rand(()) + random.random()
        loss = (self.weight - seen - noise) ** 2
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        if index in (2, 4):
            self.optimizers().step()
            self.optimizers().zero_grad()
        return None

    def configure_callbacks(self):
        return [GradientAccumulationScheduler({0: 3})] if self.case == "scheduled" else []

    def on_train_epoch_start(self):
        self.outputs = []
        torch.rand(())

    def on_train_batch_end(self, *args):
        self.hooks_run += 1

    def on_validation_start(self):
        self.validated = []

    def validation_step(self, batch, index):
        self.at_point(fatal=index < 3)
        torch.rand(())
        self.validated.append(batch.item())

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.trace["validations"].append((self.global_step, self.validated))

    def on_train_epoch_end(self):
        self.at_point()
        self.trace["epochs"].append(self.current_epoch)
        max(self.outputs)  # as torch.stack would, this raises if there are none

    def configure_optimizers(self):
        if self.case == "early_loader":  # Lightning sets the loader up to answer this.
            assert self.trainer.estimated_stepping_batches == 10
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)
        schedulers = torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.8), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "loss_epoch"},
        ]


def run(case, folder, faults, checkpointing=None):
    """Fit until done. `faults` has a (point, kind) for each start that is to be interrupted."""
    trace = {"batches": [], "validations": [], "epochs": [], "logged": []}
    for point, kind in [*faults, (None, None)]:
        points = itertools.count()

        def at_point(fatal=True, point=point, kind=kind, points=points):
            if fatal and next(points) == point:
                if kind == "crash":
                    raise Crash
                if point % WORLD == RANK:
                    signal.raise_signal(signal.SIGTERM)

        lightning.seed_everything(RANK, verbose=False)
        _callback._fits = itertools.count()  # as in a new process
        options = {"max_epochs": 3, **CASES[case]}
        if "plugins" in options:
            options["plugins"] = [options["plugins"]()]
        callback = PreemptionCallback(dirpath=folder)
        savers = [] if checkpointing is None else [ModelCheckpoint(f"{folder}/mc", **checkpointing)]
        trainer = lightning.Trainer(
            callbacks=[callback, *savers],
            accelerator="cpu",
            devices=WORLD,
            strategy="ddp" if WORLD > 1 else "auto",
            use_distributed_sampler=False,
            logger=Steps(trace),
            log_every_n_steps=1,
            enable_checkpointing=bool(savers),
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        model = Model(case, trace, at_point)
        try:
            trainer.fit(model)
        except SystemExit as stop:
            assert (stop.code, callback.interrupted) == (75, True)  # noqa: PT017
            STOPS.append(point)
        except Crash:
            pass
        else:
            break
        finally:
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return trace, model.weight.item(), model.hooks_run.item(), next(points)


def check_notices(case, stride):
    *unbroken, points = run(case, f"{case}-unbroken", [])
    for point in range(0, points, stride):
        # The second notice comes just after the resume.
        *resumed, _ = run(case, f"{case}-{point}", [(point, "notice"), (point % 4, "notice")])
        for name, expected in unbroken[0].items():
            assert resumed[0][name] == expected, (case, point, name, resumed[0][name], expected)
        assert resumed == unbroken, (case, point, resumed[1:], unbroken[1:])
    assert len(STOPS) > points // stride


def check_crashes(case, stride):
    """Steps since ModelCheckpoint's last save are redone, and each must be the same step."""
    for index, saver in enumerate([{}, {"every_n_train_steps": 2}, {"every_n_train_steps": 5}]):
        trace, weight, _, points = run(case, f"{case}-{index}-unbroken", [], saver)
        for point in range(0, points, stride):
            again, *end = run(case, f"{case}-{index}-{point}", [(point, "crash")], saver)
            steps = sorted(set(again["batches"]))
            assert steps == trace["batches"], (case, saver, point, steps, trace["batches"])
            assert len(again["batches"]) <= len(steps) + 5
            assert end[0] == weight


STOPS = []

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    check, stride, *cases = sys.argv[1:]
    for name in cases:
        {"notices": check_notices, "crashes": check_crashes}[check](name, int(stride))
    print("all the same")
