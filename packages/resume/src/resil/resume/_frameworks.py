"""Give Lightning's and transformers' Trainers resil's callback, as they run the loop themselves."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from contextlib import ContextDecorator, ExitStack
from typing import Any

from resil.core.hooks.after_import import after_import
from resil.core.ipc.remarks import log_once
from resil.core.storage.resumable import ResumePlan

Supervised = Callable[[], ContextDecorator]  # It surrounds each call of `fit` or `train`.


def add_callbacks(plan: ResumePlan, supervised: Supervised) -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        adapt = functools.partial(_adapt_lightning, supervised=supervised)
        after_import(f"{package}.trainer.trainer", adapt)
    after_import(
        "transformers.trainer", lambda module: _adapt_transformers(module, plan, supervised)
    )


def _adapt_lightning(module: Any, supervised: Supervised) -> None:
    fit = module.Trainer.fit

    @functools.wraps(fit)
    @supervised()
    def fit_with_callback(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from resil.integrations.lightning import PreemptionCallback

        if not any(isinstance(callback, PreemptionCallback) for callback in trainer.callbacks):
            callback = PreemptionCallback()
            # Lightning keeps the callbacks that write checkpoints last.
            trainer.callbacks.insert(
                len(trainer.callbacks) - len(trainer.checkpoint_callbacks), callback
            )
            log_once("auto-resume has added resil's callback to Lightning's Trainer")
        return fit(trainer, *args, **kwargs)

    module.Trainer.fit = fit_with_callback


def _adapt_transformers(module: Any, plan: ResumePlan, supervised: Supervised) -> None:
    train, calls = module.Trainer.train, itertools.count()

    @functools.wraps(train)
    @supervised()
    def train_with_callback(
        trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        from resil.integrations.transformers import PreemptionCallback, join_the_run

        with ExitStack() as undo:
            callbacks = trainer.callback_handler.callbacks
            callback = next((one for one in callbacks if isinstance(one, PreemptionCallback)), None)
            if not callback:
                callback = PreemptionCallback()
                trainer.add_callback(callback)
                undo.callback(trainer.remove_callback, callback)
                log_once("auto-resume has added resil's callback to transformers' Trainer")
            checkpoint = join_the_run(callback, plan, next(calls), trainer, resume_from_checkpoint)
            return train(trainer, checkpoint, *args, **kwargs)

    module.Trainer.train = train_with_callback
