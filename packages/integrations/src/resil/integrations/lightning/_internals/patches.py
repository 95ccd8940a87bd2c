"""Replace methods of single objects for a while."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._undo = ExitStack()

    def restore(self) -> None:
        self._undo.close()

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a method by `wrapper`, which gets the original method before the arguments."""
        original = getattr(owner, name)
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, original)
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, partial(wrapper, original))

    def wrap_once(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        def once(original: Any, *args: Any, **kwargs: Any) -> Any:
            setattr(owner, name, original)
            return wrapper(original, *args, **kwargs)

        self.wrap(owner, name, once)
