"""Where a script keeps state of its own during a `train`, and when that is put back."""

from __future__ import annotations

from typing import Any

from resil.integrations.script_state import Parts, ScriptState, callbacks_by_name


def parts_of(trainer: Any) -> Parts:
    def saved_by_the_trainer() -> list[object]:
        wrappers = trainer.optimizer, trainer.lr_scheduler
        optimizer = getattr(trainer.optimizer, "optimizer", None)
        scheduler = getattr(trainer.lr_scheduler, "scheduler", None)
        return [part for part in (*wrappers, optimizer, scheduler) if part is not None]

    roots = {"model": trainer.model, "trainer": trainer, "data collator": trainer.data_collator}
    roots |= {"training set": trainer.train_dataset}
    roots |= callbacks_by_name(trainer.callback_handler.callbacks)
    named = {f"the {name}": root for name, root in roots.items()}
    return Parts(trainer.model, named, saved_by_the_trainer)


def restore_script(trainer: Any, script: ScriptState, saved: Any, *, is_mid_epoch: bool) -> None:
    """The Trainer calls `on_epoch_begin` again for an epoch that it resumes."""
    comes_again = bool(saved) and is_mid_epoch
    script.write(saved, is_last=not comes_again)
    if not comes_again:
        return
    handler = trainer.callback_handler

    def on_epoch_begin(*args: Any) -> Any:
        del handler.on_epoch_begin
        control = handler.on_epoch_begin(*args)
        script.write(saved, is_last=True)
        return control

    handler.on_epoch_begin = on_epoch_begin
