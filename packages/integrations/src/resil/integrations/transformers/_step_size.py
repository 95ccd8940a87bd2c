"""Go on with a `train` whose steps have had another number of samples.

The Trainer takes every step for one of today's size. By itself it would repeat or skip samples, and
end too early or too late.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, SeedableRandomSampler, skip_first_batches
from torch.utils.data import IterableDataset, SequentialSampler
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import has_length

from resil.checkpoint.internal import Flaws, base_of
from resil.core.ipc.remarks import log_once

_NO_COMMON_ORDER = (
    "has another order in batches of another size, or on other ranks, so some samples would come "
    "twice. End this epoch with the batch size, the accumulation and the ranks that it had"
)


class StepSize:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.odd_samples = 0  # This epoch's steps have had so many more than today's would have.
        self._extra_steps = 0  # The run has made so many more than it would have at today's size.
        self._first_per_epoch: int | None = None  # An epoch had so many steps at the first start.

    @property
    def _loader(self) -> Any:
        return self._trainer.callback_handler.train_dataloader

    @property
    def _accumulation(self) -> int:
        return int(self._trainer.args.gradient_accumulation_steps)

    @property
    def _batch(self) -> int:
        """The samples in one batch of every rank."""
        trainer = self._trainer
        if trainer.accelerator.split_batches:
            return int(trainer.args.train_batch_size)
        return int(trainer.get_total_train_batch_size(trainer.args)) // self._accumulation

    @property
    def _per_epoch(self) -> int | None:
        loader = self._loader
        return math.ceil(len(loader) / self._accumulation) if has_length(loader) else None

    @property
    def _grouping(self) -> int | None:
        """A sampler that groups by length does so for whole steps."""
        sampler = _sampler_of(self._loader)
        return sampler.batch_size if isinstance(sampler, LengthGroupedSampler) else None

    def read(self) -> dict[str, Any]:
        return {
            "batch": self._batch,
            "accumulation": self._accumulation,
            "ranks": self._trainer.args.world_size,
            "seed": getattr(_sampler_of(self._loader), "initial_seed", None),
            "odd_samples": self.odd_samples,
            "extra_steps": self._extra_steps,
            "first_per_epoch": self._first_per_epoch or self._per_epoch,
            "is_changed": bool(self._first_per_epoch),
            "grouping": self._grouping,
        }

    def has_the_same_batches(self, saved: dict[str, Any] | None) -> bool:
        trainer = self._trainer
        if not saved:  # Of an older state only this is known, if it is the Trainer's checkpoint.
            return bool(trainer.state.train_batch_size == trainer._train_batch_size)  # noqa: SLF001 - the Trainer has no public way
        now = self._batch, trainer.args.world_size, self._grouping
        return bool((saved["batch"], saved["ranks"], saved["grouping"]) == now)

    def convert(self, saved: dict[str, Any], epoch: int, steps: int, *, must_skip: bool) -> int:
        """Return how many of today's steps the Trainer is to count as done in that epoch."""
        was, now = saved["batch"] * saved["accumulation"], self._batch * self._accumulation
        done = steps and steps * was + saved["odd_samples"]
        has_changed = was != now or not self.has_the_same_batches(saved)
        if done and must_skip and (has_changed or done % self._batch):
            done = self._find_in_the_order(saved, done)
        if has_length(self._loader):  # The Trainer skips nothing in an epoch with no step done.
            steps = max(done // now, 1) if done else 0
        self.odd_samples, self._extra_steps = done - steps * now, saved["extra_steps"]
        if was != now:
            log_once(f"a step had {was} samples and has {now} now; the epoch goes on with the rest")
        if (per_epoch := self._per_epoch) and (has_changed or saved["is_changed"]):
            self._first_per_epoch = saved["first_per_epoch"]
            self._move_the_end(epoch, steps, per_epoch, has_changed=has_changed)
        return steps

    def stretch_the_schedule(self) -> None:
        """Have the rate go on as at the first start, sample for sample, and end with the run."""
        trainer, per_epoch = self._trainer, self._per_epoch
        if not (self._first_per_epoch and per_epoch) or trainer.args.max_steps > 0:
            return
        scheduler = trainer.lr_scheduler
        if not trainer._created_lr_scheduler:  # noqa: SLF001 - the Trainer has no public way
            log_once("the script's own scheduler goes on by the step, whatever a step's size")
        elif isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            trainer.lr_scheduler = None
            trainer.create_scheduler(
                math.ceil(trainer.args.num_train_epochs * self._first_per_epoch)
            )
            first, trainer.lr_scheduler = trainer.lr_scheduler, scheduler
            _stretch(scheduler, first, self._extra_steps, self._first_per_epoch / per_epoch)
            scheduler.last_epoch -= 1  # Making a scheduler has set the rate of step 0.
            scheduler.step()

    def counts(self, steps: int) -> dict[str, int]:
        """Return the arguments of `_run_epoch` that depend on the length of the resumed epoch."""
        if (
            not (self.odd_samples and has_length(self._loader))
            or self._trainer.args.ignore_data_skip
        ):
            return {}
        batches, odd = self._batches_done(steps)
        left = len(self._without_first(odd) if odd else self._loader) - batches
        return {
            "steps_in_epoch": steps * self._accumulation + left,
            "num_update_steps_per_epoch": steps + math.ceil(left / self._accumulation),
        }

    def rest_of(self, epoch: int, steps: int, skip: Callable[[Any, int], Any]) -> Any:
        """Return a loader of the samples that are left. `skip` leaves out whole batches."""
        batches, odd = self._batches_done(steps)
        if not odd:
            return skip(self._loader, batches)
        self._loader.set_epoch(epoch)  # It would not get through the layers of the new loader.
        return skip_first_batches(self._without_first(odd), batches)

    @property
    def has_a_common_order(self) -> bool:
        """Whether an epoch's order follows from its number alone, whatever the batches."""
        loader = self._loader
        if not isinstance(getattr(loader, "dataset", None), IterableDataset):
            return type(_sampler_of(loader)) in (SeedableRandomSampler, SequentialSampler)
        # Several workers take turns by the batch. A script's own stream may shuffle in any way.
        has_one_reader = isinstance(loader, DataLoaderDispatcher) and loader.num_workers <= 1
        return has_one_reader and type(loader.dataset).__module__.startswith("datasets.")

    def _find_in_the_order(self, saved: dict[str, Any], done: int) -> int:
        if not self.has_a_common_order:
            Flaws("the training data").refuse(_NO_COMMON_ORDER)
            return done - done % self._batch
        if isinstance(sampler := _sampler_of(self._loader), SeedableRandomSampler):
            sampler.initial_seed = saved["seed"] or 0  # A script may seed torch by the clock.
        return done

    def _batches_done(self, steps: int) -> tuple[int, int]:
        return divmod(steps * self._accumulation * self._batch + self.odd_samples, self._batch)

    def _move_the_end(self, epoch: int, steps: int, per_epoch: int, *, has_changed: bool) -> None:
        trainer, state = self._trainer, self._trainer.state
        left = self.counts(steps).get("num_update_steps_per_epoch", per_epoch) - steps
        at_todays_size = (epoch + 1) * per_epoch - left
        if has_changed:
            self._extra_steps = state.global_step - at_todays_size
        if trainer.args.max_steps > 0:
            state.num_train_epochs = math.ceil((state.max_steps - self._extra_steps) / per_epoch)
        else:
            state.max_steps += self._extra_steps

    def _without_first(self, samples: int) -> Any:
        """Return a copy of the loader, whose order begins so many samples later."""
        loader = skip_first_batches(self._loader, 0)
        if isinstance(loader.dataset, IterableDataset):
            vars(base_of(loader))["dataset"] = _Later(loader.dataset, samples)
            return loader
        batcher = loader.batch_sampler
        while hasattr(batcher, "batch_sampler"):
            batcher.batch_sampler = copy.copy(batcher.batch_sampler)
            batcher = batcher.batch_sampler
        batcher.sampler = _Later(batcher.sampler, samples)
        return loader


class _Later(IterableDataset[Any]):
    """A stream or a sampler, without its first items."""

    def __init__(self, source: Any, count: int) -> None:
        self._source, self._count = source, count

    def __iter__(self) -> Iterator[Any]:
        return islice(self._source, self._count, None)

    def __len__(self) -> int:
        return len(self._source) - self._count


def _stretch(scheduler: Any, first: Any, extra_steps: int, pace: float) -> None:
    """It gets a class of its own, as a new attribute would count as a part of its state."""

    def get_lr(self: Any) -> list[float]:
        step = (self.last_epoch - extra_steps) * pace
        pairs = zip(self.base_lrs, first.lr_lambdas, strict=True)
        return [rate * factor(step) for rate, factor in pairs]

    kind = type(scheduler)
    scheduler.__class__ = type(
        kind.__name__, (kind,), {"get_lr": get_lr, "__module__": kind.__module__}
    )


def _sampler_of(loader: Any) -> Any:
    batcher = getattr(loader, "batch_sampler", None)
    return getattr(getattr(batcher, "batch_sampler", batcher), "sampler", None)
