"""Where a script keeps state of its own during a `train`, and when that is put back."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file

from resil.core.storage.stores import Location
from resil.integrations._trainer_session import end_an_epoch_without_batches
from resil.integrations.script_state import (
    LIBRARIES,
    Follower,
    NoScriptState,
    Parts,
    ScriptState,
    Stored,
    Weights,
    callbacks_by_name,
)
from resil.integrations.transformers._damage import MANIFEST
from resil.integrations.transformers._place import load_place


class TrainerScript:
    """A resumed Trainer begins again each epoch that it skips, and may leave out an epoch's end.

    The script's callbacks must hear of each just once.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._state: ScriptState = NoScriptState()
        self._weights: Weights | None = None
        self._before_evaluation: Any = None
        self._is_restored = self._is_skipping = False

    def begin(self, folder: Location, *, is_whole: bool) -> None:
        self._state = Follower.begin(_parts_of(self._trainer, folder, is_whole))
        self._weights = self._state.weights
        if isinstance(self._state, NoScriptState):  # No restore would undo what that hook does.
            self._put_off_the_epochs_begin()

    def _put_off_the_epochs_begin(self) -> None:
        self._is_skipping = True
        self._trainer.callback_handler.on_epoch_begin = lambda args, state, control: control

    def note_evaluation(self, *, is_running: bool) -> None:
        self._before_evaluation = self._state.read() if is_running else None

    def read(self, *, redoes_evaluation: bool) -> Any:
        return (redoes_evaluation and self._before_evaluation) or self._state.read()

    def weights_beside_a_snapshot(self) -> Any:
        if not self._weights:
            return None
        stored = Stored.among(self._trainer.model.state_dict())
        return self._weights.record(stored, with_checksums=False)

    def weights_beside(self, checkpoint: str) -> Any:
        """Call this once the Trainer has written the model. It loads only names that match."""
        if not (self._weights and self._trainer.args.should_save):
            return None
        with ExitStack() as stack:
            files = [
                stack.enter_context(safe_open(path, "pt")) for path in _model_files(checkpoint)
            ]
            by_name = {name: file for file in files for name in file.keys()}  # noqa: SIM118 - it is no dict

            stored = Stored(
                lambda name: by_name[name].get_tensor(name) if name in by_name else None
            )
            return self._weights.record(stored, with_checksums=True)

    def mend_snapshot(self, record: Any) -> None:
        if self._weights and record:
            self._weights.restore(record)

    def load_late(self, checkpoint: str) -> None:
        """Do what `put_off_the_load` has kept the Trainer from doing."""
        trainer = self._trainer
        if self._weights:
            # The record has all that these files lack. The Trainer's own way would take any folder
            # in the checkpoint for a further adapter, and fails on some models with other names.
            for file in _model_files(checkpoint):
                trainer.model.load_state_dict(load_file(file), False)
            self._weights.restore(_weights_record(trainer, checkpoint))
        else:
            trainer._load_from_checkpoint(checkpoint)  # noqa: SLF001 - the Trainer has no public way
        trainer._load_optimizer_and_scheduler(checkpoint)  # noqa: SLF001

    def close(self) -> None:
        self._stop_skipping()
        self._state.close()

    def write(self, saved: Any, *, finds_its_batch: bool = True) -> None:
        if not finds_its_batch:
            self._state.excuse("the Trainer finds its place in the data by the step alone")
        self._state.note_start()
        self._state.write(saved, is_last=True)
        if saved:
            self._is_restored = True
            self._put_off_the_epochs_begin()

    def end_the_saved_epoch(self) -> None:
        """What the libraries' callbacks do there is among the flags that were put off."""
        everyone = self._trainer.callback_handler.callbacks
        self.end_an_epoch([c for c in everyone if not type(c).__module__.startswith(LIBRARIES)])

    def end_an_epoch(self, callbacks: list[Any]) -> None:
        """Unless they are restored, these callbacks have seen nothing of that epoch."""
        handler = self._trainer.callback_handler
        everyone, end = handler.callbacks, partial(self._call, handler.on_epoch_end)
        try:
            for callback in callbacks:
                handler.callbacks = [callback]
                if self._is_restored:
                    end()
                else:
                    end_an_epoch_without_batches(end)
        finally:
            handler.callbacks = everyone

    def arrive(self, *, begins_an_epoch: bool) -> None:
        """The Trainer has come to the epoch in which it goes on.

        Callbacks that are not restored hear of its begin in any case, so that they can set up.
        """
        if self._stop_skipping() and (begins_an_epoch or not self._is_restored):
            self._call(self._trainer.callback_handler.on_epoch_begin)

    def _stop_skipping(self) -> bool:
        was_skipping, self._is_skipping = self._is_skipping, False
        if was_skipping:
            del self._trainer.callback_handler.on_epoch_begin
        return was_skipping

    def _call(self, event: Any) -> None:
        trainer = self._trainer
        trainer.control = event(trainer.args, trainer.state, trainer.control)


def put_off_the_load(trainer: Any, checkpoint: str) -> bool:
    """Have `on_train_begin` see what it saw the first time. Return whether that can be done."""
    if not _weights_record(trainer, checkpoint):
        return False
    for name in ("_load_from_checkpoint", "_load_optimizer_and_scheduler"):
        setattr(trainer, name, lambda *_, name=name: delattr(trainer, name))
    return True


def _model_files(checkpoint: str) -> list[Path]:
    return list(Path(checkpoint).glob("model*.safetensors"))


def _weights_record(trainer: Any, checkpoint: str) -> Any:
    if not Path(checkpoint, MANIFEST).exists():  # The user deletes it after an edit by hand.
        return None
    args = trainer.args
    writer = args.process_index - args.local_process_index if args.save_on_each_node else 0
    return (load_place(checkpoint, writer) or {}).get("weights")


def _parts_of(trainer: Any, folder: Location, is_whole: bool) -> Parts:
    def saved_by_the_trainer() -> list[object]:
        wrappers = trainer.optimizer, trainer.lr_scheduler
        optimizer = getattr(trainer.optimizer, "optimizer", None)
        scheduler = getattr(trainer.lr_scheduler, "scheduler", None)
        return [part for part in (*wrappers, optimizer, scheduler) if part is not None]

    roots = {"model": trainer.model, "trainer": trainer, "data collator": trainer.data_collator}
    roots |= {"training set": trainer.train_dataset, "arguments": trainer.args}
    roots |= callbacks_by_name(trainer.callback_handler.callbacks)
    named = {f"the {name}": root for name, root in roots.items()}
    return Parts(
        trainer.model,
        named,
        saved_by_the_trainer,
        lambda: trainer.state.global_step,
        folder,
        is_whole,
        trainer.model_wrapped,
    )
