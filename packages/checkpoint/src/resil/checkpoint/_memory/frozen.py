"""Find the frozen weights that a part already holds, so that a snapshot need not copy them."""

from __future__ import annotations

from typing import Any

from resil.checkpoint._memory.part import Part
from resil.checkpoint._memory.stillness import versions
from resil.checkpoint._state.entries import ModuleEntry
from resil.checkpoint._state.state import State, Tensors
from resil.checkpoint._state.tree import Where, local_part, sample_of

_LEAST_BYTES = 1 << 16  # It is quicker to copy a smaller one than to look at it.


class FrozenWeights:
    """A change through `.data` shows in no counter. So each weight is compared in full before it
    is first left out, and later in turns. One that has ever failed that is always copied."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._proven: set[Where] = set()
        self._changing: set[Where] = set()
        self._turn = 0

    def signs(self, tensors: Tensors) -> dict[Where, Any]:
        modules = ((n, e) for n, e in self._state.entries.items() if isinstance(e, ModuleEntry))
        frozen = ((name, key) for name, entry in modules for key in entry.frozen_keys())
        found = ((where, tensors[where]) for where in frozen if where in tensors)
        return {
            where: (local_part(tensor).data_ptr(), versions([tensor]), sample_of(tensor))
            for where, tensor in found
            if tensor.nbytes >= _LEAST_BYTES
            and not (where in self._changing or tensor.is_inference())
        }

    def held_by(self, part: Part, signs: dict[Where, Any], tensors: Tensors) -> set[Where]:
        held = [where for where, sign in signs.items() if part.signs.get(where) == sign]
        self._turn += 1
        due = held[self._turn % len(held)] if held else None
        for where in held:
            if where == due or where not in self._proven:
                is_same = part.view_of(where).equal(local_part(tensors[where]).cpu())
                (self._proven if is_same else self._changing).add(where)
        return set(held) - self._changing
