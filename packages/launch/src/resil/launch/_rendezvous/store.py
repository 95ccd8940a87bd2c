"""What the nodes need of a rendezvous store: numbered decisions, inboxes and heartbeats."""

from typing import Protocol

from resil.core import ResilError


class StoreError(ResilError):
    """A call to the store has failed, but it may work later."""


class StoreGoneError(ResilError):
    """The store cannot be used, and trying again will not help."""


class Store(Protocol):
    """A connection for one thread. Any call can raise either of the errors above."""

    def clone(self) -> "Store": ...

    def close(self) -> None: ...

    def publish(self, number: int, text: str) -> bool:
        """Store a decision. Return False if another already has that number."""

    def newest(self) -> int:
        """Return the highest number so far, or 0 if there is no decision."""

    def read(self, number: int) -> str | None:
        """Wait for a decision. Return None if it has not come after a while."""

    def post(self, inbox: str, sender: str, text: str) -> None:
        """Leave a node report. It may replace what the sender posted before."""

    def collect(self, inbox: str) -> list[str]:
        """Wait for new node reports. The list is empty if none has come after a while."""

    def beat(self, node: str) -> None: ...

    def leave(self, node: str) -> None:
        """Make the node count as silent from now on."""

    def silent(self, nodes: list[str]) -> list[str]:
        """Return the nodes whose last beat is certainly older than the limit."""
