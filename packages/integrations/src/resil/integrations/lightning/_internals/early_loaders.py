"""Follow training loaders that Lightning starts before any hook of resil's callback.

A data module or an earlier callback causes that, by reading `estimated_stepping_batches` in its
`setup`. A pass that has begun unseen could not be made again, so the loop's class is patched.
"""

import functools
import sys
from typing import Any

from resil.integrations.lightning._internals.loops import training_loaders


def track_early_loaders(callback_class: type, package: str) -> None:
    """It concerns only a Trainer that has a callback of this class."""
    loop_class = sys.modules[f"{package}.loops.fit_loop"]._FitLoop
    load_states = loop_class._load_combined_loader_states

    @functools.wraps(load_states)
    def track_and_load_states(fit_loop: Any) -> None:
        if any(isinstance(callback, callback_class) for callback in fit_loop.trainer.callbacks):
            training_loaders(fit_loop)
        load_states(fit_loop)

    loop_class._load_combined_loader_states = track_and_load_states
