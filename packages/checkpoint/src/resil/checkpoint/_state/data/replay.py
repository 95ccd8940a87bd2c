"""Get back into a pass that cannot be skipped by index, by loading its batches again."""

from __future__ import annotations

import dataclasses
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from resil.checkpoint._errors import CheckpointError
from resil.checkpoint._state import generators
from resil.checkpoint._state.data.passes import FEWER_BATCHES
from resil.checkpoint._state.data.sampler_state import SamplerState, digest_of
from resil.core.distributed import has_process_group
from resil.timers import heartbeat

_BAR_DELAY_S = 1.0
_BATCHES_COMPARED = 16


class Replay:
    def __init__(
        self,
        saved: dict[str, Any],
        begin: Callable[[], tuple[Iterator[Any], Any]],
        sampler_state: SamplerState,
    ) -> None:
        """`begin` starts the saved pass, and returns its batches and its progress."""
        self._saved, self._begin, self._sampler_state = saved, begin, sampler_state
        self._at_the_save = saved["before_last"] or generators.global_states()
        self._shared: list[str] = []  # The stream and the loop have both drawn from these.

    def rest(self, *, is_in_process: bool) -> Iterator[Any]:
        """Return the batches that are left. It `is_in_process` for a stream with no workers."""
        if not is_in_process:
            return self._run()
        undo = self._sampler_state.remember_attributes()
        rest = self._run()
        if not self._shared:
            return rest
        # A replay lacks what the loop drew between the batches. That does no harm if the stream
        # only augments with its draws, and a second replay with other draws shows whether it does.
        shared, outcome = self._shared, self._next_digests(rest)
        undo()
        if self._next_digests(self._run(with_other_draws=True)) != outcome:
            self._sampler_state.flaws.refuse(
                f"has a stream that shuffles with {shared[0]}'s global generator, which the loop "
                "draws from too, so this epoch would repeat some samples and leave out others. "
                "Give the stream a generator of its own"
            )
        undo()
        return self._run()

    def _run(self, *, with_other_draws: bool = False) -> Iterator[Any]:
        saved = self._saved
        wanted = saved["done"] + saved["unused"]
        after_first, before_last = self._at_the_save, None
        (batches, progress), unused = self._begin(), deque[Any](maxlen=saved["unused"])
        is_quiet = has_process_group() and torch.distributed.get_rank() > 0
        bar: Any = {"delay": _BAR_DELAY_S, "unit": "batch", "disable": is_quiet}
        for batch in tqdm(islice(batches, wanted), "replaying the data", wanted, **bar):
            unused.append(batch)
            heartbeat()
            if progress.done == 1:
                after_first = generators.global_states()
            if with_other_draws and progress.done < wanted:
                _seed(self._shared, progress.done)
            if progress.done == wanted - 1 and saved["before_last"]:
                before_last = generators.global_states()
                generators.set_global_states(saved["before_last"])
        if progress.done < wanted and not with_other_draws:
            raise CheckpointError(FEWER_BATCHES)
        if progress.first_digest != saved["first_digest"]:
            self._sampler_state.flaws.refuse(
                "gives other batches than in the saved run, so this epoch would repeat some "
                "samples and leave out others. Seed all that it draws"
            )
        elif not self._shared:
            last = before_last or generators.global_states()
            self._shared = [
                name
                for name in sorted(after_first.keys() & last.keys() & self._at_the_save.keys())
                if digest_of(last[name]) != digest_of(after_first[name])
                and digest_of(last[name]) != digest_of(self._at_the_save[name])
            ]
        return chain(unused, batches)

    def _next_digests(self, rest: Iterator[Any]) -> list[object]:
        generators.set_global_states(self._at_the_save)
        digests = (digest_of(_as_plain_values(batch)) for batch in islice(rest, _BATCHES_COMPARED))
        # A batch that cannot be read shows nothing, so it must not count as the same.
        return [object() if digest is None else digest for digest in digests]


def _as_plain_values(batch: object) -> object:
    if isinstance(batch, Mapping):
        return list(map(_as_plain_values, batch.values()))
    if isinstance(batch, list | tuple):
        return list(map(_as_plain_values, batch))
    is_record = dataclasses.is_dataclass(batch) and hasattr(batch, "__dict__")
    return _as_plain_values(vars(batch)) if is_record else batch


def _seed(names: list[str], seed: int) -> None:
    seeders: dict[str, Callable[[int], object]] = {
        "python": random.seed,
        "numpy": np.random.seed,
        "torch": torch.default_generator.manual_seed,
        "cuda": torch.cuda.manual_seed,
    }
    for name in names:
        seeders[name](seed)
