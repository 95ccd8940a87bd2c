"""The rules by which ranks agree on a stop. See docs/design/agreed-stop.md.

A rank that gets a notice wakes all ranks. Each then reports how many `should_stop()` calls it has
answered, and answers no more until the decision is known. The decision is the highest count plus
one, which is the first call that no rank has answered yet. A rank that leaves its loop reports
too, so that nobody waits for it. The threads that carry this out are in `_negotiator`.
"""

from typing import Protocol

from resil.core import ResilError

_ABANDONED = "abandoned:"


class AgreementError(ResilError):
    """The ranks could not agree on a stop, because one of them or the store is gone."""


class Store(Protocol):
    """The part of `torch.distributed.Store` that an agreement uses. Each call is atomic."""

    def add(self, key: str, amount: int, /) -> int: ...
    def append(self, key: str, value: str, /) -> None: ...
    def check(self, keys: list[str], /) -> bool: ...
    def compare_set(self, key: str, expected: str, value: str, /) -> bytes: ...
    def get(self, key: str, /) -> bytes: ...
    def multi_set(self, keys: list[str], values: list[str], /) -> None: ...


class Gate:
    """One rank's count of calls, shared without a lock by the loop and the negotiator.

    The loop counts a call before it reads `closed`, and `close` sets `closed` before it reads
    the count. So each call is either in the reported count, or waits for the decision.
    """

    def __init__(self) -> None:
        self.calls = 0
        self.closed = False
        self.waiting = False  # This is True once a counted call has had to wait for its answer.

    def close(self) -> int:
        """Make later calls wait for the decision, and return how many have been answered."""
        self.closed = True
        unanswered = self.waiting  # Read this first: once it is set, the count stands still.
        return self.calls - unanswered


class Agreement:
    """One rank's part in one agreement. It costs each rank a few store operations, at any size."""

    def __init__(self, store: Store, name: str, rank: int, world_size: int) -> None:
        self._store = store
        self._name = name
        self._rank = rank
        self._world_size = world_size
        self.wake_key = f"{name}/bell/{rank}"  # This rank sleeps until the key is set.

    def wake_all(self) -> None:
        if self._store.add(f"{self._name}/notices", 1) == 1:
            keys = [f"{self._name}/bell/{rank}" for rank in range(self._world_size)]
            self._store.multi_set(keys, ["1"] * len(keys))

    def report(self, calls: int) -> None:
        self._store.append(f"{self._name}/pledges", f"{self._rank}={calls} ")
        if self._store.add(f"{self._name}/pledged", 1) == self._world_size:
            self._decide(str(max(self._counts().values()) + 1))

    def abandon(self) -> None:
        """Give up on the missing ranks. All ranks then fail alike, even one that was only late."""
        missing = sorted(set(range(self._world_size)) - set(self._counts()))
        self._decide(_ABANDONED + (", ".join(map(str, missing)) or "?"))

    def decision(self) -> int | None:
        """Return the call at which to stop, or None so far. Raises AgreementError if abandoned."""
        if not self._store.check([f"{self._name}/decision"]):
            return None
        decision = self._store.get(f"{self._name}/decision").decode()
        if decision.startswith(_ABANDONED):
            raise AgreementError(f"rank {decision.removeprefix(_ABANDONED)} did not answer")
        return int(decision)

    def sign_off(self) -> None:
        """Tell rank 0 that this rank no longer needs the store."""
        self._store.add(f"{self._name}/signed-off", 1)

    def all_signed_off(self) -> bool:
        return self._store.add(f"{self._name}/signed-off", 0) >= self._world_size

    def _counts(self) -> dict[int, int]:
        pairs = self._store.get(f"{self._name}/pledges").decode().split()
        return {int(rank): int(calls) for rank, calls in (pair.split("=") for pair in pairs)}

    def _decide(self, decision: str) -> None:
        self._store.compare_set(f"{self._name}/decision", "", decision)  # The first one stands.
