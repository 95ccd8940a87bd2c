"""Some links and constants hold values that no attribute shows, as an image holds its pixels."""

from __future__ import annotations

import mmap
import re
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import xxhash

from resil.resume._hints import HINTS
from resil.resume._values import links
from resil.resume._values.definitions import module_of, qualified

_DRAWS = re.compile(r"random|rand(n|int|perm|n?_like)?")


class Hidden(NamedTuple):
    read: Callable[[Any], bytes | None]  # It returns None if this one object has no such values.
    write: Callable[[Any, bytes], object] | None  # Without this, a change can only be named.
    doubt: str = ""  # If it may well not matter, it is named in these words, and not refused.


def _read_image(image: Any) -> bytes | None:
    try:
        return bytes(image.tobytes()) + bytes(image.getpalette() or ())
    except ValueError:  # It has been closed.
        return None


def _write_image(image: Any, data: bytes) -> None:
    size = len(image.tobytes())
    image.frombytes(data[:size])
    if palette := data[size:]:
        image.putpalette(palette)


def _read_map(memory: mmap.mmap) -> bytes | None:
    if memory.closed or memoryview(memory).readonly:
        return None
    try:
        memory.size()
    except OSError:  # No file is behind it.
        return memory[:]
    return None


def _count_changes(database: Any) -> bytes | None:
    try:
        cursor = database.cursor()
        cursor.row_factory = None
        _, _, file = cursor.execute("PRAGMA database_list").fetchone()
    except sys.modules["sqlite3"].ProgrammingError:  # It is closed, or is another thread's.
        return None
    return None if file else b"%d" % database.total_changes


def _read_hdf5(part: Any) -> bytes | None:
    if not part.id.valid or (file := part.file).driver != "core" or file.mode == "r":
        return None
    file.flush()
    return bytes(file.id.get_file_image())


def _count_draws(cache: Any) -> bytes | None:
    """Any other function gives the same result again, so its cache may as well be empty."""
    names = getattr(getattr(cache.__wrapped__, "__code__", None), "co_names", ())
    has_a_seed = any(re.search("seed|Random|default_rng", name) for name in names)
    is_bounded = cache.cache_info().maxsize is not None  # An unbounded one is saved as a dict.
    if is_bounded and any(map(_DRAWS.fullmatch, names)) and not has_a_seed:
        return b"%d" % cache.cache_info().misses
    return None


class _CountedGet:
    """What the script takes from a queue depends on how far its other end has come."""

    def __init__(self, get: Callable[..., Any]) -> None:
        self._get, self.count = get, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        item = self._get(*args, **kwargs)
        self.count += threading.current_thread() is threading.main_thread()
        return item


def _count_items_taken(queue: Any) -> bytes | None:
    if module_of(type(queue)) == "queue" and not links.is_link(queue):
        return None  # No other thread uses it, so it is saved as any object is.
    if not isinstance(queue.get, _CountedGet):
        queue.get = _CountedGet(queue.get)
    return b"%d" % queue.get.count if queue.get.count else None


def _count_results_taken(results: Any) -> bytes:
    with results._cond:  # noqa: SLF001 - a pool has no public way to tell
        return b"%d" % (results._index - len(results._items))  # noqa: SLF001


_OF_A_FEED = (
    "how far {} has come, as another thread or process fills it. If the steps depend on that, a "
    "resume will be refused; a DataLoader with workers resumes exactly"
)
_QUEUE = Hidden(_count_items_taken, None, _OF_A_FEED)
_RESULTS = Hidden(_count_results_taken, None, _OF_A_FEED)
_RESULT = Hidden(lambda _: b"", None, _OF_A_FEED)
_BY_CLASS = {
    "PIL.Image.Image": Hidden(_read_image, _write_image),
    "mmap.mmap": Hidden(_read_map, lambda memory, data: memory.__setitem__(slice(None), data)),
    "multiprocessing.synchronize.Event": Hidden(
        lambda event: b"set" if event.is_set() else b"",
        lambda event, data: event.set() if data else event.clear(),
    ),
    "queue.Queue": _QUEUE,
    "multiprocessing.queues.Queue": _QUEUE,
    "multiprocessing.queues.JoinableQueue": _QUEUE,
    "multiprocessing.queues.SimpleQueue": _QUEUE,
    "multiprocessing.pool.IMapIterator": _RESULTS,
    "multiprocessing.pool.IMapUnorderedIterator": _RESULTS,
    "multiprocessing.pool.ApplyResult": _RESULT,
    "multiprocessing.pool.MapResult": _RESULT,
    "concurrent.futures._base.Future": _RESULT,
    "sqlite3.Connection": Hidden(_count_changes, None),
    "h5py._hl.files.File": Hidden(_read_hdf5, None),
    "h5py._hl.group.Group": Hidden(_read_hdf5, None),
    "h5py._hl.dataset.Dataset": Hidden(_read_hdf5, None),
    "functools._lru_cache_wrapper": Hidden(_count_draws, None),
}


def of_class(kind: type) -> Hidden | None:
    """A subclass does not count. Those of an image read a file, and only once they are used."""
    return _BY_CLASS.get(".".join(qualified(kind)))


def sign_of(value: Any) -> int | None:
    """Return what differs once the values have changed."""
    hidden = of_class(type(value))
    data = hidden.read(value) if hidden and id(value) not in HINTS.ignored else None
    return None if data is None else xxhash.xxh3_64_intdigest(data)
