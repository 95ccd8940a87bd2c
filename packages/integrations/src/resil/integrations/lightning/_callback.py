"""Preemption and automatic resume for Lightning. See docs/guides/lightning.md."""

import itertools
import logging
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from resil.core import UsageError, parse_duration, signature
from resil.core._signature import signature_on_any_machine
from resil.core.hooks.finite import Action
from resil.core.storage.stores import Location, Named, Url, for_saving, location, names_in
from resil.core.system import environment
from resil.core.system.environment import (
    EXPERIMENT_VARIABLE,
    redirected,
    task_suffix,
)
from resil.core.text import Duration
from resil.signals import DistributedSignalHandler
from resil.signals.internal import Signals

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

from resil.core.storage.resumable import ResumePlan
from resil.integrations.lightning._data_files import DataFiles
from resil.integrations.lightning._fit import Fit
from resil.integrations.lightning._internals.early_loaders import track_early_loaders
from resil.integrations.lightning._internals.loops import Loops
from resil.integrations.lightning._parts import FitParts
from resil.training.internal import DEFAULT_SAVE_EVERY_S, Protection, home_for, stable_arguments

__all__ = ["PreemptionCallback"]

_log = logging.getLogger("resil.signals")

# These are read at import, before Hydra changes folder or a parser consumes the arguments.
_START_FOLDER = Path.cwd()
# LightningCLI imports the classes that a config file names from inside that file's folder.
_IS_IN_A_CONFIGS_FOLDER = any(
    frame.f_globals.get("__name__", "").startswith("jsonargparse")
    for frame, _ in traceback.walk_stack(sys._getframe())
)
_SCRIPT = getattr(sys.modules["__main__"], "__file__", None)
_ARGS = stable_arguments(sys.argv[1:] if _SCRIPT else sys.orig_argv[1:])
_SIGNATURE = signature(_SCRIPT or ".", _ARGS)
_DATA_FILES = DataFiles(_START_FOLDER)
_fits = itertools.count()  # A script that fits several models resumes each one separately.


class PreemptionCallback(Callback):
    """Stops a `fit` on a notice to any rank: it finishes the optimizer step, saves, and exits 75.

    When the same command runs again, it resumes from the newest checkpoint by itself.

    Args:
        sig: The signal to catch, or several. The default is SIGTERM.
        dirpath: Where runs keep their state, each in a folder named by its signature. The default
            is `.resil/lightning`, or `lightning` in the experiment's folder under `resil submit`.
            With a URL such as "s3://bucket/run-7", a resume needs nothing from this machine.
        save_every: Also save this often, as in "10m", so that a lost machine costs little. With a
            URL, the default is 10 minutes.
        overhead: The largest share of training time that snapshots may take. With 1 there is one
            after every step, and 0 turns them off.
        nonfinite: What to do when the weights stop being finite: "warn", "stop" or "rollback".
        save_last: On a notice, also write `last.ckpt` in the `ModelCheckpoint`'s folder.
    """

    def __init__(
        self,
        sig: Signals | None = None,
        *,
        dirpath: Named | None = None,
        save_every: Duration | None = None,
        overhead: float = 0.05,
        nonfinite: Action | None = None,
        save_last: bool = False,
    ) -> None:
        # Keep only plain values until `setup`, because a Trainer may pickle its callbacks.
        self._sig = DistributedSignalHandler(signal.SIGTERM if sig is None else sig).sig
        home = EXPERIMENT_VARIABLE in os.environ and os.environ.get(environment.RUN_DIR_VARIABLE)
        is_there = (_START_FOLDER / ".resil/lightning" / _SIGNATURE).exists()  # 0.1 put it there.
        start = Path.cwd() if _IS_IN_A_CONFIGS_FOLDER and not is_there else _START_FOLDER
        default = Path(home or start / ".resil", "lightning")
        root, self._has_dirpath = location(dirpath or default), bool(dirpath)
        self._root = (
            for_saving(root) if isinstance(root, Url) else redirected(root.expanduser().absolute())
        )
        save_every_s = None if save_every is None else parse_duration(save_every)
        self._protection = Protection(overhead, nonfinite, save_every_s).checked()
        self._save_last = save_last
        self._fit: Fit | None = None
        self._other_stage: Loops | None = None
        self._interrupted = False
        self._supported = True

    @property
    def sig(self) -> Signals:
        """The signal that it catches, or several."""
        return self._sig

    @sig.setter
    def sig(self, sig: Signals) -> None:
        self._sig = DistributedSignalHandler(sig).sig

    @property
    def interrupted(self) -> bool:
        """Whether the last `fit` was stopped by a notice."""
        return self._interrupted

    @property
    def preemption_supported(self) -> bool:
        """Whether notices are heard. They are not if `fit` runs outside the main thread."""
        return self._supported

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or trainer.fast_dev_run:
            # There is nothing to save, but Lightning's handler would hang the ranks or exit 0.
            self._other_stage = Loops(trainer)
            self._other_stage.keep_lightnings_handlers_out()
            return
        if self._save_last and not getattr(trainer.checkpoint_callback, "CHECKPOINT_NAME_LAST", ""):
            raise UsageError(
                "save_last needs a ModelCheckpoint; add one to the Trainer's callbacks"
            )
        if environment.SAVE_DIR_VARIABLE in os.environ:  # A drill must redirect these saves too.
            for saver in trainer.checkpoint_callbacks:
                folder = Path(getattr(saver, "dirpath", None) or "checkpoints").absolute()
                saver.dirpath = str(redirected(folder))
        self._interrupted = False
        self._supported = threading.current_thread() is threading.main_thread()
        handler = DistributedSignalHandler(self._sig)
        if self._supported:
            handler.__enter__()
        else:
            _log.warning("fit runs outside the main thread, so no notice will be heard")
        run_home = self._run_home(trainer)
        protection = self._protection.under(ResumePlan.of_this_worker())
        if isinstance(run_home, Url) and not protection.save_every_s:
            protection = protection._replace(save_every_s=DEFAULT_SAVE_EVERY_S)
        parts = FitParts(trainer, self, run_home, _START_FOLDER, _DATA_FILES)
        self._fit = Fit(parts, handler, protection)
        self._fit.saves_last = self._save_last
        self._fit.begin(next(_fits))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)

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

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit:
            self._fit.annotate(checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit:
            self._fit.adopt(checkpoint)

    def _run_home(self, trainer: Any) -> Location:
        name = _SIGNATURE
        if isinstance(self._root, Url):
            name = signature_on_any_machine(_SCRIPT or ".", _ARGS)
        name += task_suffix(is_one_node=trainer.num_nodes == 1)
        name = os.environ.get(EXPERIMENT_VARIABLE, name)
        home = home_for(self._root / name, "lightning", is_named=self._has_dirpath)
        plan = ResumePlan.of_this_worker()
        if not plan or home != plan.home / "lightning":
            return home
        # That folder has only this run, whose signature changes if the project moves.
        names = [found for found in names_in(home) if not found.startswith(".")]
        return home / (name if name in names else min(names, default=name))

    def _end(self, error: BaseException | None) -> None:
        if self._other_stage:
            self._other_stage.restore()
            self._other_stage = None
        elif self._fit:
            self._interrupted = self._fit.interrupted
            self._fit.end(error)
            self._fit = None


track_early_loaders(PreemptionCallback, Callback.__module__.partition(".callbacks")[0])
