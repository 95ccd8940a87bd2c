"""Follow CUDA graphs. A capture runs the script's code but no kernel, and a replay only kernels.

So resil's hooks do nothing during a capture, where one read from the GPU would spoil it. They
leave their work to each replay.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from resil.core.hooks.after_import import after_import

Action = Callable[[], object]


class Deferred(NamedTuple):
    before_replay: list[Action]
    after_replay: list[Action]


_before_capture: list[Action] = []
_after_training_capture: list[Action] = []
_capturing: list[Deferred] = []  # It has one item while a capture is under way.
_captured: WeakKeyDictionary[object, Deferred] = WeakKeyDictionary()


def current_capture() -> Deferred | None:
    """Return the lists to which a hook adds its work, or None if nothing is being captured."""
    return _capturing[0] if _capturing else None


def has_graphs() -> bool:
    return bool(_captured)


def has_training_graphs() -> bool:
    """Whether some graph has a backward pass or an optimizer's step in it."""
    return any(deferred.after_replay for deferred in _captured.values())


def before_each_capture(action: Action) -> Callable[[], None]:
    """Return a function that ends it."""
    _before_capture.append(action)
    return lambda: _before_capture.remove(action)


def after_each_training_capture(action: Action) -> None:
    """That is one with a backward pass or an optimizer's step in it."""
    _after_training_capture.append(action)


@functools.cache
def follow_graphs() -> None:
    after_import("torch.cuda.graphs", _wrap)


def _wrap(module: Any) -> None:
    kind = module.CUDAGraph
    plain_begin, plain_end, plain_replay = kind.capture_begin, kind.capture_end, kind.replay

    @functools.wraps(plain_begin)
    def capture_begin(graph: object, *args: Any, **kwargs: Any) -> None:
        for action in tuple(_before_capture):
            action()
        plain_begin(graph, *args, **kwargs)
        _captured[graph] = Deferred([], [])
        _capturing[:] = [_captured[graph]]

    @functools.wraps(plain_end)
    def capture_end(graph: object) -> None:
        _capturing.clear()
        plain_end(graph)
        if graph in _captured and _captured[graph].after_replay:
            for action in _after_training_capture:
                action()

    @functools.wraps(plain_replay)
    def replay(graph: object) -> None:
        before, after = _captured.get(graph, ((), ()))
        for action in before:
            action()
        plain_replay(graph)
        for action in after:
            action()

    kind.capture_begin, kind.capture_end, kind.replay = capture_begin, capture_end, replay
