"""The folder in which one `train` writes the Trainer's checkpoints. This wraps private methods.

The Trainer overwrites and rotates every `checkpoint-N` that it finds, whichever run wrote it. So
a run that finds another's in `output_dir` gets a folder of its own inside it.
"""

import logging
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from resil.core import UsageError, all_gather_item
from resil.core.distributed import has_process_group
from resil.core.ipc.remarks import log_once, report_unprotected
from resil.core.storage.claims import Claim, is_claimed_here
from resil.core.system.files import replacing, sync_tree
from resil.core.text import short_path
from resil.integrations._settings import optimizer_settings
from resil.integrations.transformers._checkpoints import TrainRun
from resil.integrations.transformers._damage import MANIFEST, cut_off_file, write_manifest

_log = logging.getLogger("resil.signals")

_LOCK = "_resil.lock"  # `push_to_hub` leaves out the names that begin with an underscore.


class CheckpointFolder:
    def __init__(self, trainer: Any, run: TrainRun | None, undo: ExitStack) -> None:
        """All ranks call this. The folder is this run's until `undo` closes."""
        self._trainer, self._run, self._undo = trainer, run, undo
        self.path = Path(trainer.args.output_dir)
        # Many a script refuses to start in a folder that has files but no checkpoint. So the lock
        # of a run that can move aside stays out of an empty one, until its first save.
        can_wait = bool(run) and not any(self.path.glob("*"))
        self._is_settled = False
        self.is_unlinked = False  # The newest checkpoint would go with the folder's contents.
        self.can_save_beside = False  # If so, resil then makes a save of its own.
        if not all_gather_item(int(can_wait), torch.int32)[0]:
            self._settle()
        self._plain_save, trainer._save_checkpoint = trainer._save_checkpoint, self._save  # noqa: SLF001 - the Trainer has no public way
        undo.callback(delattr, trainer, "_save_checkpoint")

    def _settle(self) -> None:
        trainer, self._is_settled = self._trainer, True
        is_free = trainer.args.process_index == 0 and self._claim()
        if not all_gather_item(int(is_free), torch.int32)[0]:
            self._move_aside()
            trainer._get_output_dir = lambda trial: str(self.path)  # noqa: SLF001 - the Trainer has no public way
            self._undo.callback(delattr, trainer, "_get_output_dir")

    def _claim(self) -> bool:
        run, lock = self._run, self.path.absolute() / _LOCK
        if run and (run.own_folder(self.path).exists() or run.must_keep_out_of(self.path)):
            return False
        if is_claimed_here(lock):  # An earlier `train` has raised, which no hook reports.
            return True
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return self._undo.enter_context(closing(Claim(lock))).take()
        except OSError as error:
            problem = f"cannot lock {short_path(self.path)} ({error.strerror})"
            _log.warning("%s: make sure that no other job writes it", problem)
            return True

    def _move_aside(self) -> None:
        shared = short_path(self.path)
        if not self._run:
            raise UsageError(
                f"another run is training in {shared}, and each would delete the other's "
                "checkpoints; give each its own output_dir"
            )
        self.path = self._run.own_folder(self.path)
        if self._trainer.args.process_index == 0:
            _log.warning(
                "another run uses %s, so this run's checkpoints go to %s",
                shared,
                short_path(self.path),
            )

    def _save(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_settled:
            self._settle()
        state, arguments = self._trainer.state, self._trainer.args
        checkpoint, limit = (
            self.path / f"checkpoint-{state.global_step}",
            arguments.save_total_limit,
        )
        if self._run and arguments.should_save:
            self._run.sign(checkpoint)
        if arguments.should_save:
            (checkpoint / MANIFEST).unlink(missing_ok=True)
        barrier()  # No rank may write into the folder before it has been signed.

        def save_state_and_check(file: str) -> None:
            """The Trainer writes this file last, and then at once deletes older checkpoints."""
            write_manifest(checkpoint, settings_of(self._trainer))
            with replacing(Path(file)) as draft:  # Half of this file would look like damage.
                type(state).save_to_json(state, str(draft))
            if limit:
                sync_tree(checkpoint)
                if damaged := cut_off_file(checkpoint):
                    arguments.save_total_limit = None
                    problem = f"{short_path(damaged)} is cut off; keeping the older checkpoints"
                    report_unprotected(problem)

        state.save_to_json = save_state_and_check
        try:
            self._plain_save(*args, **kwargs)
        finally:
            del state.save_to_json
            arguments.save_total_limit = limit
        if self._run and (arguments.load_best_model_at_end or not arguments.save_only_model):
            is_linked = arguments.process_index > 0 or self._link(self._run, checkpoint)
            self.is_unlinked = not all_gather_item(int(is_linked), torch.int32)[0]

    def _link(self, run: TrainRun, checkpoint: Path) -> bool:
        trainer = self._trainer
        best = trainer.state.best_model_checkpoint if trainer.args.load_best_model_at_end else None
        try:
            run.keep_a_link_to(checkpoint, best)
        except OSError as error:
            if best or not self.can_save_beside:
                log_once(
                    f"cannot keep a link to {'the best' if best else 'each'} checkpoint ({error}), "
                    "so a resume will be refused if the script empties its output_dir"
                )
            return False
        return True


def settings_of(trainer: Any) -> dict[str, float]:
    """A checkpoint replaces the optimizer's groups, but not its defaults."""
    args = trainer.args
    defaults = {**getattr(trainer.optimizer, "defaults", {}), "weight_decay": args.weight_decay}
    return optimizer_settings({"0": defaults}) | {"ranks": args.world_size}


def barrier() -> None:
    if has_process_group():
        torch.distributed.barrier()
