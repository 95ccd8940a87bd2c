"""The little that the nodes need of a store."""

from collections.abc import Collection
from typing import Protocol

from resil.core import ResilError


class StoreError(ResilError):
    """It may work later."""


class StoreGoneError(ResilError):
    """It will not."""


class Store(Protocol):
    """One connection, for one thread. Both errors above can come from any call."""

    def clone(self) -> "Store": ...

    def close(self) -> None: ...

    def publish(self, number: int, text: str) -> bool:
        """False if another text has that number."""

    def newest(self) -> int:
        """The highest number so far; 0 if there is none."""

    def read(self, number: int) -> str | None:
        """Waits for it. None if it has not come for a while."""

    def post(self, inbox: str, sender: str, text: str) -> None:
        """It may replace what the sender posted before."""

    def collect(self, inbox: str) -> list[str]:
        """What is new. Waits for some, and is empty if none has come for a while."""

    def beat(self, node: str) -> None: ...

    def leave(self, node: str) -> None:
        """It is silent from now on."""

    def silent(self, nodes: Collection[str]) -> list[str]:
        """Those whose last beat is older than the store's limit, for certain."""
