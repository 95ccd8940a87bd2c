"""Apply the changes that an earlier start has captured to the objects that this one has built."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from resil.core.text import is_library
from resil.resume._report import MisfitError
from resil.resume._values import hidden, memory, tensors
from resil.resume._values.attributes import (
    dict_class,
    has_items,
    items_of,
    keys_of,
    remove_attribute,
    set_attribute,
)
from resil.resume._values.baseline import Baseline, live_variables_in, other_roots
from resil.resume._values.changes import ALWAYS_SAVED
from resil.resume._values.decoding import Decoder
from resil.resume._values.feeds import Pass
from resil.resume._values.kinds import has_state
from resil.resume._values.nodes import Difference, Node, is_same
from resil.resume._values.scopes import UNBOUND, Scope, assign
from resil.resume._values.walk import Walk

Json = dict[str, Any]


class Restorer:
    """Its methods raise MisfitError."""

    def __init__(self, baseline: Baseline, decoder: Decoder) -> None:
        self._baseline, self.decoder = baseline, decoder

    def apply(
        self, changes: Json, scopes: Sequence[Scope], *, moves_iterators: bool, is_lenient: bool
    ) -> None:
        """If it `is_lenient`, a variable that cannot be made is left out."""
        self.decoder.begin(changes, moves_iterators=moves_iterators, is_lenient=is_lenient)
        for name in changes.get("modules", ()):
            self._import(name)
        objects = self._nodes_in(changes)
        # Views need their tensors' memory, and iterators need their loaders' state at rest.
        for node, saved in objects:
            self.decoder.path = node.path
            self._fill_first(node, saved)
        for section in changes:
            if section == "variables":
                self._assign(changes[section], scopes, is_lenient)
            elif section == "objects":
                for node, saved in objects:
                    self.decoder.path = node.path
                    self._fill(node, saved)

    def take_back_the_rest(
        self, walk: Walk, scopes: Sequence[Scope], roots: Mapping[str, Any]
    ) -> list[str]:
        """The code between the loops may have changed what the loop had then changed back.

        Return the paths of what cannot be taken back.
        """
        baseline, lost = self._baseline, []
        for scope in scopes:
            for name, value in scope.live_variables().items():
                first = baseline.variables.get(path := scope.path_of(name), UNBOUND)
                is_unsaved = path not in baseline.changed_variables and first is not UNBOUND
                if is_unsaved and not is_same(value, first):
                    assign(scope.frame, {name: baseline.value_of(first)})
        for value in (
            *live_variables_in(scopes).values(),
            *roots.values(),
            *other_roots(scopes).values(),
            *baseline.definitions_with_state(),
        ):
            walk.reach(value)
        for node in self.decoder.paths:  # A new object may be all that leads to one of these.
            walk.reach(baseline.value_of(node))
        for node, value, difference in walk:
            if node.id in walk.elsewhere.groups:
                continue  # The script's own resume code may have begun them with other values.
            if not self._take_back(node, value, difference, walk):
                lost.append(node.path)
        return lost

    def _take_back(self, node: Node, value: Any, difference: Difference, walk: Walk) -> bool:
        value_of = self._baseline.value_of
        for name in (difference.attributes - node.changed_attributes) & node.attributes.keys():
            if name != "state" or id(getattr(value, name, None)) not in walk.elsewhere.states:
                set_attribute(value, name, value_of(node.attributes[name]))
        if node.is_keyed(value):
            first, base = dict(zip(node.keys, node.items or (), strict=True)), dict_class(value)
            for key in difference.keys - node.changed_keys:
                if key in first and (key in keys_of(value) or not node.has_changed):
                    base.__setitem__(value, key, value_of(first[key]))
                elif key not in first and self.decoder.terms.is_same_code:
                    base.__delitem__(value, key)
        elif difference.contents and not node.has_changed:
            if node.items is None:
                is_signed = node.kind in ("table", "opaque") or hidden.of_class(node.type)
                return bool(is_signed) or walk.is_weight(node)
            items = ["data", list(map(value_of, node.items))]
            keys = ["data", list(map(value_of, node.keys))]
            self.decoder.fill_items(
                value, ["pairs", keys, items] if isinstance(value, dict) else items
            )
        return True

    def _import(self, module: str) -> None:
        """The loop has imported one of the script's own modules."""
        top = importlib.util.find_spec(module.partition(".")[0])
        if not top or is_library(
            top.origin or next(iter(top.submodule_search_locations or ()), "")
        ):
            raise MisfitError(f"it had the module {module}, which is gone")
        importlib.import_module(module)
        self._baseline.add_late_module(module)

    def _nodes_in(self, changes: Json) -> list[tuple[Node, Json]]:
        found = []
        for path, saved in changes["objects"].items():
            if node := self.decoder.node_at(path):
                if not _is_of_the_kind(node, self._baseline.value_of(node), saved["kind"]):
                    raise MisfitError(f"{path} was another kind of object")
                found.append((node, saved))
            elif saved["kind"] not in ALWAYS_SAVED:
                raise MisfitError(f"it had {path}, which is gone")
        return found

    def _assign(self, variables: Json, scopes: Sequence[Scope], is_lenient: bool) -> None:
        by_name = {scope.name: (scope, scope.variables()) for scope in scopes}
        for path, saved in variables.items():
            self.decoder.path = path
            owner, _, name = path.rpartition(".")
            if owner not in by_name:
                raise MisfitError(f"the loop was inside {owner}, and is not now")
            scope, present = by_name[owner]
            with suppress(MisfitError) if is_lenient else nullcontext():
                if (value := self.decoder.decode(saved, present.get(name, UNBOUND))) is not UNBOUND:
                    assign(scope.frame, {name: value})
            self._baseline.changed_variables.add(path)

    def _fill_first(self, node: Node, saved: Json) -> None:
        value, contents = self._baseline.value_of(node), saved.get("contents")
        if node.kind == "loader":
            self.decoder.fill(value, "loader", contents)
        elif "chunks" in saved or "bytes" in saved:
            if memory.form_of(value) != saved["form"]:
                raise MisfitError(f"{node.path} had the shape {list(saved['form'][1])}")
            if "chunks" in saved:
                node.changed_chunks = node.changed_chunks | saved["chunks"].keys()
                tensors.fill_chunks(value, saved["chunks"])
            else:
                stored = saved["bytes"].numpy().view(value.dtype)
                np.asarray(value)[...] = stored.reshape(value.shape)
        elif "form" in saved:
            tensors.give_form(value, saved["form"])
        elif node.kind == "array" and contents is not None:  # This is of version 1.
            if value.shape != contents.shape:
                raise MisfitError(f"{node.path} had the shape {contents.shape}")
            value[...] = contents
        elif node.kind == "tensor" and contents is not None and not saved.get("has_moved"):
            tensors.fill_tensor(value, contents[0], contents[-1], has_moved=False)

    def _fill(self, node: Node, saved: Json) -> None:
        decoder, value = self.decoder, self._baseline.value_of(node)
        node.has_changed |= saved["has_changed"]
        if "attributes" in saved:
            node.changed_attributes = node.changed_attributes | {
                *saved["attributes"],
                *saved["gone"],
            }
            decoder.fill_attributes(value, saved["attributes"])
            for name in saved["gone"]:
                remove_attribute(value, name)
        if saved.get("has_moved"):
            values = tensors.made_tensor(saved["contents"], decoder.memory, decoder.decode)
            tensors.fill_tensor(value, values, saved["contents"][-1], has_moved=True)
        elif "keys" in saved:
            self._fill_keys(node, value, saved)
        elif "order" in saved:
            first = self._baseline.first_items.get(node) or map(
                self._baseline.value_of, node.items or ()
            )
            if len(saved["order"]) != len(items := list(first)):
                raise MisfitError(f"{node.path} had {len(saved['order'])} items")
            value[:] = map(items.__getitem__, saved["order"].tolist())
        elif saved.get("hidden") is not None:
            if (access := hidden.of_class(node.type)) and access.write:
                access.write(value, saved["hidden"])
        elif "items" in saved:
            decoder.fill_items(value, saved["items"])
        elif node.kind not in ("tensor", "array", "loader"):
            filled = decoder.fill(value, saved["kind"], saved.get("contents"))
            if type(value) is Pass and filled is not value:
                raise MisfitError(f"{node.path} went through another loader")

    def _fill_keys(self, node: Node, mapping: Any, saved: Json) -> None:
        base, decoder = dict_class(mapping), self.decoder
        changed = dict(zip(keys_of(mapping), items_of(mapping), strict=True))
        decoder.fill_items(changed, saved["keys"][0])
        gone = decoder.sequence(saved["keys"][1], [])
        node.changed_keys = node.changed_keys | {*changed, *gone}
        for key in dict.keys(mapping) & gone:
            base.__delitem__(mapping, key)
        for key, item in changed.items():
            base.__setitem__(mapping, key, item)
        first = dict(zip(node.keys, node.items or (), strict=False))
        for key in decoder.sequence(saved.get("key_order", ["each", []]), []):
            if dict.__contains__(mapping, key):
                item = dict.__getitem__(mapping, key)
                base.__delitem__(mapping, key)
                base.__setitem__(mapping, key, item)
            elif key in first:
                base.__setitem__(mapping, key, self._baseline.value_of(first[key]))


def _is_of_the_kind(node: Node, value: Any, kind: str) -> bool:
    """Version 1 had fewer kinds."""
    if kind == "stateful":
        return has_state(value)
    return (
        node.kind == kind
        or (node.kind, kind) in (("remade", "iterator"), ("outside", "object"))
        or (kind == "object" and has_items(value))
    )
