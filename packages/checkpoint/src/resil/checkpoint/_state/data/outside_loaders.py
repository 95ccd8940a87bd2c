"""Loaders with persistent workers that are not in the state, such as a validation's.

Such a loader draws a seed from the global generator when its workers start, and never again. A
resumed run would draw it once more, and so shift all later random numbers.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from resil.checkpoint._state.data import wrappers
from resil.checkpoint._state.data.instances import instances_of
from resil.checkpoint._state.data.iterators import has_workers_waiting, is_overridden, start_workers
from resil.checkpoint._state.flaws import Flaws


class OutsideLoaders:
    """They have no names, so they are known by their settings."""

    def __init__(self) -> None:
        self._found: dict[str, weakref.WeakSet[Any]] = defaultdict(weakref.WeakSet)
        self._to_start: list[str] = []
        self._flaws = Flaws("a loader that is not in the Checkpointer's state")

    def state(self) -> dict[str, Any]:
        started = list(self._to_start)
        for label, loaders in self._found.items():
            if any(are_started := list(map(has_workers_waiting, loaders))):
                started.append(label)
                if not all(are_started):
                    self._flaws.note(
                        f"has persistent workers, and is one of several with {label}. Put it in "
                        "the state"
                    )
        return {"started": started, "flaws": self._flaws.to_save(is_in_mid_pass=False)}

    def restore(self, state: dict[str, Any] | None) -> None:
        self._flaws.refuse_saved(state["flaws"] if state else ())
        self._to_start = state["started"] if state else []
        if self._to_start:
            self.search()

    def search(self) -> None:
        """Call this again at the first update, as the script may make a loader after `restore`."""
        for loader in map(wrappers.base_of, instances_of(DataLoader)):
            if loader.persistent_workers and loader.generator is None and not is_overridden(loader):
                self._found[_label_of(loader)].add(loader)
        for label in self._found.keys() & self._to_start:
            for loader in self._found[label]:
                start_workers(loader)
        self._to_start = [label for label in self._to_start if label not in self._found]


def _label_of(loader: Any) -> str:
    dataset = loader.dataset
    has_length = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    samples = f" of {len(dataset):,} samples" if has_length else ""
    return f"a {type(dataset).__name__}{samples} and a batch size of {loader.batch_size}"
