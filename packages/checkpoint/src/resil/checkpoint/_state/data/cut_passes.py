"""Notice a loop that ends its passes after so many batches, and counts anew after a resume."""

from __future__ import annotations

from typing import Any

from resil.checkpoint._state.flaws import Flaws
from resil.core.ipc.remarks import log_once

_REMEDY = "Give it a sampler of the length that you want, or count from the restored step"


class CutPasses:
    """A loop that counts from its step cuts a resumed pass at the right place. So nothing is
    refused until that pass has become longer than those beside it."""

    def __init__(self, flaws: Flaws) -> None:
        self._flaws = flaws
        self._lengths: list[int] = []  # The last two passes were cut after so many batches.
        self._resumed_at = 0  # The present pass was resumed after so many.
        self._last_resumed: dict[str, Any] | None = None  # It waits for a pass to compare with.
        self.limit = 0  # The resumed pass must not get longer than this.

    def state(self) -> dict[str, Any]:
        return {"lengths": self._lengths, "last_resumed": self._last_resumed}

    def restore(self, state: dict[str, Any] | None, done: int) -> None:
        self._lengths = lengths = state["lengths"] if state else []
        self._last_resumed, self._resumed_at = state and state["last_resumed"], done
        is_fixed = len(lengths) == 2 and lengths[0] == lengths[1] >= done > 0
        self.limit = lengths[0] if is_fixed else 0

    def note_end(self, length: int, *, is_cut: bool) -> None:
        """The loop has trained on a pass, and begins another."""
        resumed, self._last_resumed = self._last_resumed, None
        at, self._resumed_at, self.limit = self._resumed_at, 0, 0
        if at:
            resumed = {"at": at, "length": length, "is_cut": is_cut}
            if not self._lengths:
                self._last_resumed = resumed
            elif _was_counted_anew(resumed, self._lengths[-1]):
                self.refuse(self._lengths[-1])
        elif resumed and is_cut and _was_counted_anew(resumed, length):
            self.refuse(length)
        self._lengths = [*self._lengths[-1:], length] if is_cut else []
        if is_cut:
            log_once(
                f"the loop cuts the passes of {self._flaws.name} short. If it counts their batches "
                f"from 0 again after a resume, that will be refused. {_REMEDY}"
            )

    def forget_the_resume(self) -> None:
        self._resumed_at = self.limit = 0

    def refuse(self, length: int) -> None:
        self.limit = 0
        self._flaws.refuse(
            f"has its passes cut after {length} batches, but the loop has gone on for longer with "
            f"the resumed one. {_REMEDY}"
        )


def _was_counted_anew(resumed: dict[str, Any], usual: int) -> bool:
    taken = resumed["length"] - resumed["at"]
    has_taken_all = taken == usual if resumed["is_cut"] else taken <= usual
    return bool(resumed["at"] <= usual < resumed["length"] and has_taken_all)
