"""Where a script keeps state of its own during a `train`, and when that is put back."""

from __future__ import annotations

from typing import Any

from resil.integrations.script_state import Follower, Parts, callbacks_by_name

_LIBRARIES = ("transformers.", "resil.")


class TrainerScript:
    """A resumed Trainer begins again each epoch that it skips, and may leave out an epoch's end.

    The script's callbacks must hear of each just once.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._state = Follower.begin(_parts_of(trainer))
        self._before_evaluation: Any = None
        self._is_restored = self._is_skipping = False

    def note_evaluation(self, *, is_running: bool) -> None:
        self._before_evaluation = self._state.read() if is_running else None

    def read(self, *, redoes_evaluation: bool) -> Any:
        return (redoes_evaluation and self._before_evaluation) or self._state.read()

    def write(self, saved: Any) -> None:
        self._state.write(saved, is_last=True)
        if saved:
            self._is_restored = self._is_skipping = True
            self._trainer.callback_handler.on_epoch_begin = lambda args, state, control: control

    def end_the_saved_epoch(self) -> None:
        handler = self._trainer.callback_handler
        if self._is_restored:
            everyone = handler.callbacks
            handler.callbacks = [
                c for c in everyone if not type(c).__module__.startswith(_LIBRARIES)
            ]
            try:
                self._call(handler.on_epoch_end)
            finally:
                handler.callbacks = everyone

    def arrive(self, *, begins_an_epoch: bool) -> None:
        """The Trainer has come to the epoch in which it goes on."""
        if self._is_skipping:
            self._is_skipping = False
            del self._trainer.callback_handler.on_epoch_begin
            if begins_an_epoch:
                self._call(self._trainer.callback_handler.on_epoch_begin)

    def _call(self, event: Any) -> None:
        trainer = self._trainer
        trainer.control = event(trainer.args, trainer.state, trainer.control)


def _parts_of(trainer: Any) -> Parts:
    def saved_by_the_trainer() -> list[object]:
        wrappers = trainer.optimizer, trainer.lr_scheduler
        optimizer = getattr(trainer.optimizer, "optimizer", None)
        scheduler = getattr(trainer.lr_scheduler, "scheduler", None)
        return [part for part in (*wrappers, optimizer, scheduler) if part is not None]

    roots = {"model": trainer.model, "trainer": trainer, "data collator": trainer.data_collator}
    roots |= {"training set": trainer.train_dataset, "arguments": trainer.args}
    roots |= callbacks_by_name(trainer.callback_handler.callbacks)
    named = {f"the {name}": root for name, root in roots.items()}
    return Parts(trainer.model, named, saved_by_the_trainer)
