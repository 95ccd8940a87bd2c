"""Give Lightning's and transformers' Trainers resil's callback, as they run the loop themselves."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from resil.core.after_import import after_import
from resil.core.resumable import Plan
from resil.resume._report import say


def add_callbacks(plan: Plan, stand_down: Callable[[], None]) -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        adapt = functools.partial(_adapt_lightning, plan=plan, stand_down=stand_down)
        after_import(f"{package}.trainer.trainer", adapt)
    after_import(
        "transformers.trainer", lambda module: _adapt_transformers(module, plan, stand_down)
    )


def _adapt_lightning(module: Any, plan: Plan, stand_down: Callable[[], None]) -> None:
    fit = module.Trainer.fit

    @functools.wraps(fit)
    def fit_with_callback(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from resil.signals.lightning import PreemptionCallback

        stand_down()
        if not any(isinstance(each, PreemptionCallback) for each in trainer.callbacks):
            folder = Path(plan.folder, "lightning")
            callback = PreemptionCallback(dirpath=folder, save_every=plan.save_every_s)
            # Lightning keeps the callbacks that write checkpoints last.
            trainer.callbacks.insert(
                len(trainer.callbacks) - len(trainer.checkpoint_callbacks), callback
            )
            say("auto-resume has added resil's callback to Lightning's Trainer")
        return fit(trainer, *args, **kwargs)

    module.Trainer.fit = fit_with_callback


def _adapt_transformers(module: Any, plan: Plan, stand_down: Callable[[], None]) -> None:
    train, calls = module.Trainer.train, itertools.count()

    @functools.wraps(train)
    def train_with_callback(
        trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        from resil.signals.transformers import PreemptionCallback
        from resil.signals.transformers._checkpoints import Run

        stand_down()
        if any(isinstance(each, PreemptionCallback) for each in trainer.callback_handler.callbacks):
            return train(trainer, resume_from_checkpoint, *args, **kwargs)
        folder = Path(plan.folder, "transformers", f"train-{next(calls)}")
        callback = PreemptionCallback()
        callback._run = Run(
            f"{folder.name} of {plan.began_at} {plan.seed}", folder, plan.save_every_s
        )
        trainer.add_callback(callback)
        say("auto-resume has added resil's callback to transformers' Trainer")
        checkpoint = callback._run.last_checkpoint(trainer.args.output_dir)
        try:
            return train(trainer, checkpoint or resume_from_checkpoint, *args, **kwargs)
        finally:
            trainer.remove_callback(callback)

    module.Trainer.train = train_with_callback
