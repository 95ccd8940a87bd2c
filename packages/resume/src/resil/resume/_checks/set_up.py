"""Check what is not saved: the script must have built the same data as it did the first time."""

from __future__ import annotations

import functools
import gc
import marshal
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from resil.checkpoint.internal import local_part
from resil.resume._checks.machine import kind_of_machine
from resil.resume._source.modules import own_modules
from resil.resume._values import memory, plain, tables
from resil.resume._values.attributes import items_of, keys_of
from resil.resume._values.nodes import Node
from resil.resume._values.walk import Walk

_LEAST_INDICES = 16  # A shorter list of whole numbers is a setting, which the user may edit.
_SAMPLED_VALUES, _SAMPLED_FROM = 32, 64
_ROUNDING = 1e-3
_FOLDERS = re.compile(r"[^\0]*/")  # Each machine may have the data in another folder.
_UNFILLED = re.compile(r"\.(?:(?:new_)?empty(?:_like)?|ndarray)\(|Tensor\([\w.]+(?:\(\w+\))?,")
_MAY_BE_UNFILLED = re.compile(r"Tensor\([\w.]+(?:\(\w+\))?\)")  # It may be given a length.


def describe(walk: Walk) -> dict[str, Any]:
    """Return a digest of each array, tensor, table and long list that the loop has left alone."""
    summaries = {node.path: _summary_of(node, value) for node, value in _unchanged_data(walk)}
    return {"machine": kind_of_machine(), "summaries": summaries}


def differences(saved: dict[str, Any], walk: Walk) -> list[str]:
    """Call this after the restore, with a walk that is complete."""
    is_same_machine, found = saved["machine"] == kind_of_machine(), []
    unchanged = dict(_unchanged_data(walk))
    for path, (digest, sample) in saved["summaries"].items():
        if (node := walk.baseline.resolve(path)) is None or node not in unchanged:
            continue
        now, new_sample = _summary_of(node, unchanged[node])
        may_round = not (is_same_machine and getattr(unchanged[node], "is_cpu", True))
        if now != digest and not (may_round and _are_close(new_sample, sample)):
            found += [] if _may_be_unfilled(path, unchanged[node]) else [path]
    return found


def _unchanged_data(walk: Walk) -> Iterator[tuple[Node, Any]]:
    for node, value in walk.reached.items():
        if node.kind in ("tensor", "array", "table"):
            is_data = node.sign is not None and not walk.is_weight(node)
        elif node.is_plain_data:
            is_data = not (isinstance(value, dict) and "PATH" in value)  # It is no `os.environ`.
        else:
            is_long = node.type in (list, tuple) and len(node.items or ()) >= _LEAST_INDICES
            is_data = is_long and all(isinstance(item, int | np.integer) for item in value)
        if is_data and not (node.has_changed or walk.is_left_to_a_loader(node)):
            yield node, value


def _summary_of(node: Node, value: Any) -> tuple[int, bytes | None]:
    """Return a digest, and some of the values if they are of a kind that rounds."""
    if node.summary is None:
        if node.kind in ("tensor", "array"):
            digest = xxhash.xxh3_64_intdigest(
                repr((node.sign.form[:2], node.sign.digests)).encode()
            )
            node.summary = digest, _sample_of(value)
        elif node.kind == "table":
            columns = map(np.asarray, (value.index, *tables.columns_of(value)))
            numbers = [memory.array_digest(c) for c in columns if c.dtype.kind in "biuf"]
            node.summary = hash(tuple(numbers)), b""
        elif node.is_plain_data:
            node.summary = _digest_of_plain_data(keys_of(value) + items_of(value)), None
        else:
            node.summary = hash(tuple(map(int, value))), None
    summary: tuple[int, bytes | None] = node.summary
    return summary


def _digest_of_plain_data(items: list[Any]) -> int:
    digest = xxhash.xxh3_64()
    for level in plain.pieces(items):
        while level:
            classes = set(map(type, level))
            numbers = (
                level if classes <= {int, float} else [x for x in level if type(x) in (int, float)]
            )
            digest.update(marshal.dumps(list(numbers), 2))
            if str in classes:
                text = _FOLDERS.sub("", "\0".join(x for x in level if type(x) is str))
                digest.update(text.encode(errors="backslashreplace"))
            level = gc.get_referents(*level)
    return digest.intdigest()


def _sample_of(value: Any) -> bytes | None:
    """Of a small one it is empty, since a data set may have millions of those."""
    is_array = isinstance(value, np.ndarray)
    if not (value.dtype.kind == "f" if is_array else value.is_floating_point()):
        return None
    if not is_array and not memory.is_strided(value := local_part(value.detach())):
        return b""
    size = value.size if is_array else value.numel()
    if size < _SAMPLED_FROM:
        return b""
    places = np.unravel_index(np.linspace(0, size - 1, _SAMPLED_VALUES, dtype=int), value.shape)
    some = value[places] if is_array else value[tuple(map(torch.from_numpy, places))].double().cpu()
    return np.asarray(some, np.float64).tobytes()


def _are_close(now: bytes | None, then: bytes | None) -> bool:
    if now is None or then is None or len(now) != len(then):
        return False
    ours, theirs = np.nan_to_num(np.frombuffer(now)), np.nan_to_num(np.frombuffer(then))
    return bool(np.all(np.abs(ours - theirs) <= _ROUNDING * np.abs(theirs).max(initial=0)))


def _may_be_unfilled(path: str, value: Any) -> bool:
    """What `np.empty` returns holds whatever was in that memory before."""
    *_, name = ("", *(part for part in path.replace("'", "").split(".") if not part.isdigit()))
    is_a_row = getattr(value, "ndim", None) == 1
    return name in _names_made_by(_UNFILLED) or (
        is_a_row and name in _names_made_by(_MAY_BE_UNFILLED)
    )


@functools.cache
def _names_made_by(call: re.Pattern[str]) -> set[str]:
    """Return the words that stand before such a call, in any line of the script's."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in own_modules)
    texts = (Path(f).read_text("utf-8", "replace") for f in files if f and Path(f).is_file())
    matches = (call.search(line) for text in texts for line in text.splitlines())
    starts = (match.string[: match.start()] for match in matches if match)
    return {name for start in starts for name in re.findall(r"\w+", start)}
