"""Preemption for Hugging Face's `Trainer`. See docs/guides/transformers.md."""

import itertools
import logging
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from resil.core import ExitStatus, all_gather_item, parse_duration
from resil.core.hooks.finite import Action
from resil.core.ipc.link import record_event
from resil.core.ipc.remarks import log_once
from resil.core.metrics import log_what_is_numeric
from resil.core.storage.stores import Location, Named, Url, for_saving, location, names_in
from resil.core.system.environment import task_suffix
from resil.core.system.files import sync_tree
from resil.core.text import Duration
from resil.integrations.transformers._checkpoints import TrainRun, best_beside, is_newest
from resil.signals import DistributedSignalHandler
from resil.signals.internal import Signals
from resil.timers import heartbeat

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError(
        "resil.signals.transformers needs transformers: install resil with its `transformers` "
        "extra, as in pip install '.[transformers]'"
    ) from error

import torch

from resil.checkpoint import list_checkpoints
from resil.checkpoint.internal import CheckpointError, DiskDirectory
from resil.core.storage.resumable import ResumePlan
from resil.integrations._trainer_session import has_nan_weights
from resil.integrations.transformers._damage import cut_off_file
from resil.integrations.transformers._epochs import FOLDER, TrainerEpochs, can_follow
from resil.integrations.transformers._folder import barrier
from resil.integrations.transformers._script import put_off_the_load
from resil.training.internal import Protection, home_for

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
        overhead: The largest share of training time that snapshots may take. With 1 there is one
            after every step, and 0 turns them off.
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
        self._protection = Protection(overhead, nonfinite, parse_duration(save_every)).checked()
        self._epochs: TrainerEpochs | None = None
        self._run: TrainRun | None = None
        self._call = 0  # Under --auto-resume, so many calls of `train` have come before this one.
        self._handler = DistributedSignalHandler(signal.SIGTERM if sig is None else sig)
        self._training = self._loads_late = False
        self._interrupted = False

    @property
    def _first_step(self) -> int:
        return self._epochs.progress.first_step if self._epochs else 0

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
            self._run = self._named_run(folder)
        if self._run and args.process_index == 0:
            self._run.record_output_folder(args.output_dir)
        if call := _call_of_train():
            given = call.get("resume_from_checkpoint")
            resumes = bool(self._run) or is_newest(given, args.output_dir)
            resumes = bool(all_gather_item(int(resumes and not call.get("trial")), torch.int32)[0])
            self._epochs = TrainerEpochs(
                call["self"],
                self._protection.under(ResumePlan.of_this_worker()),
                self._run,
                given=given if isinstance(given, str | os.PathLike) else None,  # type: ignore[arg-type]
                loads_late=self._loads_late,
                resumes=resumes,
                is_trial=bool(call.get("trial")),
                ignore_keys_for_eval=call.get("ignore_keys_for_eval"),
            )

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._epochs:
            self._epochs.progress.epoch_has_ended = True
        self._refuse_to_save_nan(args, state, control, kwargs["model"])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        heartbeat()  # resil cannot see the step of a compiled optimizer by itself.
        if self._handler.should_stop() and state.global_step < state.max_steps:
            self._defer_evaluation()
            self._interrupted = control.should_save = True
            control.should_evaluate = False  # An evaluation would delay the save.
            args.save_only_model = False
        self._refuse_to_save_nan(args, state, control, kwargs["model"])
        if self._interrupted and self._epochs and self._run and self._run.outlives_output:
            # Only there does the Trainer show the values of this step's log entry.
            stop = partial(self._stop_if_kept_elsewhere, args, state, kwargs["model"])
            self._epochs.before_next_log = stop
        elif self._interrupted and not control.should_save:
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
            trainer._save_checkpoint(trainer.model_wrapped, None)  # noqa: SLF001
        self.on_save(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        parent = self._epochs.checkpoints if self._epochs else args.output_dir
        folder = Path(parent, f"checkpoint-{state.global_step}")
        if self._epochs and not args.save_only_model and folder.exists():
            self._epochs.session.native_saved(state.global_step)
            if args.should_save:
                record_event("trainer_saved", step=state.global_step, path=str(folder.absolute()))
        if not self._interrupted:
            return
        if self._epochs and self._epochs.needs_own_saves:
            try:
                self._epochs.save_for_a_stop()
            except CheckpointError as error:
                _log.warning("%s, so only the Trainer's checkpoint has this step", error)
        barrier()  # Each rank writes its own random generators into the checkpoint.
        if args.should_save and folder.exists():
            sync_tree(folder)
            _log.warning("stopped on a notice after step %d; saved %s", state.global_step, folder)
        self._exit()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._training = False
        if self._epochs:
            self._epochs.session.finish(save_last_snapshot=False)
            self._epochs.close()
            checkpoints, self._epochs = self._epochs.checkpoints, None
            if args.should_save and self._run:
                # A restart loads the best checkpoint again, so no later `train` may replace it.
                if not args.load_best_model_at_end:
                    self._run.mark_as_finished(checkpoints)
            elif args.should_save:
                last = checkpoints / f"checkpoint-{state.global_step}"
                _retire_snapshots(checkpoints / FOLDER, last)
        self._handler.release()

    def _named_run(self, folder: Location) -> TrainRun:
        folder = home_for(folder, f"transformers/own-{self._call}", is_named=True)
        return TrainRun(str(folder), folder, outlives_output=True)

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
            self._epochs.progress.defer_evaluation()

    def _refuse_to_save_nan(self, args: Any, state: Any, control: Any, model: Any) -> None:
        """With `save_total_limit`, that checkpoint would push out a good one."""
        if control.should_save and has_nan_weights(model):
            control.should_save = False
            if args.should_save:
                _log.warning("not saving step %d, as the weights have NaN", state.global_step)


def join_the_run(
    callback: PreemptionCallback, plan: ResumePlan, call: int, trainer: Any, given: Any
) -> Any:
    """Make this call of `train` a part of an `--auto-resume` run. Return what to resume from."""
    output_dir = trainer.args.output_dir
    callback._call, callback._loads_late = call, False  # noqa: SLF001 - hidden from users
    if callback._home:  # noqa: SLF001 - hidden from users
        return _unless_replaced(given, plan, output_dir)
    folder = plan.home / "transformers" / f"train-{call}"
    is_in_store = isinstance(folder, Url)
    if is_in_store and names_in(own := folder.parent / f"own-{call}"):
        callback._run = TrainRun(str(own), own, outlives_output=True)  # noqa: SLF001 - hidden from users
        return given
    snapshots = Path(output_dir, FOLDER)
    has_begun_without_flag = snapshots.is_dir() and list_checkpoints(snapshots)
    if has_begun_without_flag and not (plan.began_anew or names_in(folder)):
        return given
    name = f"{folder.name} of {plan.began_at} {plan.seed}"
    callback._run = run = TrainRun(name, folder, outlives_output=is_in_store)  # noqa: SLF001 - hidden from users
    if not (checkpoint := run.last_checkpoint(output_dir)):
        return _unless_replaced(given, plan, output_dir)
    if trainer.args.load_best_model_at_end:
        run.find_the_best(best_beside(checkpoint))  # The Trainer forgets one that has gone.
    callback._loads_late = can_follow(trainer) and put_off_the_load(trainer, checkpoint)  # noqa: SLF001 - hidden from users
    return checkpoint


def _unless_replaced(given: Any, plan: ResumePlan, output_dir: str) -> Any:
    """After --fresh, what the script finds in its output folder is of the run before."""
    if not (given and plan.began_anew):
        return given
    is_there = given is True or Path(given).resolve().parent == Path(output_dir).resolve()
    if not is_there:
        return given
    log_once("this run has started anew, so it does not go on from a checkpoint in its output_dir")
    return None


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
