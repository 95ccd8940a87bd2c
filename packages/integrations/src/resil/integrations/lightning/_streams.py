"""A stream may draw from what the script changes in training, as from a replay buffer.

To replay its pass, a resume then needs the script's state from the start of that pass.
"""

from __future__ import annotations

import time
from typing import Any

import torch

from resil.checkpoint.internal import Position
from resil.core import all_gather_item
from resil.integrations.script_state import ScriptState

# Reading the state at the start of each pass would slow shorter ones down. They are kept whole.
SHORT_PASS_S = 5.0


class StreamPasses:
    def __init__(self) -> None:
        self.script: ScriptState | None = None
        self.state_at_start: Any = None
        self._began: float | None = None
        self._short_pass_batches = 0  # This is the last pass's length, if that pass was short.

    def must_finish(self, batches_done: int) -> bool:
        """Whether a save should wait for the end of this pass. All ranks get the same answer."""
        return 0 < batches_done <= 2 * self._short_pass_batches

    def begin(self, position: Position) -> None:
        """This is a collective."""
        if not (self.script and self.script.is_followed):
            return
        if position.is_restored and not position.pass_is_over:
            return  # The restored pass goes on, and keeps the state that it began with.
        is_short = self._began is not None and time.monotonic() - self._began < SHORT_PASS_S
        batches = position.batches_done if is_short else 0
        self._short_pass_batches = min(all_gather_item(batches, torch.int64))
        self.state_at_start = None if self._short_pass_batches else self.script.read()
        self._began = time.monotonic()
