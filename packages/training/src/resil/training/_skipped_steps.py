"""A rollback skips a bad batch's update, but that does not undo what the batch did to buffers."""

from __future__ import annotations

from typing import Any

import torch

from resil.checkpoint.internal import State
from resil.core.hooks.finite import finite_watch


class BufferGuard:
    """It keeps buffers such as BatchNorm's from before a step that will be skipped."""

    def __init__(self) -> None:
        self._before: dict[Any, torch.Tensor] = {}

    def after_step(self, step: int, state: State) -> None:
        will_skip = finite_watch().will_skip_after(step)
        if not (self._before or will_skip):
            return
        buffers = state.buffers()
        with torch.no_grad():
            for where in self._before.keys() & buffers.keys():
                if not buffers[where].isfinite().all():
                    buffers[where].copy_(self._before[where])
        self._before = {w: buffer.clone() for w, buffer in buffers.items()} if will_skip else {}
