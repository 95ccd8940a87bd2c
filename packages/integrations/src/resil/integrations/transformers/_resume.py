"""Bring a `train` back from its newest checkpoint or snapshot."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import torch

from resil.checkpoint.internal import (
    Source,
    base_of,
    global_states,
    set_global_states,
    start_workers,
)
from resil.core import all_gather_item
from resil.core.ipc.remarks import log_once
from resil.core.storage.stores import Location
from resil.core.text import short_path
from resil.integrations import _settings
from resil.integrations._trainer_session import TrainerSession
from resil.integrations.transformers._checkpoints import TrainRun, damaged_checkpoints
from resil.integrations.transformers._damage import read_manifest
from resil.integrations.transformers._folder import settings_of
from resil.integrations.transformers._place import load_place
from resil.integrations.transformers._progress import TrainProgress
from resil.training.internal import Restored, moved

_log = logging.getLogger("resil.signals")


class TrainResume:
    def __init__(
        self,
        trainer: Any,
        session: TrainerSession,
        progress: TrainProgress,
        run: TrainRun | None,
        *,
        resumes: bool,
    ) -> None:
        self._trainer, self._session, self._progress = trainer, session, progress
        self._run, self._resumes = run, resumes
        self._home: Location = run.snapshots if run else Path(trainer.args.output_dir)
        self.is_in_place = False  # The loader goes on from the saved batch by itself.

    def follow_an_older_trainer(self, given: str | None, checkpoints: Path) -> None:
        self._session.announce(self._resume(given, checkpoints))
        if given and self._is_ours(given):
            self._take_up_edits(read_manifest(Path(given)))
            self._progress.callbacks.write(None)
        if self._trainer.args.process_index == 0:
            _log.warning(
                "snapshots and an exact resume need transformers 5.25 or later, so a crash goes "
                "back to the Trainer's last checkpoint"
            )

    def restore(
        self, given: str | None, checkpoints: Path, *, takes_snapshots: bool, loads_late: bool
    ) -> dict[str, bool] | None:
        """Return the flags of `control` that the save has put off, or None if it has no place."""
        trainer, session, progress = self._trainer, self._session, self._progress
        place = self._load_place(given)
        if takes_snapshots:
            will_save = bool(self._run) or trainer.args.save_only_model
            session.bind_if_of_use(progress.entries(), will_save=will_save)
        restored = self._resume(given, checkpoints)
        is_ours = bool(given and self._is_ours(given))
        if restored.source and restored.source.kind != "native":
            place = progress.take_up_snapshot(has_lost_checkpoints=session.is_primary_storage)
            is_ours = True
        elif given and loads_late:
            progress.script.load_late(given)
        if is_ours and self._run and trainer.args.load_best_model_at_end:
            state = trainer.state
            state.best_model_checkpoint = self._run.find_the_best(state.best_model_checkpoint)
        if place and is_ours:
            self._take_up_edits(place)
        session.announce(restored)
        if is_ours:
            rank_state = place.get("rank_state", {}) if place else {}
            progress.write_rank_state(rank_state, resumes_by_itself=bool(self._run))
        if not place:
            progress.script.write(None)
            return None
        self._go_to(place, place.get("script") if is_ours else None)
        return dict(place["put_off"])

    def _go_to(self, place: dict[str, Any], script: Any) -> None:
        trainer, position = self._trainer, self._progress.position
        data, step_size = place["data"], place.get("rank_state", {}).get("step_size")
        is_same_world = data and data["ranks"] == trainer.args.world_size
        has_the_same_batches = self._progress.step_size.has_the_same_batches(step_size)
        if step_size and not self._progress.resumes_in:  # Another run's steps are not converted.
            has_the_same_batches &= (
                step_size["accumulation"] == trainer.args.gradient_accumulation_steps
            )
        self.is_in_place = bool(has_the_same_batches and position and is_same_world)
        self._convert_steps(step_size, place.get("ranks"))
        self._progress.script.write(script, finds_its_batch=self.is_in_place)
        self._progress.step_size.stretch_the_schedule()
        # Between two epochs, a sampler or a stream may still have a state to go on from.
        if position and data and (self.is_in_place or data["is_over"]):
            position.loop_resumes_its_epoch = bool(self._progress.resumes_in)
            position.load_state_dict(data)
        for name in place["evaluated"]:
            start_workers(base_of(trainer.get_eval_dataloader(None if name == "eval" else name)))
        set_global_states(place["generators"])

    def _resume(self, given: str | None, checkpoints: Path) -> Restored:
        if not self._resumes:
            return Restored()
        native = []
        if not (given and self._is_ours(given)):
            native = damaged_checkpoints(checkpoints, self._run)
        if given and not native:
            native = [Source("native", self._progress.first_step, short_path(given))]
        return self._session.resume(native)

    def _is_ours(self, checkpoint: str) -> bool:
        return self._run.owns(checkpoint) if self._run else self._resumes

    def _load_place(self, checkpoint: str | None) -> dict[str, Any] | None:
        """A rank that is new takes the first one's, but keeps its own random generators."""
        rank, ranks = self._trainer.args.process_index, self._trainer.args.world_size
        place = load_place(checkpoint, rank) if checkpoint else None
        first = load_place(checkpoint, 0) if checkpoint and not place else None
        if first and first["ranks"] <= rank:
            place = first | {"generators": global_states()}
        fits = place and place["step"] == self._progress.first_step
        if not all(all_gather_item(int(bool(fits)), torch.int32)):
            return None
        assert place
        self._progress.modules.write(place["modules"], place["ranks"] == ranks)
        self._progress.modules.finish_restore()
        return place

    def _convert_steps(self, saved: dict[str, Any] | None, old_ranks: int | None) -> None:
        progress, args = self._progress, self._trainer.args
        if saved and progress.resumes_in:
            epoch, steps = progress.resumes_in
            must_skip = not (self.is_in_place or args.ignore_data_skip)
            steps = progress.step_size.convert(saved, epoch, steps, must_skip=must_skip)
            progress.resumes_in = epoch, steps
        elif old_ranks not in (None, args.world_size) or not (
            progress.step_size.has_the_same_batches(saved)
        ):  # An earlier release has saved it, or it is another run's.
            log_once("the batches or the ranks have changed, so the Trainer goes by the step")

    def _take_up_edits(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        edits = _settings.compare(
            saved.get("settings", {}), settings_of(trainer), self._home, is_done=False
        )
        for index, group in enumerate(trainer.optimizer.param_groups if edits else ()):
            # The Trainer's later groups are for what has no decay, such as the biases.
            has_decay = index == 0 or group.get("weight_decay")
            ours = [edit for edit in edits if has_decay or edit.key != "weight_decay"]
            _settings.apply_edits(ours, "0", group)
        scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
        for edit in edits:
            if edit.key == "lr" and hasattr(scheduler, "base_lrs"):
                scheduler.base_lrs = [
                    moved(rate, edit.was, edit.now) for rate in scheduler.base_lrs
                ]
