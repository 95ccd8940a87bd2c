"""The state of the callbacks that export theirs, such as `EarlyStoppingCallback`.

The Trainer restores it only on request. It then makes new callbacks, which the script does not
hold, and which have the old arguments. So this writes into the script's own.
"""

from __future__ import annotations

import copy
import json
from collections import defaultdict
from typing import Any

from transformers import EarlyStoppingCallback
from transformers.trainer_callback import ExportableState


class CallbackStates:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._first_arguments = {
            name: [copy.deepcopy(callback.state().get("args", {})) for callback in callbacks]
            for name, callbacks in self._by_class().items()
        }

    @property
    def has_early_stopping(self) -> bool:
        callbacks = self._trainer.callback_handler.callbacks
        return any(isinstance(callback, EarlyStoppingCallback) for callback in callbacks)

    def read(self) -> str:
        """Return JSON, in the form of the Trainer's own `stateful_callbacks`."""
        states = defaultdict(list)
        for name, callbacks in self._by_class().items():
            for callback, first in zip(
                callbacks, self._first_arguments.get(name, ()), strict=False
            ):
                state = callback.state()
                # An argument is state only if training has changed it. The user may edit the rest.
                arguments = state.get("args", {}).items()
                changed = {key: value for key, value in arguments if value != first.get(key)}
                states[name].append({"attributes": changed | state.get("attributes", {})})
        return json.dumps(states)

    def write(self, saved: str | None) -> None:
        """A state that resil has not recorded comes from the Trainer's own record."""
        states = json.loads(saved) if saved else self._trainer.state.stateful_callbacks
        for name, callbacks in self._by_class().items():
            found = states.get(name, [])
            # The Trainer has a list only for several of one class, and adds to it at each save.
            newest = found[-len(callbacks) :] if isinstance(found, list) else [found]
            for callback, state in zip(callbacks, newest, strict=False):
                for attribute, value in state.get("attributes", {}).items():
                    setattr(callback, attribute, value)

    def _by_class(self) -> dict[str, list[Any]]:
        found = defaultdict(list)
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                found[type(callback).__name__].append(callback)
        return found
