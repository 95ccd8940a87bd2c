"""Go on with an epoch on another number of ranks, with the samples that no rank has seen yet.

Ranks take turns at one common order of the samples, so those that they have seen are its start.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from resil.checkpoint._state import generators
from resil.checkpoint._state.data import passes

Order = dict[str, Any]


class EpochResharder:
    def __init__(self, loader: Any) -> None:
        self._batcher, self._shards = loader.batch_sampler, 1
        if hasattr(self._batcher, "split_batches"):  # accelerate deals out whole batches.
            self._shards = 1 if self._batcher.split_batches else self._batcher.num_processes
            self._batcher = self._batcher.batch_sampler
        self._is_dealt_out = self._batcher is not loader.batch_sampler
        self._rest: _Rest | None = None

    def order(self, ranks: int) -> Order | None:
        """Describe this pass's common order, or return None if its sampler is of another kind."""
        sampler, size = self._sampler(), getattr(self._batcher, "batch_size", None)
        replicas = sampler.num_replicas if isinstance(sampler, DistributedSampler) else 1
        if not size or not (self._is_dealt_out or replicas == ranks):
            return None
        step = {"samples_in_a_step": size * replicas * self._shards}
        if self._rest:
            return {**self._rest.order, **step}
        if _is_distributed(sampler):
            seed = sampler.seed + sampler.epoch if sampler.shuffle else None
            return {"size": len(sampler.dataset), "seed": seed, "seen": 0, **step}
        if type(sampler) is SequentialSampler:
            return {"size": len(sampler), "seed": None, "seen": 0, **step}
        is_random = type(sampler) is RandomSampler and not sampler.replacement
        if is_random and len(sampler) == len(sampler.data_source):
            return {"size": len(sampler), "is_own": bool(sampler.generator), "seen": 0, **step}
        return None

    def rest_after(self, state: dict[str, Any], ranks: int) -> Order | None:
        """Return the order of what a saved pass has left, if this loader can take that over."""
        order, ours = state.get("order"), self.order(ranks)
        if not (order and ours and order["size"] == ours["size"]):
            return None
        done = state["done"] * order["samples_in_a_step"]
        base = (state["loader"] or {}).get("base") or {}
        if samples := base.get("samples"):  # The pass may have begun with another batch size.
            done = samples["done"] * order["samples_in_a_step"] // samples["batch_size"]
        rest = {**order, "seen": order["seen"] + done}
        if "seed" not in rest and "generator" not in rest:
            if not (moment := base and passes.decompressed(base["start"]).get("first")):
                return None
            own = (state for path, state in moment["own"].items() if "sampler.generator" in path)
            rest["generator"] = next(own) if order["is_own"] else moment["global"]["torch"]
        return rest

    def has_other_batch_size(self, state: dict[str, Any], ranks: int) -> bool:
        """Whether only `rest_after` can follow such a change. A plain loader needs no help."""
        order, ours = state.get("order"), self.order(ranks)
        if not (self._is_dealt_out and order and ours) or state["is_over"]:
            return False
        return bool(order["samples_in_a_step"] != ours["samples_in_a_step"])

    def narrow_to(self, order: Order | None) -> None:
        """Have the next passes go through only the rest of that order. None undoes this."""
        if order or self._rest:
            sampler = self._sampler()
            self._rest = _Rest(sampler, order) if order else None
            self._batcher.sampler = sampler if self._rest is None else self._rest

    @property
    def rest(self) -> Order | None:
        return self._rest.order if self._rest else None

    def _sampler(self) -> Any:
        return self._rest.sampler if self._rest else getattr(self._batcher, "sampler", None)


class _Rest:
    """It has the whole sampler's length, as scripts count their epochs by `len(loader)`."""

    def __init__(self, sampler: Any, order: Order) -> None:
        self.sampler, self.order = sampler, order

    def __len__(self) -> int:
        return len(self.sampler)

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        whole = _indices(self.order)
        rest, sampler = whole[self.order["seen"] :], self.sampler
        if not isinstance(sampler, DistributedSampler):
            return iter(rest)
        ranks = sampler.num_replicas
        if sampler.drop_last:
            del rest[len(rest) - len(rest) % ranks :]
        else:  # All ranks must make the same number of steps.
            rest += (whole * ranks if len(whole) < ranks else whole)[: -len(rest) % ranks]
        return iter(rest[sampler.rank :: ranks])


def _indices(order: Order) -> list[int]:
    samples, generator = range(order["size"]), torch.Generator()
    if "generator" not in order:
        shuffles = order["seed"] is not None
        return list(DistributedSampler(samples, 1, 0, shuffles, order["seed"] or 0))  # type: ignore[arg-type]
    if order["is_own"]:
        generators.set_state(generator, order["generator"])
        return list(RandomSampler(samples, generator=generator))
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(order["generator"].cpu())
        return list(RandomSampler(samples))


def _is_distributed(sampler: object) -> bool:
    """A subclass of the script's own may order its samples in any way."""
    owner = next((kind for kind in type(sampler).__mro__ if "__iter__" in vars(kind)), object)
    return owner is DistributedSampler or owner.__name__ == "StatefulDistributedSampler"
