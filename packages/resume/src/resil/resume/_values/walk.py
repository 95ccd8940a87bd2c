"""Visit each object of the baseline that the script can still reach, and compare it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset, Sampler

from resil.resume._values import memory
from resil.resume._values.baseline import Baseline
from resil.resume._values.feeds import TrackedLoader
from resil.resume._values.nodes import NO_DIFFERENCE, Difference, Node


@dataclass
class Elsewhere:
    """These are the ids of what is saved and restored by other means."""

    weights: set[int] = field(default_factory=set)  # The Checkpointer has these tensors' values,
    addresses: set[int] = field(default_factory=set)  # which lie here,
    states: set[int] = field(default_factory=set)  # and these optimizers' `state`.
    groups: set[int] = field(default_factory=set)  # It has their groups too, and so has the loop.
    driven: set[int] = field(default_factory=set)  # The running loops move these iterators on.
    attributes: dict[int, set[str]] = field(default_factory=dict)  # A Trainer loads these.
    has_a_trainer: bool = False  # It restores the loaders, and the modules' train and eval modes.


class Walk:
    def __init__(self, baseline: Baseline, elsewhere: Elsewhere) -> None:
        self.baseline, self.elsewhere = baseline, elsewhere
        self.reached: dict[Node, Any] = {}
        self._queue: deque[Node] = deque()
        # In the middle of a pass, a loader's position has the state of its samplers and streams.
        busy = [tracked for tracked in TrackedLoader.everyone if tracked.current]
        self._in_a_pass = {id(part) for tracked in busy for part in tracked.parts()}
        driven = (tracked for tracked in busy if id(tracked) in elsewhere.driven)
        self.driven_parts = {id(part) for tracked in driven for part in tracked.parts()}

    def reach(self, value: Any) -> Node | None:
        node = self.baseline.node_of(value)
        if node and node not in self.reached:
            self.reached[node] = value
            if id(value) not in self.elsewhere.states:
                self._queue.append(node)
        return node

    def __iter__(self) -> Iterator[tuple[Node, Any, Difference]]:
        """It goes on to what is reached in the meantime."""
        while self._queue:
            node = self._queue.popleft()
            value = self.reached[node]
            difference = node.compare(value, self.reach, self.is_weight(node))
            if difference is NO_DIFFERENCE and not (node.has_changed or node.changed_attributes):
                continue
            if self.elsewhere.has_a_trainer and issubclass(node.type, nn.Module):
                difference = difference._replace(attributes=difference.attributes - {"training"})
            if loaded := self.elsewhere.attributes.get(node.id):
                difference = difference._replace(attributes=difference.attributes - loaded)
            if not self.is_left_to_a_loader(node):
                yield node, value, difference

    def is_weight(self, node: Node) -> bool:
        """`model.state_dict()` and `parameter.data` are views of weights, and need no copy."""
        if node.kind != "tensor":
            return False
        if node.id in self.elsewhere.weights:
            return True
        if node.sign.address not in self.elsewhere.addresses:
            return False
        value = self.reached[node]
        is_whole = not value.requires_grad and value._base is None  # noqa: SLF001 - torch has no public way to tell a view
        return is_whole and memory.address_of(value) == node.sign.address

    def is_left_to_a_loader(self, node: Node) -> bool:
        if self.elsewhere.has_a_trainer:
            is_a_part = node.owner and issubclass(node.owner.type, Sampler | IterableDataset)
            if node.kind == "loader" or (node.owner and (is_a_part or node.kind == "random")):
                return node.kind != "tensor"
        return bool(node.owner and node.owner.id in self._in_a_pass and node.kind != "tensor")
