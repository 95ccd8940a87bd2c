"""Preemption for Hugging Face's `Trainer`. See docs/guides/transformers.md."""

import itertools
import logging
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from resil.core import ExitStatus, UsageError, all_gather_item, parse_duration
from resil.core.hooks.finite import Action
from resil.core.ipc.link import record_event
from resil.core.metrics import log_what_is_numeric
from resil.core.storage.stores import Location, Named, for_saving, location
from resil.core.system.environment import task_suffix
from resil.core.system.files import sync_tree
from resil.core.text import Duration
from resil.integrations.transformers._checkpoints import (
    Run,
    cut_off_file,
    is_newest,
    last_checkpoint,
)
from resil.signals._handler import DistributedSignalHandler, Signals
from resil.timers import heartbeat

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError(
        "resil.signals.transformers needs transformers: install resil with its `transformers` "
        "extra, as in pip install '.[transformers]'"
    ) from error

import torch

from resil.checkpoint._disk.on_disk import DiskDirectory
from resil.integrations._snapshots import Protection, has_nan_weights
from resil.integrations.transformers._epochs import FOLDER, TrainerEpochs
from resil.integrations.transformers._folder import barrier
from resil.training._checkpointer import check_protection

__all__ = ["PreemptionCallback", "last_checkpoint"]

_log = logging.getLogger("resil.signals")

# A script that trains several models with one `dirpath` resumes each one separately.
_trains: defaultdict[Location, Iterator[int]] = defaultdict(itertools.count)


class PreemptionCallback(TrainerCallback):
    """Stops training on a notice to any rank: it finishes the step, saves, and exits 75.

    Args:
        sig: The signal to catch, or several. The default is SIGTERM.
        dirpath: A URL or a folder that keeps this run's state if the output folder is lost, such
            as "s3://bucket/run-7". `train` then goes on from there by itself.
        save_every: How often to save there, besides whenever the Trainer saves.
        overhead: The share of training time that snapshots may take. 0 turns them off.
        nonfinite: What to do when the weights stop being finite: "warn", "stop" or "rollback".
    """

    def __init__(
        self,
        sig: Signals | None = None,
        *,
        dirpath: Named | None = None,
        save_every: Duration = "10m",
        overhead: float = 0.05,
        nonfinite: Action | None = None,
    ) -> None:
        self._home = for_saving(location(dirpath)) if dirpath else None
        self._save_every_s = parse_duration(save_every)
        if not self._save_every_s:
            raise UsageError("save_every must be above 0")
        check_protection(overhead, nonfinite)
        self._protection = Protection(overhead, nonfinite)
        self._epochs: TrainerEpochs | None = None
        self._run: Run | None = None
        self._handler = DistributedSignalHandler(signal.SIGTERM if sig is None else sig)
        self._training = False
        self._interrupted = False

    @property
    def _first_step(self) -> int:
        return self._epochs.first_step if self._epochs else 0

    @property
    def interrupted(self) -> bool:
        """Whether the last `train` was stopped by a notice."""
        return self._interrupted

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._handler.release()  # An earlier `train()` may have raised, which no hook reports.
        self._handler.__enter__()
        self._training, self._interrupted = True, False
        if self._epochs:
            self._epochs.close()
        if self._home:
            task = task_suffix(is_one_node=os.environ.get("GROUP_WORLD_SIZE", "1") == "1")
            folder = self._home / f"train-{next(_trains[self._home])}{task}"
            self._run = Run(str(folder), folder, self._save_every_s, outlives_output=True)
        if call := _call_of_train():
            given = call.get("resume_from_checkpoint")
            resumes = bool(self._run) or is_newest(given, args.output_dir)
            resumes = bool(all_gather_item(int(resumes and not call.get("trial")), torch.int32)[0])
            trainer, is_trial = call["self"], bool(call.get("trial"))
            self._epochs = TrainerEpochs(
                trainer, self._protection, self._run, resumes=resumes, is_trial=is_trial
            )

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._epochs:
            self._epochs.epoch_has_ended = True
        self._refuse_to_save_nan(args, state, control, kwargs["model"])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        heartbeat()  # resil cannot see the step of a compiled optimizer by itself.
        if self._handler.should_stop() and state.global_step < state.max_steps:
            self._defer_evaluation()
            self._interrupted = control.should_save = True
            control.should_evaluate = False  # An evaluation would delay the save.
            args.save_only_model = False
        self._refuse_to_save_nan(args, state, control, kwargs["model"])
        if self._interrupted:
            self._stop_if_kept_elsewhere(args, state, kwargs["model"])
        if self._interrupted and not control.should_save:
            self.on_save(args, state, control)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        log_what_is_numeric(state.global_step, kwargs.get("logs") or {})

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step > self._first_step:  # An earlier heartbeat would end start-up.
            heartbeat()
        # A resume would skip the last evaluation, and could then delete the last weights as worse.
        can_stop = self._training and state.global_step < state.max_steps
        if not (can_stop and self._handler.should_stop() and (call := _call_of_train())):
            return
        trainer = call["self"]
        self._defer_evaluation()
        self._interrupted, args.save_only_model = True, False
        self._stop_if_kept_elsewhere(args, state, trainer.model)
        if state.global_step > self._first_step and not has_nan_weights(trainer.model):
            # This method is private, but `control.should_save` is read only after the evaluation.
            trainer._save_checkpoint(trainer.model_wrapped, None)
        self.on_save(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        parent = self._epochs.checkpoints if self._epochs else args.output_dir
        folder = Path(parent, f"checkpoint-{state.global_step}")
        if self._epochs and not args.save_only_model and folder.exists():
            self._epochs.snapshots.note_saved(state.global_step)
            if args.should_save:
                record_event("trainer_saved", step=state.global_step, path=str(folder.absolute()))
        if not self._interrupted:
            return
        barrier()  # Each rank writes its own random generators into the checkpoint.
        if args.should_save and folder.exists():
            sync_tree(folder)
            _log.warning("stopped on a notice after step %d; saved %s", state.global_step, folder)
        self._exit()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._training = False
        if self._epochs:
            self._epochs.snapshots.note_saved(None)
            self._epochs.close()
            checkpoints, self._epochs = self._epochs.checkpoints, None
            if args.should_save and self._run:
                self._run.mark_as_finished(checkpoints)
            elif args.should_save:
                last = checkpoints / f"checkpoint-{state.global_step}"
                _retire_snapshots(checkpoints / FOLDER, last)
        self._handler.release()

    def _keep_in(self, home: Location, save_every_s: float) -> None:
        """--auto-resume has a URL, which serves unless the script has named a place itself."""
        if not self._home:
            self._home, self._save_every_s = home, save_every_s

    def _stop_if_kept_elsewhere(self, args: Any, state: Any, model: Any) -> None:
        """The Trainer's own save would use up the notice, for a disk that is about to go."""
        if not (self._run and self._epochs and self._run.outlives_output):
            return
        if state.global_step > self._first_step and not has_nan_weights(model):
            self._epochs.save_for_a_stop()
            if args.process_index == 0:
                step, folder = state.global_step, self._run.snapshots
                _log.warning("stopped on a notice after step %d; saved it in %s", step, folder)
        self._exit()

    def _exit(self) -> NoReturn:
        barrier()  # torchrun kills all ranks as soon as one of them exits 75.
        self._handler.release()
        sys.exit(ExitStatus.STOPPED.value)

    def _defer_evaluation(self) -> None:
        if self._epochs:
            self._epochs.defer_evaluation()

    def _refuse_to_save_nan(self, args: Any, state: Any, control: Any, model: Any) -> None:
        """With `save_total_limit`, that checkpoint would push out a good one."""
        if control.should_save and has_nan_weights(model):
            control.should_save = False
            if args.should_save:
                _log.warning("not saving step %d, as the weights have NaN", state.global_step)


def _call_of_train() -> dict[str, Any] | None:
    """Find the variables of `Trainer.train`, because callbacks are not given the Trainer."""
    frame: Any = sys._getframe()
    while frame:
        if frame.f_code.co_name == "train" and isinstance(frame.f_locals.get("self"), Trainer):
            return dict(frame.f_locals)
        frame = frame.f_back
    return None


def _retire_snapshots(folder: Path, last_checkpoint: Path) -> None:
    """The same command must not take up a finished run at an old step."""
    directory = DiskDirectory(folder)
    if not (saved := directory.checkpoints()):
        return
    if last_checkpoint.is_dir() and not cut_off_file(last_checkpoint):
        sync_tree(last_checkpoint)
        for checkpoint in saved:
            directory.discard(checkpoint.path.name)
    else:  # The script has yet to save its model, and these are the only weights on the disk.
        aside = folder.rename(f"{folder}-set-aside-{os.urandom(2).hex()}")
        _log.warning("training has ended; its last snapshot is set aside in %s", aside)
