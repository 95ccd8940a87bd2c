"""Preemption and automatic resume for Lightning. See docs/preemption.md."""

import itertools
import logging
import os
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from resil.core import UsageError, parse_duration, signature
from resil.core.environment import (
    EXPERIMENT_VARIABLE,
    RUN_DIR_VARIABLE,
    SAVE_DIR_VARIABLE,
    redirected,
)
from resil.core.text import Duration
from resil.signals._handler import DistributedSignalHandler, Signals

try:
    # A Trainer refuses a callback from Lightning's other package.
    if TYPE_CHECKING or "lightning" in sys.modules or "pytorch_lightning" not in sys.modules:
        from lightning.pytorch import Callback
    else:
        from pytorch_lightning import Callback
except ImportError as error:
    raise ImportError(
        "resil.signals.lightning needs Lightning: install resil with its `lightning` extra, "
        "as in pip install '.[lightning]'"
    ) from error

from resil.signals.lightning._fit import Fit
from resil.signals.lightning._loops import Loops

__all__ = ["PreemptionCallback"]

_log = logging.getLogger("resil.signals")

# Read now: Hydra moves into a folder named by the clock, and parsers consume their arguments.
_START_FOLDER = Path.cwd()
_SCRIPT = getattr(sys.modules["__main__"], "__file__", None)
_SIGNATURE = signature(_SCRIPT or ".", sys.argv[1:] if _SCRIPT else sys.orig_argv[1:])
_fits = itertools.count()  # a script that fits several models resumes each on its own


class PreemptionCallback(Callback):
    """On a notice to any rank: finish the optimizer step, save, and exit 75. Resumes by itself.

    Args:
        sig: one signal or several; SIGTERM by default.
        dirpath: where runs keep their state, each in a folder named by its signature.
            By default `.resil/lightning` in the folder that the script was started in;
            under `resil submit`, `lightning` in the experiment's folder.
        save_every: also save this often, as in "10m", so that a crash loses little.
    """

    def __init__(
        self,
        sig: Signals | None = None,
        *,
        dirpath: str | os.PathLike[str] | None = None,
        save_every: Duration | None = None,
    ) -> None:
        # Only plain values until `setup`, because a Trainer may pickle its callbacks.
        self._sig = DistributedSignalHandler(signal.SIGTERM if sig is None else sig).sig
        if "://" in str(dirpath):
            raise UsageError(f"dirpath must be a folder on a file system, not {dirpath}")
        home = os.environ.get(RUN_DIR_VARIABLE) if EXPERIMENT_VARIABLE in os.environ else None
        default = Path(home or _START_FOLDER / ".resil", "lightning")
        self._root = redirected(Path(dirpath).expanduser().absolute() if dirpath else default)
        self._save_every_s = None if save_every is None else parse_duration(save_every)
        if self._save_every_s == 0:
            raise UsageError("save_every must be above 0, or left out")
        self._fit: Fit | None = None
        self._other_stage: Loops | None = None
        self._interrupted = False
        self._supported = True

    @property
    def interrupted(self) -> bool:
        """Whether the last `fit` was stopped by a notice."""
        return self._interrupted

    @property
    def preemption_supported(self) -> bool:
        """False when `fit` runs outside the main thread, where Python hears no signal."""
        return self._supported

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or trainer.fast_dev_run:
            # Nothing to save. But Lightning's handler would hang the ranks, or exit 0.
            self._other_stage = Loops(trainer)
            self._other_stage.keep_lightnings_handlers_out()
            return
        if SAVE_DIR_VARIABLE in os.environ:  # we resume from what these save
            for saver in trainer.checkpoint_callbacks:
                saver.dirpath = str(
                    redirected(Path(getattr(saver, "dirpath", None) or "checkpoints").absolute())
                )
        self._interrupted = False
        self._supported = threading.current_thread() is threading.main_thread()
        handler = DistributedSignalHandler(self._sig)
        if self._supported:
            handler.__enter__()
        else:
            _log.warning("fit runs outside the main thread, so no notice will be heard")
        self._fit = Fit(trainer, handler, self._save_every_s)
        # The tasks of a Slurm array share one command line.
        run = "-".join(filter(None, [_SIGNATURE, os.environ.get("SLURM_ARRAY_TASK_ID")]))
        self._fit.begin(self._root / os.environ.get(EXPERIMENT_VARIABLE, run), next(_fits))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.warn_of_repeated_data()

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._fit:
            self._fit.at_batch_end()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.has_advanced = True

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.at_validation_start()

    def on_validation_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._fit:
            self._fit.at_validation_batch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.save_the_end()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit:
            self._fit.annotate(checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit:
            self._fit.adopt(checkpoint)

    def _end(self, error: BaseException | None) -> None:
        if self._other_stage:
            self._other_stage.restore()
            self._other_stage = None
        elif self._fit:
            self._interrupted = self._fit.interrupted
            self._fit.end(error)
            self._fit = None
