"""Persistent workers keep the data set as it was when they started. New ones must see it so too."""

from __future__ import annotations

from typing import Any

import torch

from resil.checkpoint._state.data.reachable import GONE, SCALARS, Generators, Scalars
from resil.checkpoint._state.data.sampler_state import SamplerState
from resil.checkpoint._state.packing import as_bytes, as_tensor, pack, unpack


class WorkerView:
    def __init__(self, loader: Any, sampler_state: SamplerState) -> None:
        self._sampler_state = sampler_state
        self._reachable = Generators({"dataset": loader.dataset, "collate_fn": loader.collate_fn})
        self.known_data = self._reachable.known_data
        self._as_built = self._reachable.scalars(SCALARS)
        self._contents: dict[str, object] = {}
        self._view: Scalars | None = None  # This is what the workers see,
        self._packed_view: torch.Tensor | None = None  # and it is packed only once.

    def state(self) -> dict[str, Any] | None:
        if self._view is None:
            return None
        unseen = _differences(self._reachable.scalars(SCALARS), self._view)
        return {"view": self._packed_view, "unseen": sorted(unseen)}

    def start_workers(self, state: dict[str, Any] | None) -> Scalars:
        """Return what the new workers must put back, to see what those of the saved run saw.

        That is only what the run has changed, so that a setting which was edited still holds.
        """
        self._reachable.search()
        view = self._reachable.scalars(SCALARS)
        earlier: Scalars = {}
        if state:
            saved: Scalars = unpack(as_bytes(state["view"]))
            changed = _differences(view, self._as_built) | set(map(tuple, state["unseen"]))
            for path, name in changed:
                if path in saved and path in view:
                    earlier.setdefault(path, {})[name] = saved[path].get(name, GONE)
        for path, values in earlier.items():
            merged = view[path] | values
            view[path] = {name: value for name, value in merged.items() if value is not GONE}
        self._view, self._packed_view = view, as_tensor(pack(view))
        self._contents = self._sampler_state.data_set_contents()
        return earlier

    def note_other_changes(self) -> None:
        """Only scalars are stored, so a list or a transform cannot be put back."""
        if self._view is None:
            return
        for name, now in self._sampler_state.data_set_contents().items():
            if now != self._contents.get(name):
                self._sampler_state.flaws.note(
                    f"has persistent workers, which do not see that the loop has changed {name}, "
                    "though new ones would. Leave persistent_workers out"
                )


def _differences(now: Scalars, before: Scalars) -> set[tuple[str, str]]:
    """`repr` lets a NaN equal itself."""
    return {
        (path, name)
        for path, values in now.items()
        for name, value in values.items()
        if repr(value) != repr(before.get(path, {}).get(name, GONE))
    }
