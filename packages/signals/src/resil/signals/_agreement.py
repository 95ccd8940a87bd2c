"""The rules by which ranks agree on a stop. No threads and no waiting: see `_negotiator`.

A rank that hears a notice wakes all ranks. Each then *pledges* the number of `should_stop()`
calls that it has answered, and answers no more until the decision is known. The decision is the
highest pledge plus one: the first call that no rank has answered yet. A rank that leaves its
loop pledges too, so nobody waits for it.
"""

from typing import Protocol

from resil.core import ResilError

_ABANDONED = "abandoned:"


class AgreementError(ResilError):
    """The ranks could not agree on a stop, because one of them or the store is gone."""


class Store(Protocol):
    """The part of `torch.distributed.Store` that we use. Each call is atomic."""

    def add(self, key: str, amount: int, /) -> int: ...
    def append(self, key: str, value: str, /) -> None: ...
    def check(self, keys: list[str], /) -> bool: ...
    def compare_set(self, key: str, expected: str, value: str, /) -> bytes: ...
    def get(self, key: str, /) -> bytes: ...
    def multi_set(self, keys: list[str], values: list[str], /) -> None: ...


class Gate:
    """One rank's count of calls, shared without a lock by the loop and the negotiator.

    The loop counts a call before it reads `closed`, and `pledge` sets `closed` before it reads
    the count. So each call is either in the pledge, or waits for the decision.
    """

    def __init__(self) -> None:
        self.calls = 0
        self.closed = False
        self.waiting = False  # the last call counted has not been answered

    def pledge(self) -> int:
        self.closed = True
        unanswered = self.waiting  # read first: once it is set, the count stands still
        return self.calls - unanswered


class Ballot:
    """One rank's part in one agreement. It costs each rank a few store operations, at any size."""

    def __init__(self, store: Store, name: str, rank: int, world_size: int) -> None:
        self._store = store
        self._name = name
        self._rank = rank
        self._world_size = world_size

    @property
    def bell(self) -> str:
        """The key that this rank sleeps on."""
        return f"{self._name}/bell/{self._rank}"

    def wake_all(self) -> None:
        if self._store.add(f"{self._name}/notices", 1) == 1:
            bells = [f"{self._name}/bell/{rank}" for rank in range(self._world_size)]
            self._store.multi_set(bells, ["1"] * len(bells))

    def pledge(self, calls: int) -> None:
        self._store.append(f"{self._name}/pledges", f"{self._rank}={calls} ")
        if self._store.add(f"{self._name}/pledged", 1) == self._world_size:
            self._decide(str(max(self._pledges().values()) + 1))

    def abandon(self) -> None:
        """Give up on the missing ranks. All then fail alike, even one that was only late."""
        missing = sorted(set(range(self._world_size)) - set(self._pledges()))
        self._decide(_ABANDONED + (", ".join(map(str, missing)) or "?"))

    def decision(self) -> int | None:
        """The call at which to stop, once it is known. Raises AgreementError if abandoned."""
        if not self._store.check([f"{self._name}/decision"]):
            return None
        decision = self._store.get(f"{self._name}/decision").decode()
        if decision.startswith(_ABANDONED):
            raise AgreementError(f"rank {decision.removeprefix(_ABANDONED)} did not answer")
        return int(decision)

    def sign_off(self) -> None:
        """This rank needs the store no more."""
        self._store.add(f"{self._name}/signed-off", 1)

    def all_signed_off(self) -> bool:
        return self._store.add(f"{self._name}/signed-off", 0) >= self._world_size

    def _pledges(self) -> dict[int, int]:
        pairs = self._store.get(f"{self._name}/pledges").decode().split()
        return {int(rank): int(calls) for rank, calls in (pair.split("=") for pair in pairs)}

    def _decide(self, decision: str) -> None:
        self._store.compare_set(f"{self._name}/decision", "", decision)  # the first one stands
