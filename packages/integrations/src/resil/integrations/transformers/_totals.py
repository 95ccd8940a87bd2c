"""The sums from which the Trainer reports its losses and its speed. Its checkpoints lack them."""

from __future__ import annotations

import time
from typing import Any


class Totals:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._began = time.monotonic()
        self.earlier_s = 0.0  # Earlier starts have taken so long over the steps that were kept.

    def read(self) -> dict[str, Any]:
        """Return this rank's, as plain numbers."""
        trainer = self._trainer
        return {
            "unlogged_loss": trainer._tr_loss.item(),
            "logged_loss": trainer._total_loss_scalar,
            "last_logged_step": trainer._globalstep_last_logged,
            "first_step": getattr(trainer, "_initial_global_step", 0),
            "uncounted_flos": trainer.current_flos,
            "log_entries": len(trainer.state.log_history),
            "seconds": self.earlier_s + time.monotonic() - self._began,
        }

    def write(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        trainer._tr_loss.fill_(saved["unlogged_loss"])
        trainer._total_loss_scalar = saved["logged_loss"]
        trainer._globalstep_last_logged = saved["last_logged_step"]
        trainer._initial_global_step = saved["first_step"]
        trainer.current_flos = saved["uncounted_flos"]
        del trainer.state.log_history[saved["log_entries"] :]  # `eval_on_start` has added one.
        self.earlier_s = saved["seconds"]
