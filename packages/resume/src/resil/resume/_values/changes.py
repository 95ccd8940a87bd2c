"""Capture all that differs from the baseline, and apply that to the script in a later run."""

from __future__ import annotations

import array
import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from operator import is_
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset

from resil.resume._hints import HINTS
from resil.resume._report import MisfitError
from resil.resume._values.baseline import LONG, Baseline, Node, is_same
from resil.resume._values.decoding import Decoder
from resil.resume._values.encoding import PLAIN_TENSORS, Encoder
from resil.resume._values.feeds import TrackedLoader
from resil.resume._values.kinds import SCALARS, attributes_of, hooks_of
from resil.resume._values.scopes import UNBOUND, Scope, assign

_ALWAYS_SAVED = ("random", "stateful", "loader", "iterator")


class Captured(NamedTuple):
    changes: dict[str, Any]
    uncapturable: list[str]
    not_reconstructible: dict[int, str]


class Changes:
    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._saved_elsewhere: set[int] = set()
        self._weights: dict[int, Node | None] = {}
        self._nodes: list[Node] = []
        self._new_hooks: dict[int, str] = {}
        self._edition = -1
        self._orders: dict[str, tuple[list[Any], Any]] = {}

    def leave_out(self, objects: Iterable[object]) -> None:
        """The Checkpointer has these in its state."""
        self._saved_elsewhere, self._edition = set(map(id, objects)), -1

    def capture(
        self,
        scopes: Sequence[Scope],
        driven: set[int],
        *,
        most_bytes: float = math.inf,
    ) -> Captured:
        """The iterators and tracked loaders whose ids are `driven` are restored by their loops."""
        baseline = self._baseline
        self._review()
        encoder = Encoder(baseline, self._weights, self._saved_elsewhere | driven, most_bytes)
        live = {s.path_of(name): v for s in scopes for name, v in s.live_variables().items()}
        objects, variables = {}, {}
        try:
            for node in self._changed_nodes():
                encoder.path = node.path
                if node.kind != "opaque":
                    objects[node.path] = self._changes_of(node, encoder)
                elif id(node.value) not in driven and (node.has_changed or node.variable in live):
                    encoder.uncapturable.append(f"{node.path} (a {type(node.value).__name__})")
            for path, value in live.items():
                if not is_same(value, baseline.variables.get(path, UNBOUND)):
                    baseline.changed_variables.add(path)
                if path in baseline.changed_variables:
                    encoder.path = path
                    variables[path] = encoder.encode(value)
        except RecursionError:
            encoder.uncapturable.append(f"{encoder.path} (too deeply nested)")
        changes = {"objects": objects, "variables": variables}
        return Captured(
            changes, encoder.uncapturable, encoder.not_reconstructible | self._new_hooks
        )

    def apply(
        self, changes: Any, scopes: Sequence[Scope], decoder: Decoder, *, is_lenient: bool
    ) -> None:
        """Raises MisfitError. If it `is_lenient`, a variable that cannot be made is left out."""
        baseline = self._baseline
        for path, saved in changes["objects"].items():
            decoder.path = path
            if node := baseline.nodes.get(path):
                if node.kind != saved["kind"]:
                    raise MisfitError(f"{node.path} was another kind of object")
                self._apply_to(node, saved, decoder)
            elif saved["kind"] not in _ALWAYS_SAVED:
                raise MisfitError(f"it had {path}, which is gone")
        by_name = {scope.name: (scope, scope.variables()) for scope in scopes}
        for path, saved in changes["variables"].items():
            decoder.path = path
            owner, _, name = path.rpartition(".")
            if owner not in by_name:
                raise MisfitError(f"the loop was inside {owner}, and is not now")
            scope, present = by_name[owner]
            with suppress(MisfitError) if is_lenient else nullcontext():
                if (value := decoder.decode(saved, present.get(name, UNBOUND))) is not UNBOUND:
                    assign(scope.frame, {name: value})
            baseline.changed_variables.add(path)

    def _review(self) -> None:
        if self._edition != self._baseline.edition:
            self._choose_nodes()
        for node in self._nodes:
            node.review()
        self._new_hooks = {
            id(hook): f"{node.path} (a hook)"
            for node in self._baseline.nodes.values()
            for hook in (() if node.hooks is None else hooks_of(node.value))
            if hook not in (node.hooks or ()) and id(hook) not in HINTS.ignored
        }

    def _choose_nodes(self) -> None:
        self._edition, nodes = self._baseline.edition, self._baseline.nodes.values()
        weights = (n for n in nodes if n.kind == "tensor" and id(n.value) in self._saved_elsewhere)
        self._weights = {n.value.data_ptr(): n for n in weights if type(n.value) in PLAIN_TENSORS}
        inert = ("constant", "outside", "tuple")
        self._nodes = [
            node
            for node in nodes
            if node.kind not in inert
            and (id(node.value) not in self._saved_elsewhere or node.attributes)
        ]

    def _changed_nodes(self) -> list[Node]:
        changed = [
            node
            for node in self._nodes
            if node.has_changed
            or node.changed_attributes
            or node.kind in _ALWAYS_SAVED
            or (node.is_unreadable and not isinstance(node.owner, Dataset))
        ]
        loaders = (TrackedLoader.of(node.value) for node in changed if node.kind == "loader")
        in_positions = {id(part) for tracked in loaders if tracked for part in tracked.parts()}
        ours = (
            n
            for n in changed
            if (id(n.owner) not in in_positions or n.kind == "tensor") and not _is_cache(n)
        )
        # An iterator's position must be restored after the state of its loader at rest.
        return sorted(ours, key=lambda node: node.kind == "iterator")

    def _changes_of(self, node: Node, encoder: Encoder) -> dict[str, Any]:
        saved: dict[str, Any] = {"kind": node.kind, "has_changed": node.has_changed}
        if node.kind != "object":
            return saved | {"contents": encoder.contents(node.value, node.kind)}
        if node.changed_attributes:
            now = attributes_of(node.value)
            names = sorted(node.changed_attributes)
            saved["attributes"] = {name: encoder.encode(now[name]) for name in names if name in now}
            saved["gone"] = [name for name in names if name not in now]
        if node.has_changed and isinstance(node.value, dict) and len(node.items) <= LONG:
            saved["keys"] = self._changed_keys(node, encoder)
        elif node.has_changed and (order := self._order_of(node)) is not None:
            saved["order"] = order
        elif node.has_changed:
            saved["items"] = encoder.items(node.value)
        return saved

    def _changed_keys(self, node: Node, encoder: Encoder) -> Any:
        """A dict may hold settings beside its counters."""
        now, then = dict(dict.items(node.value)), node.items
        node.changed_keys.update(k for k in now if not is_same(now[k], then.get(k, UNBOUND)))
        changed = {key: item for key, item in now.items() if key in node.changed_keys}
        return encoder.items(changed), encoder.items([key for key in then if key not in now])

    def _order_of(self, node: Node) -> Any:
        """A list of samples that is shuffled in place is saved as its order alone."""
        now = node.value
        if type(now) is not list or len(now) != len(node.items) or len(now) <= 1:
            return None
        last, order = self._orders.get(node.path, ([], None))
        if len(last) != len(now) or not all(map(is_, last, now)):
            places = {id(item): index for index, item in enumerate(node.items)}
            indices = array.array("q", (places.get(id(item), -1) for item in now))
            is_whole = len(set(indices)) == len(places) and -1 not in indices
            is_shuffled = is_whole and not all(map(is_, now, node.items))
            order = torch.frombuffer(indices, dtype=torch.int64) if is_shuffled else None
            self._orders[node.path] = now.copy(), order
        return order

    def _apply_to(self, node: Node, saved: dict[str, Any], decoder: Decoder) -> None:
        value = node.value
        node.has_changed |= saved["has_changed"]
        decoder.fill(value, node.kind, saved.get("contents"))
        if "attributes" in saved:
            node.changed_attributes |= {*saved["attributes"], *saved["gone"]}
            decoder.fill_attributes(value, saved["attributes"])
            for name in saved["gone"]:
                getattr(value, "__dict__", {}).pop(name, None)
        if "keys" in saved:
            changed, gone = dict(dict.items(value)), list[Any]()
            decoder.fill_items(changed, saved["keys"][0])
            decoder.fill_items(gone, saved["keys"][1])
            node.changed_keys.update(changed)
            for key in dict.keys(value) & gone:
                del value[key]
            for key, item in changed.items():
                value[key] = item
        elif "order" in saved:
            if len(saved["order"]) != len(node.items):
                raise MisfitError(f"{node.path} had {len(saved['order'])} items")
            value[:] = [node.items[index] for index in saved["order"].tolist()]
        elif "items" in saved:
            decoder.fill_items(value, saved["items"])


def _is_cache(node: Node) -> bool:
    """A data set's dict that has filled with samples is one. A dict of labels is not."""
    if not (type(node.value) is dict and not node.items and isinstance(node.owner, Dataset)):
        return False
    return type(next(iter(node.value.values()), None)) not in SCALARS
