"""Capture all that the script can reach and that differs from the baseline."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from resil.resume._source.modules import own_modules
from resil.resume._values import hidden, memory, opaque
from resil.resume._values.attributes import attributes_of, has_items, items_of, keys_of
from resil.resume._values.baseline import Baseline, live_variables_in, other_roots
from resil.resume._values.encoding import Encoder
from resil.resume._values.kinds import is_scheduler
from resil.resume._values.nodes import Node, is_same
from resil.resume._values.reach import Identity
from resil.resume._values.scopes import UNBOUND, Scope
from resil.resume._values.walk import Elsewhere, Walk

ALWAYS_SAVED = ("random", "stateful", "loader", "iterator")
# A script's own resume code may load these of a scheduler from a later step than the saved one.
COUNTERS = {"last_epoch", "_step_count", "_last_lr", "best", "num_bad_epochs", "cooldown_counter"}
COUNTERS |= {"T_cur", "T_i"}


class Captured(NamedTuple):
    changes: dict[str, Any]  # It has the script's own tensors and plain data, and not copies.
    walk: Walk
    uncapturable: list[str]
    not_reconstructible: dict[Identity, str]
    doubts: list[str]


def capture(
    baseline: Baseline, scopes: Sequence[Scope], elsewhere: Elsewhere, roots: Mapping[str, Any]
) -> Captured:
    """`roots` are starting points beside the variables."""
    late = sorted(name for name in own_modules - baseline.modules if name in sys.modules)
    for name in late:
        baseline.add_late_module(name)
    walk = Walk(baseline, elsewhere)
    encoder, objects = Encoder(walk), dict[str, Any]()
    variables: dict[str, Any] = {}
    try:
        for path, value in live_variables_in(scopes).items():
            if not is_same(value, baseline.variables.get(path, UNBOUND)):
                baseline.changed_variables.add(path)
            if path in baseline.changed_variables:
                encoder.path = path
                variables[path] = encoder.encode(value)
            else:
                walk.reach(value)
        for value in (
            *roots.values(),
            *other_roots(scopes).values(),
            *baseline.definitions_with_state(),
        ):
            walk.reach(value)
        _add_objects(walk, encoder, objects)
    except RecursionError:
        encoder.uncapturable.append(f"{encoder.path} (too deeply nested)")
    known = (
        (n.path, value)
        for n, value in walk.reached.items()
        if _may_have_a_new_view(n, walk, encoder.memory)
    )
    # A restore goes through these in this order, as a later part may refer to an earlier one.
    changes = {"variables": variables, "objects": objects}
    changes |= {"memory": encoder.memory.describe(known), "modules": late}  # type: ignore[dict-item]
    return Captured(
        changes, walk, encoder.uncapturable, encoder.not_reconstructible, encoder.doubts
    )


def _add_objects(walk: Walk, encoder: Encoder, objects: dict[str, Any]) -> None:
    def add(node: Node, value: Any) -> None:
        encoder.path = node.path
        objects[node.path] = _changes_of(node, value, walk, encoder)

    while True:
        for node, value, difference in walk:
            node.note(difference)
            if is_scheduler(node.type) and node.id not in walk.elsewhere.attributes:
                node.changed_attributes = node.changed_attributes | (
                    COUNTERS & node.attributes.keys()
                )
            if node.kind == "opaque" and node.owner and issubclass(node.owner.type, Dataset):
                continue  # A data set reads each sample by its index, wherever its reader is.
            is_unreadable = node.kind == "opaque" and node.sign == opaque.UNREADABLE
            if (
                node.has_changed
                or node.changed_attributes
                or is_unreadable
                or node.kind in ALWAYS_SAVED
            ):
                add(node, value)
        if not (shared := _data_with_a_saved_part(walk, encoder)):
            return
        for node in shared:
            node.has_changed = True
            add(node, walk.reached[node])


def _data_with_a_saved_part(walk: Walk, encoder: Encoder) -> list[Node]:
    """If a variable holds one of a list's dicts, both must come back as one object."""
    data = [n for n in walk.reached if n.is_plain_data and not n.has_changed and len(n.inner_ids)]
    saved = np.fromiter(encoder.saved_containers(), np.int64) if data else ()
    return [node for node in data if len(saved) and np.isin(node.inner_ids, saved).any()]


def _changes_of(node: Node, value: Any, walk: Walk, encoder: Encoder) -> dict[str, Any]:
    saved: dict[str, Any] = {"kind": node.kind, "has_changed": node.has_changed}
    if node.changed_attributes:
        now, names = attributes_of(value), sorted(node.changed_attributes)
        saved["attributes"] = encoder.attributes(value, {n: now[n] for n in names if n in now})
        saved["gone"] = [name for name in names if name not in now]
    if node.kind in ALWAYS_SAVED:
        saved["contents"] = encoder.contents(value, node.kind)
    elif node.kind == "opaque":
        is_restorable = node.sign != opaque.UNREADABLE and opaque.takes_state_in_place(value)
        saved["contents"] = encoder.opaque_state(value) if is_restorable else None
        if saved["contents"] is None:
            encoder.record_uncapturable(value)
    elif node.has_changed and (access := hidden.of_class(node.type)):
        if access.write:
            saved["hidden"] = access.read(value)
        elif access.doubt:
            encoder.record_doubt(value, access.doubt)
        else:
            encoder.record_uncapturable(value)
    elif node.has_changed and has_items(value):
        saved |= _items_of(node, value, encoder)
    elif node.has_changed and node.kind == "table":
        saved["contents"] = encoder.contents(value, node.kind)
    elif node.has_changed:
        saved |= _memory_of(node, value, walk, encoder)
    return saved


def _items_of(node: Node, container: Any, encoder: Encoder) -> dict[str, Any]:
    if node.is_keyed(container):
        now = dict(zip(keys_of(container), items_of(container), strict=True))
        changed = {key: item for key, item in now.items() if key in node.changed_keys}
        gone = [key for key in {*node.keys, *node.changed_keys} if key not in now]
        order = encoder.sequence(list(now))
        return {"keys": (encoder.items(changed), encoder.sequence(gone)), "key_order": order}
    if (order := node.order_of(container)) is not None:
        return {"order": torch.from_numpy(order)}
    return {"items": encoder.items(container)}


def _memory_of(node: Node, value: Any, walk: Walk, encoder: Encoder) -> dict[str, Any]:
    if walk.is_weight(node):
        return {"form": memory.form_of(value)}
    if node.changed_chunks:
        chunks = memory.chunks_of(value)
        changed = {index: chunks[index] for index in sorted(node.changed_chunks)}
        return {"form": node.sign.form, "chunks": changed}
    if node.kind == "array":
        if memory.form_of(value) != node.sign.form:
            encoder.record_uncapturable(value)  # It was resized in place.
        flat = np.ascontiguousarray(np.asarray(value)).reshape(-1).view(np.uint8)
        is_a_view = not value.flags.writeable  # What has changed it is saved.
        return {} if is_a_view else {"form": node.sign.form, "bytes": torch.from_numpy(flat)}
    if memory.is_strided(value) and not memory.has_moved(value, node.sign):
        role = "leaf" if value.requires_grad and value.is_leaf else "plain"
        return {"contents": [memory.local_values(value), value.device.type, role]}
    return {"contents": encoder.contents(value, "tensor"), "has_moved": True}


def _may_have_a_new_view(node: Node, walk: Walk, new: memory.MemoryMap) -> bool:
    """A view can refer only to what a restore fills in place."""
    value = walk.reached[node]
    if node.kind == "array":
        return bool(node.sign and value.flags.writeable)
    if node.kind != "tensor":
        return False
    if walk.is_weight(node):
        return True
    is_near = node.sign.address and new.may_lie_in(node.sign.address, value.nbytes)
    return bool(is_near) and not memory.has_moved(value, node.sign)
