"""Give Lightning's and transformers' Trainers resil's callback, as they run the loop themselves."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any

from resil.core.hooks.after_import import after_import
from resil.core.ipc.remarks import log_once
from resil.core.storage.resumable import Plan
from resil.core.storage.stores import Url, location

Supervised = Callable[[], ContextDecorator]  # It surrounds each call of `fit` or `train`.


def add_callbacks(plan: Plan, supervised: Supervised) -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        adapt = functools.partial(_adapt_lightning, plan=plan, supervised=supervised)
        after_import(f"{package}.trainer.trainer", adapt)
    after_import(
        "transformers.trainer", lambda module: _adapt_transformers(module, plan, supervised)
    )


def _adapt_lightning(module: Any, plan: Plan, supervised: Supervised) -> None:
    fit = module.Trainer.fit

    @functools.wraps(fit)
    @supervised()
    def fit_with_callback(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from resil.signals.lightning import PreemptionCallback

        folder = location(plan.folder) / "lightning"
        own = [each for each in trainer.callbacks if isinstance(each, PreemptionCallback)]
        if own and isinstance(folder, Url):
            own[0]._keep_in(folder, plan.save_every_s)
        if not own:
            callback = PreemptionCallback(dirpath=folder, save_every=plan.save_every_s)
            # Lightning keeps the callbacks that write checkpoints last.
            trainer.callbacks.insert(
                len(trainer.callbacks) - len(trainer.checkpoint_callbacks), callback
            )
            log_once("auto-resume has added resil's callback to Lightning's Trainer")
        return fit(trainer, *args, **kwargs)

    module.Trainer.fit = fit_with_callback


def _adapt_transformers(module: Any, plan: Plan, supervised: Supervised) -> None:
    train, calls = module.Trainer.train, itertools.count()

    @functools.wraps(train)
    @supervised()
    def train_with_callback(
        trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        from resil.integrations.transformers._checkpoints import Run
        from resil.signals.transformers import PreemptionCallback

        home, callbacks = location(plan.folder) / "transformers", trainer.callback_handler.callbacks
        if own := [each for each in callbacks if isinstance(each, PreemptionCallback)]:
            if isinstance(home, Url):
                own[0]._keep_in(home / f"own-{next(calls)}", plan.save_every_s)
            return train(trainer, resume_from_checkpoint, *args, **kwargs)
        folder = home / f"train-{next(calls)}"
        callback = PreemptionCallback()
        name = f"{folder.name} of {plan.began_at} {plan.seed}"
        callback._run = Run(name, folder, plan.save_every_s, isinstance(folder, Url))
        trainer.add_callback(callback)
        log_once("auto-resume has added resil's callback to transformers' Trainer")
        checkpoint = callback._run.last_checkpoint(trainer.args.output_dir)
        try:
            return train(trainer, checkpoint or resume_from_checkpoint, *args, **kwargs)
        finally:
            trainer.remove_callback(callback)

    module.Trainer.train = train_with_callback
