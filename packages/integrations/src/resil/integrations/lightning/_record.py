"""What resil adds to each checkpoint of a fit."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.utils import prune

from resil.checkpoint.internal import (
    checksum,
    global_states,
)
from resil.core import all_gather_item
from resil.core.distributed import has_process_group
from resil.integrations._trainer_session import has_nan_weights
from resil.integrations.lightning._gradients import are_the_first_ranks, gradients_of
from resil.integrations.lightning._internals.connector import Checkpoint, fit_loop_state
from resil.integrations.lightning._internals.restart import is_inexact
from resil.integrations.lightning._parts import CHECKPOINT_KEY, FitParts
from resil.integrations.lightning._run_index import FORMAT_VERSION
from resil.integrations.lightning._script import misses_a_hook
from resil.integrations.lightning._state import FitState


class FitRecord:
    def __init__(self, parts: FitParts) -> None:
        self._parts, self._trainer, self._loops = parts, parts.trainer, parts.loops
        self.interrupted = False  # A notice has stopped the fit, which is about to be saved.
        self.owes_a_save = False  # The script has saved where a fit cannot be resumed.
        self.last_save_was_early = False  # Some hooks of its step were still to come.
        self.generators_before_validation: Any = None
        self._weights_before_validation: object = None

    def annotate(self, checkpoint: Checkpoint) -> None:
        """Add to a checkpoint what an exact resume needs, and list it in the run's index."""
        trainer, token = self._trainer, os.urandom(16).hex()
        ours = {"version": FORMAT_VERSION, "token": token, "stopped_early": trainer.should_stop}
        checkpoint[CHECKPOINT_KEY] = ours
        ours["position"] = self._loops.position(redo_validation=self.interrupted)
        ours["project"] = str(self._parts.project)
        ours["is_pruned"] = prune.is_pruned(trainer.lightning_module)
        ours.update(self._parts.edits.record())
        rank_state = self._read_rank_state()
        if (
            self._parts.state.is_dumping
        ):  # In a snapshot, each rank has its own loaders and generators.
            ours["rank_states"] = [rank_state]
            return
        if self._parts.modules:
            ours["modules"] = self._parts.modules.read()
            rank_state["comm_hooks"] = ours["modules"]["comm_hooks"]
        ours["rank_states"] = self._gather(rank_state) if has_process_group() else [rank_state]
        self.last_save_was_early = ours["position"]["iteration_is_open"]
        # Lightning saves only rank 0's loader, and would hand its position to every rank.
        states = fit_loop_state(checkpoint).get("combined_loader")
        if states and has_process_group():
            ours["loaders"] = self._gather(states)
        redone = self.interrupted and trainer.validating
        generators = self.generators_before_validation if redone else global_states()
        ours["generators"] = self._gather(generators) if has_process_group() else [generators]
        # A save in the middle of a batch has a loader that is already past that batch.
        is_unfit = self._loops.is_mid_batch or self.are_weights_swapped()
        if not self.interrupted and is_inexact(ours["position"]):
            is_unfit = self.owes_a_save = True
        elif not self.interrupted and rank_state["script"] is not None:
            is_unfit |= self._misses_a_part(ours["position"])
        if not (has_nan_weights(trainer.lightning_module) or is_unfit):
            self._parts.saves.list_this_save(token, is_for_a_stop=self.interrupted)

    def _misses_a_part(self, position: dict[str, Any]) -> bool:
        lacks_its_place = self._loops.batches_done and not self._loops.loaders_are_resumable
        return bool(lacks_its_place or misses_a_hook(self._trainer, position))

    def add_weights(self, checkpoint: Checkpoint) -> None:
        if ours := checkpoint.get(CHECKPOINT_KEY):
            is_a_snapshot = self._parts.state.is_dumping
            ours["weights"] = self._parts.script.weights_beside(
                checkpoint, is_a_snapshot=is_a_snapshot
            )

    def note_validation_start(self) -> None:
        self.generators_before_validation = global_states()
        self._weights_before_validation = self._checksum_of_weights()
        self._parts.metrics.note_validation_start()
        self._parts.script.note_validation_start()

    def are_weights_swapped(self) -> bool:
        """A callback may put averaged weights into the model for a validation. It is collective."""
        if not self._trainer.validating:
            return False
        differ = self._weights_before_validation != self._checksum_of_weights()
        return any(all_gather_item(int(differ), torch.int32))

    def _checksum_of_weights(self) -> int:
        return checksum(self._trainer.lightning_module.parameters())

    def _read_rank_state(self) -> dict[str, Any]:
        """Return plain data that this rank needs back, from a snapshot or from a checkpoint."""
        is_redone = self.interrupted and self._trainer.validating
        script = self._parts.script.read(redoes_validation=is_redone)
        state = {"metrics": self._parts.metrics.read(redo_validation=self.interrupted)}
        if self._loops.is_manual and FitState.is_possible(self._trainer):
            gradients = gradients_of(self._trainer.lightning_module)
            is_shared = not self._parts.state.is_dumping and are_the_first_ranks(
                gradients, self._trainer
            )
            if self._trainer.is_global_zero or not is_shared:
                state["gradients"] = gradients
        if generators := self._loops.generators_before_the_fetch:
            state["generators_before_the_fetch"] = generators
        return state | {"script": script}

    def _gather(self, value: Any) -> list[Any]:
        gathered = [None] * self._trainer.world_size
        dist.all_gather_object(gathered, value)
        return gathered
