"""Track a fit's training loaders, in place of Lightning's own use of their state_dict."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from resil.checkpoint.internal import (
    Generators,
    Position,
    forget_restored_starts,
    has_own_state,
    is_loader,
)


class Loaders:
    def __init__(self, loaders: Sequence[Any], *, has_length: bool) -> None:
        """Without a length, Lightning takes each batch one step ahead of its turn."""
        self._loaders = loaders
        self._restored_by_themselves: list[Any] = []
        self._positions = [
            Position.of(loader) if is_loader(loader) and not has_own_state(loader) else None
            for loader in loaders
        ]
        self.can_go_back = not has_length and all(
            [position and position.expect_unused_batch() for position in self._positions]  # noqa: C419
        )

    @property
    def are_resumable(self) -> bool:
        pairs = zip(self._loaders, self._positions, strict=True)
        return all(position or _is_stateful(loader) for loader, position in pairs)

    def states(self, *, unused: int, epoch_is_over: bool) -> list[Any]:
        unused = unused if self.can_go_back else 0
        return [
            position.state_dict(end_the_pass=epoch_is_over, unused=unused)
            if position
            else loader.state_dict()
            for loader, position in zip(self._loaders, self._positions, strict=True)
            if position or _is_stateful(loader)
        ]

    def load(self, states: list[Any]) -> bool:
        """Return whether each loader is back in its place."""
        are_ours = any(isinstance(state, dict) and "is_a_rest" in state for state in states)
        # Version 1, and Lightning without resil, save only the loaders that have a state_dict.
        pairs = zip(self._loaders, self._positions, strict=True)
        saved = [(loader, at) for loader, at in pairs if (at and are_ours) or _is_stateful(loader)]
        if states and len(saved) != len(states):
            raise RuntimeError(
                f"the checkpoint has the state of {len(states)} training loaders, and there are "
                f"{len(saved)} now; undo the change, or start afresh"
            )
        for (loader, position), state in zip(saved, states, strict=False):
            (position if position and are_ours else loader).load_state_dict(state)
        self._restored_by_themselves = [loader for loader, position in saved if not position]
        return len(states) == len(self._loaders)

    def end_restored_passes(self) -> None:
        for position in filter(None, self._positions):
            position.end_restored_pass()
        while self._restored_by_themselves:
            forget_restored_starts(Generators({"loader": self._restored_by_themselves.pop()}))

    @contextmanager
    def validating(self) -> Iterator[None]:
        """The validation may use a training loader, and Lightning keeps its iterator afterwards."""
        with ExitStack() as stack:
            for position in filter(None, self._positions):
                stack.enter_context(position.keeping_to_this_pass())
            yield


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
