"""The loop's entry in a snapshot or a checkpoint. docs/reference/formats.md has its versions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from resil.checkpoint.internal import as_bytes, unpack
from resil.core import ResilError
from resil.resume._values.records import Record

VERSION = 2

Json = dict[str, Any]


def blobs_of(records: Iterable[Record | None]) -> Json:
    """The keys are apart from the tensors, so that a snapshot can keep its layout."""
    blobs = {key: blob for record in records if record for key, blob in record.blobs.items()}
    return {"blob_keys": list(blobs), "blobs": list(blobs.values())}


def text_of(record: Record | None) -> Json | None:
    return {"text": record.text, "blob_keys": list(record.blobs)} if record else None


class StoredLoop:
    def __init__(self, saved: Json) -> None:
        self.saved, self.version = saved, saved.get("version", 1)
        if self.version > VERSION:
            raise ResilError("a newer resil has saved this run; upgrade to resume it")
        self._blobs = dict(zip(saved.get("blob_keys", ()), saved.get("blobs", ()), strict=True))

    def record(self, stored: Any) -> Record | None:
        """Its blobs may be views of a snapshot, which are good until the next is taken."""
        if stored is None:
            return None
        if self.version == 1:
            return Record.of(unpack(as_bytes(stored)))
        return Record(stored["text"], {key: self._blobs[key] for key in stored["blob_keys"]})

    def reader(self) -> Callable[[], Json]:
        """Return a function that reads the script's state at the safe point."""
        if self.version == 1:
            return lambda: {"changes": self.saved["changes"]}
        record = self.record(self.saved["changes"])
        assert record
        return record.read
