"""Preemption for Hugging Face's `Trainer`. See docs/guides/transformers.md."""

import logging
import signal
import sys
from pathlib import Path
from typing import Any

from resil.core import ExitStatus
from resil.core.distributed import has_process_group
from resil.core.files import sync_tree
from resil.signals._handler import DistributedSignalHandler, Signals
from resil.signals.transformers._checkpoints import last_checkpoint
from resil.timers import heartbeat

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError(
        "resil.signals.transformers needs transformers: install resil with its `transformers` "
        "extra, as in pip install '.[transformers]'"
    ) from error

__all__ = ["PreemptionCallback", "last_checkpoint"]

_log = logging.getLogger("resil.signals")


class PreemptionCallback(TrainerCallback):
    """Stops training on a notice to any rank: it finishes the step, saves, and exits 75.

    Args:
        sig: The signal to catch, or several. The default is SIGTERM.
    """

    def __init__(self, sig: Signals | None = None) -> None:
        self._handler = DistributedSignalHandler(signal.SIGTERM if sig is None else sig)
        self._training = False
        self._interrupted = False
        self._first_step = 0

    @property
    def interrupted(self) -> bool:
        """Whether the last `train` was stopped by a notice."""
        return self._interrupted

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._handler.release()  # An earlier `train()` may have raised, which no hook reports.
        self._handler.__enter__()
        self._training, self._interrupted, self._first_step = True, False, state.global_step

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        heartbeat()  # resil cannot see the step of a compiled optimizer by itself.
        if self._handler.should_stop() and state.global_step < state.max_steps:
            self._interrupted = control.should_save = True
            control.should_evaluate = False  # An evaluation would delay the save.
            args.save_only_model = False

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step > self._first_step:  # An earlier heartbeat would end start-up.
            heartbeat()
        # A resume would skip the last evaluation, and could then delete the last weights as worse.
        can_stop = self._training and state.global_step < state.max_steps
        trainer = _training_trainer() if can_stop and self._handler.should_stop() else None
        if trainer is None:
            return
        self._interrupted, args.save_only_model = True, False
        if state.global_step > self._first_step:
            # This method is private, but `control.should_save` is read only after the evaluation.
            trainer._save_checkpoint(trainer.model_wrapped, None)
        self.on_save(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._interrupted:
            return
        _barrier()  # Each rank writes its own random generators into the checkpoint.
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save and folder.exists():
            sync_tree(folder)
            _log.warning("stopped on a notice after step %d; saved %s", state.global_step, folder)
        _barrier()  # torchrun kills all ranks as soon as one of them exits 75.
        self._handler.release()
        sys.exit(ExitStatus.STOPPED.value)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._training = False
        self._handler.release()


def _training_trainer() -> Any:
    """Find the Trainer on the stack, because callbacks are not given it."""
    frame: Any = sys._getframe()
    while frame:
        if frame.f_code.co_name == "train" and isinstance(frame.f_locals.get("self"), Trainer):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def _barrier() -> None:
    if has_process_group():
        import torch.distributed as dist

        dist.barrier()
