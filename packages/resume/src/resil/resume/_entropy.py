"""Give a script that sets no seed the same random numbers at each start of one run."""

from __future__ import annotations

import functools
import hashlib
import os
import random
import sys
import threading
from collections import Counter
from typing import Any

from resil.core.hooks.after_import import after_import
from resil.resume._source.modules import own_modules

draws: Counter[str] = Counter()  # Each module has asked for a seed so often.


def seed_generators(seed: int) -> None:
    """Seed the global generators, and those that the script makes or reseeds without a seed."""
    random.seed(seed)
    source = _Source(seed)
    _seed_pythons(source)
    after_import("numpy.random", lambda module: _seed_numpys(module, source))
    after_import("torch", lambda torch: _seed_torchs(torch, source))


class _Source:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.is_forked = False
        os.register_at_fork(after_in_child=self._note_fork)

    def draw(self, bits: int, module: str) -> int | None:
        """Return None in a loader's workers and in other threads, which must not repeat a seed."""
        is_a_worker = "multiprocessing" in sys.modules and (
            sys.modules["multiprocessing"].parent_process() is not None
        )
        if (
            is_a_worker
            or self.is_forked
            or threading.current_thread() is not threading.main_thread()
        ):
            return None
        draws[module] += 1
        digest = hashlib.shake_128(repr((self.seed, module, draws[module])).encode())
        return int.from_bytes(digest.digest(bits // 8), "little")

    def _note_fork(self) -> None:
        self.is_forked = True


def adopt_this_process() -> None:
    """A warm restart's worker is a fork, and is the script's main process all the same."""
    for source in _sources:
        source.is_forked = False


_sources: list[_Source] = []


def _caller() -> str:
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") == "random":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _seed_pythons(source: _Source) -> None:
    _sources.append(source)
    plain = random.Random.seed

    @functools.wraps(plain)
    def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
        # A library's generator stays random, as that of `tempfile` must.
        if a is None and (module := _caller()) in own_modules:
            a = source.draw(128, module)
        plain(generator, a, version)

    random.Random.seed = seed  # type: ignore[method-assign,assignment]
    random.seed = random.seed.__self__.seed  # type: ignore[attr-defined]


def _seed_numpys(numpy_random: Any, source: _Source) -> None:
    """Every generator of numpy's gets its entropy from this one function."""
    numpy_random.seed(source.seed)
    plain = numpy_random.bit_generator.randbits
    numpy_random.bit_generator.randbits = lambda bits: source.draw(bits, _caller()) or plain(bits)


def _seed_torchs(torch: Any, source: _Source) -> None:
    torch.manual_seed(source.seed)
    plain = torch.seed

    @functools.wraps(plain)
    def seed() -> int:
        number = source.draw(56, _caller())
        return int(plain() if number is None else torch.manual_seed(number).initial_seed())

    torch.seed = torch.random.seed = seed
