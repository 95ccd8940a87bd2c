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
        self.stored: torch.Tensor | None = None  # These scalars are what the workers see.

    def start_workers(self, stored: torch.Tensor | None) -> Scalars:
        """Return what the new workers must put back, to see what those of the saved run saw.

        That is only what the run has changed, so that a setting which was edited still holds.
        """
        self._reachable.search()
        view = self._reachable.scalars(SCALARS)
        saved: Scalars = {} if stored is None else unpack(as_bytes(stored))
        earlier: Scalars = {}
        for path in saved.keys() & view.keys():
            built, now = self._as_built.get(path, {}), view[path]
            changed = [name for name in now if repr(now[name]) != repr(built.get(name, GONE))]
            if changed:
                earlier[path] = {name: saved[path].get(name, GONE) for name in changed}
                merged = now | earlier[path]
                view[path] = {name: value for name, value in merged.items() if value is not GONE}
        self.stored = as_tensor(pack(view))
        self._contents = self._sampler_state.data_set_contents()
        return earlier

    def note_other_changes(self) -> None:
        """Only scalars are stored, so a list or a transform cannot be put back."""
        for name, now in self._sampler_state.data_set_contents().items():
            if now != self._contents.get(name):
                self._sampler_state.flaws.note(
                    f"has persistent workers, which do not see that the loop has changed {name}, "
                    "though new ones would. Leave persistent_workers out"
                )
