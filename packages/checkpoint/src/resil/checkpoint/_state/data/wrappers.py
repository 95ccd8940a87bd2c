"""What resil knows of other libraries' loaders. tests/exactness/ pins their internals."""

from __future__ import annotations

import sys
from inspect import isgeneratorfunction
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from resil.checkpoint._state.data.reachable import Generators


class Wrapper(NamedTuple):
    base: str  # This attribute holds the DataLoader,
    counter: str  # and this one counts the passes, for the sampler's `set_epoch`.
    keeps_batches: bool  # Each of its batches is one of the DataLoader's.
    loads_ahead: bool


ACCELERATE_SHARD = Wrapper("base_dataloader", "iteration", True, True)
_WRAPPERS = {
    "DataLoaderShard": ACCELERATE_SHARD,
    "DataLoaderDispatcher": Wrapper("base_dataloader", "iteration", False, True),
    "_FabricDataLoader": Wrapper("_dataloader", "_num_iter_calls", True, False),
}


def kind_of(loader: Any) -> Wrapper | None:
    return _WRAPPERS.get(type(loader).__name__)


def is_loader(value: object) -> bool:
    return isinstance(value, DataLoader) or kind_of(value) is not None


def base_of(loader: Any) -> Any:
    return getattr(loader, wrapper.base) if (wrapper := kind_of(loader)) else loader


def keeps_batches(loader: Any) -> bool:
    wrapper, is_plain = kind_of(loader), type(base_of(loader)).__iter__ is DataLoader.__iter__
    return bool(wrapper and wrapper.keeps_batches and is_plain) and not vars(loader).get(
        "skip_batches"
    )


def count_of(loader: Any) -> int | None:
    return getattr(loader, wrapper.counter) if (wrapper := kind_of(loader)) else None


def set_count(loader: Any, count: int | None) -> None:
    if (wrapper := kind_of(loader)) and count is not None:
        setattr(loader, wrapper.counter, count)


def is_torchdata(loader: Any) -> bool:
    module = sys.modules.get("torchdata.stateful_dataloader")
    return module is not None and issubclass(type(loader), module.StatefulDataLoader)


def drop_early_iterator(loader: Any) -> None:
    """accelerate asks a new StatefulDataLoader for its state, which begins its first pass."""
    if is_torchdata(loader):
        loader.load_state_dict({})


def lacks_a_whole_state(stream: Any) -> bool:
    """torchdata would skip the first batches of such a stream with none of a replay's checks."""
    is_generator = isinstance(stream, IterableDataset) and isgeneratorfunction(stream.__iter__)
    return (is_generator and not hasattr(stream, "state_dict")) or _has_shuffle_buffer(stream)


def _has_shuffle_buffer(stream: Any) -> bool:
    """The state of a `datasets` stream leaves out the samples that wait in its buffer."""
    if type(stream).__name__ == "BufferShuffledExamplesIterable":
        return True
    found = getattr(stream, "__dict__", {})
    inner = [found.get("_ex_iterable"), found.get("ex_iterable"), *found.get("ex_iterables", ())]
    return any(_has_shuffle_buffer(source) for source in inner if source is not None)


def forget_restored_starts(reachable: Generators) -> bool:
    """A `datasets` stream begins each pass at the state it was given, until its epoch changes.

    Return whether there is such a stream.
    """
    name = "_starting_state_dict"
    found = reachable.scalars((dict, type(None)))
    streams = {path: {name: None} for path in found if name in found[path]}
    reachable.set_scalars(streams)
    return bool(streams)


def has_own_state(loader: Any) -> bool:
    """A loader with resume code of its own, such as litdata's, knows its data best."""
    is_known = kind_of(loader) or is_torchdata(loader)
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict") and not is_known
