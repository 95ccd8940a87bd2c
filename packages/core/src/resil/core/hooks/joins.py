"""Tell whether the script is inside torch's `Join`, where some ranks make more steps than others.

A rank that has run out of inputs there only answers the collectives that `Join` knows of. It would
never come to one of resil's, and the other ranks would wait for it for ever.
"""

import functools
from collections.abc import Callable
from typing import Any

from resil.core.hooks.after_import import after_import
from resil.core.ipc.remarks import log_once

open_joins: list[object] = []
after_each_join: list[Callable[[], None]] = []  # All ranks are together again for these.


@functools.cache
def say_what_a_join_means() -> None:
    log_once(
        "inside Join, ranks may make different numbers of steps, so the state is kept only outside "
        "it. A fault or a notice goes back that far; enter Join once for each epoch"
    )


@functools.cache
def watch_joins() -> None:
    after_import("torch.distributed.algorithms.join", _patch)


def _patch(module: Any) -> None:
    enter, leave = module.Join.__enter__, module.Join.__exit__

    @functools.wraps(enter)
    def entering(join: Any) -> Any:
        if join._enable:  # noqa: SLF001 - torch has no public way to ask
            open_joins.append(join)
        return enter(join)

    @functools.wraps(leave)
    def leaving(join: Any, *error: Any) -> Any:
        try:
            return leave(join, *error)
        finally:
            if join in open_joins:
                open_joins.remove(join)
                for callback in after_each_join:
                    callback()

    module.Join.__enter__, module.Join.__exit__ = entering, leaving
