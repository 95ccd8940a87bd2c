"""How much protection a run asks for."""

from __future__ import annotations

import os
from typing import NamedTuple

from resil.core import UsageError
from resil.core.hooks.finite import ACTIONS, Action
from resil.core.storage.resumable import ResumePlan

SNAPSHOT_AT_VARIABLE = "RESIL_SNAPSHOT_AT"
DEFAULT_OVERHEAD = 0.05
DEFAULT_SAVE_EVERY_S = 600.0


class Protection(NamedTuple):
    overhead: float = DEFAULT_OVERHEAD
    nonfinite: Action | None = None
    save_every_s: float | None = None  # With None, the adapter says when to save.
    keep: int = 2  # The second is for the case that the newest is damaged.
    timeout_s: float = 1800.0

    def checked(self) -> Protection:
        overhead, nonfinite = self.overhead, self.nonfinite
        if not isinstance(overhead, int | float) or not 0 <= overhead <= 1:
            raise UsageError(f"overhead is a share from 0 to 1, as in 0.05, not {overhead!r}")
        if nonfinite not in (None, *ACTIONS):
            raise UsageError(f"nonfinite must be 'warn', 'stop' or 'rollback', not {nonfinite!r}")
        if not isinstance(self.keep, int) or self.keep < 1:
            raise UsageError(f"keep must be a whole number from 1 up, not {self.keep!r}")
        if self.save_every_s == 0:
            raise UsageError("save_every must be above 0, or left out")
        if not self.timeout_s:
            raise UsageError("timeout must be above 0")
        return self

    def under(self, plan: ResumePlan | None) -> Protection:
        """What is typed on the command line of `--auto-resume` counts before the script's own."""
        if not plan:
            return self
        return self._replace(
            overhead=self.overhead if plan.overhead is None else plan.overhead,
            save_every_s=plan.save_every_s or self.save_every_s or DEFAULT_SAVE_EVERY_S,
        )


def chosen_snapshot_steps() -> frozenset[int]:
    """Tests and drills can ask for snapshots at these steps, besides those of the pace."""
    text = os.environ.get(SNAPSHOT_AT_VARIABLE, "")
    try:
        return frozenset(map(int, text.replace(",", " ").split()))
    except ValueError:
        raise UsageError(f"{SNAPSHOT_AT_VARIABLE} takes steps, as in 5,9, not {text!r}") from None
