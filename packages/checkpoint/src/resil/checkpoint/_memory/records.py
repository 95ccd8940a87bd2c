"""Turn the light state into the bytes of a part. This runs twice in each step, on cold caches.

There, any torch operation costs tens of microseconds, so the tensors are read by their addresses.
"""

from __future__ import annotations

import json
import zlib
from itertools import accumulate
from typing import Any, NamedTuple

from resil.checkpoint._memory.choice import TENSORS
from resil.checkpoint._memory.part import Header, Part, table_text
from resil.checkpoint._state.entries import Entry
from resil.checkpoint._state.state import State, Tensors
from resil.checkpoint._state.tree import Json, bytes_of, split
from resil.core.ipc.headers import HEADER_BYTES


class _Encoded(NamedTuple):
    sign: object
    structure: Json
    text: str
    tensors: Tensors
    chunks: list[bytes]
    digests: dict[str, int]


class Record(NamedTuple):
    entries: dict[str, _Encoded]

    @property
    def digests(self) -> dict[str, int]:
        return {name: d for each in self.entries.values() for name, d in each.digests.items()}


class Recorder:
    def __init__(self, state: State) -> None:
        self._state = state
        self._latest: dict[str, _Encoded] = {}
        self._tables: dict[str, tuple[object, str]] = {}

    def capture(self, *, with_common: bool) -> Record:
        wanted = ((n, e) for n, e in self._state.entries.items() if with_common or not e.is_common)
        return Record({name: self._encode(name, entry) for name, entry in wanted})

    def store(self, record: Record, part: Part, header: Header, marks: Any) -> None:
        entries = record.entries.values()
        chunks = [chunk for each in entries for chunk in each.chunks]
        shape = [where for each in entries for where in each.tensors], list(map(len, chunks))
        if self._tables.get(header.kind, (None,))[0] != shape:
            offsets = list(accumulate(shape[1], initial=HEADER_BYTES))[:-1]
            tensors = {where: t for each in entries for where, t in each.tensors.items()}
            self._tables[header.kind] = shape, table_text(self._state, tensors, offsets)
        structure = ", ".join(each.text for each in entries)
        text = f'"structure": {{{structure}}}, "marks": {json.dumps(marks)}'
        part.write(header, b"".join(chunks), f"{{{text}, {self._tables[header.kind][1]}}}")

    def _encode(self, name: str, entry: Entry) -> _Encoded:
        sign, latest = entry.sign(), self._latest.get(name)
        if latest and sign is not None and sign == latest.sign:
            return latest
        tensors: Tensors = {}
        structure = split(entry.read_light(), (name,), tensors)
        text, chunks = json.dumps({name: structure})[1:-1], list(map(bytes_of, tensors.values()))
        digests = {name: zlib.crc32(text.encode())}
        if chunks:
            digests[name + TENSORS] = zlib.crc32(b"".join(chunks))
        self._latest[name] = _Encoded(sign, structure, text, tensors, chunks, digests)
        return self._latest[name]
